"""The files of the model that a run started from."""

import json
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from huggingface_hub import snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

from trainer.checkpoint.fingerprint import revision_in, source_fingerprint

# Named one by one, since a local folder can also hold data, logs and keys, and exports get published.
TOKENIZER_FILES = (
    *("tokenizer*.json", "*.model", "tokenizer.model.v*", "*.tiktoken", "*.spm", "tekken.json", "vocab.json"),
    *("vocab.txt", "merges.txt", "bpe.codes", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("chat_template.json", "additional_chat_templates/*.jinja"),
)
MODEL_FILES = (
    *("config.json", "generation_config.json", "*processor_config.json", "audio_tokenizer_config.json"),
    *("modeling_*.py", "configuration_*.py", "*processing_*.py"),
    *("LICENSE*", "LICENCE*", "NOTICE*", "Notice*", "USE_POLICY*", "USAGE_POLICY*"),
)
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def source_folder(name: str, revision: str | None, known_file: str) -> Path | None:
    """The folder, or the snapshot of a Hub model, that holds a file which has been loaded."""
    if not name:
        return None
    if Path(name).is_dir():
        return Path(name) if Path(name, known_file).is_file() else None
    try:
        path = try_to_load_from_cache(name, known_file, revision=revision)
    except HFValidationError:  # a folder that has gone
        return None
    if not isinstance(path, str):
        return None
    folder = Path(path).parent
    with suppress(Exception):  # offline, the files that are in the cache must do
        patterns = [*TOKENIZER_FILES, *MODEL_FILES]
        snapshot_download(
            name, revision=folder.name, allow_patterns=patterns, ignore_patterns=["*/*.json", "*/*.model"]
        )
    return folder


def copy_files(source: Path, patterns: tuple[str, ...], folder: Path) -> None:
    for pattern in patterns:
        for path in filter(Path.is_file, source.glob(pattern)):
            copy = folder / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)


@dataclass(frozen=True)
class Stored:
    """A weight in the source's files."""

    file: str
    dtype: str
    size: int  # in elements


def stored_weights(folder: Path) -> dict[str, Stored]:
    """From the files' headers."""
    first = next((name for name in WEIGHT_FILES if (folder / name).is_file()), None)
    if first is None:
        return {}
    files = [first]
    if first.endswith(".json"):
        files = sorted(set(json.loads((folder / first).read_bytes())["weight_map"].values()))
    return {
        key: Stored(file, dtype_name(tensor.dtype), tensor.numel())
        for file in files
        if (folder / file).is_file()
        for key, tensor in load_state_dict(folder / file, map_location="meta").items()
    }


class Originals:
    """The source's own weights, as long as it is still there and unchanged."""

    def __init__(self, name: str, fingerprint: str | None, stored: dict[str, Stored]) -> None:
        self.name = name
        self.stored = stored
        self._revision = revision_in(fingerprint or "")
        self._available = bool(self._revision) or (Path(name).is_dir() and source_fingerprint(name) == fingerprint)
        self._files: dict[str, dict[str, Tensor]] = {}

    def get(self, key: str) -> Tensor | None:
        """A view of its file."""
        file = self.stored[key].file
        if self._available and file not in self._files:
            try:
                self._files[file] = load_state_dict(cached_file(self.name, file, revision=self._revision))
            except OSError:
                self._available = False
        return self._files.get(file, {}).get(key)


def dtype_name(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")
