"""Tells models apart without reading them whole."""

import hashlib
from collections.abc import Collection, Iterable
from pathlib import Path

from torch import nn
from transformers import PreTrainedModel
from transformers.utils import cached_file

from trainer.data.render.tokenizer import load_config
from trainer.model.adapter import SavedAdapter
from trainer.model.network import layers
from trainer.recipe import ModelConfig

PROBES = 256  # for each file or weight
PROBE_BYTES = 4096
REVISION = "revision "
WITH_ADAPTER = " and adapter "


def files_digest(paths: Iterable[Path]) -> str:
    """Of pieces from all over each file, which for one under 1 MiB is all of it."""
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        with open(path, "rb") as file:
            for offset in range(0, size, max(size // PROBES, PROBE_BYTES)):
                file.seek(offset)
                digest.update(file.read(PROBE_BYTES))
    return digest.hexdigest()[:16]


def source_fingerprint(name: str, revision: str | None = None) -> str:
    """A Hub model's commit, or a digest of a folder's config and weight files."""
    if not name:
        return "unnamed"
    folder = Path(name)
    if not folder.is_dir():
        return REVISION + Path(cached_file(name, "config.json", revision=revision)).parent.name
    weights = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    return f"files {files_digest([*folder.glob('config.json'), *weights])}"


def compute_model_fingerprint(settings: ModelConfig) -> str:
    """Returns the fingerprint of the model that `settings` names, which for an adapter includes its base."""
    adapter = SavedAdapter.named(settings.name, settings.revision)
    base = adapter.base(settings) if adapter else settings
    fingerprint = source_fingerprint(load_config(base).name_or_path, base.revision)
    return with_adapter(fingerprint, adapter.folder) if adapter else fingerprint


def weights_fingerprint(model: PreTrainedModel, but: Collection[str] = ()) -> str:
    """Of the layers alone: new heads, adapters and embedding rows are drawn afresh by each launch."""
    digest = hashlib.sha256()
    adapted = hasattr(model, "peft_config")
    left_out = {parameter for name, parameter in model.named_parameters() if name in but}
    for parameter in nn.ModuleList(layers(model) or [model]).parameters():
        if not (adapted and parameter.requires_grad) and parameter not in left_out:
            values = parameter.detach().flatten()[:: max(parameter.numel() // PROBES, 1)]
            digest.update(values.bfloat16().float().cpu().numpy().tobytes())  # the same in either precision
    return f"weights {digest.hexdigest()[:16]}"


def with_adapter(fingerprint: str, folder: Path) -> str:
    return fingerprint + WITH_ADAPTER + files_digest(sorted(folder.glob("adapter_model.*")))


def without_adapter(fingerprint: str) -> str:
    return fingerprint.partition(WITH_ADAPTER)[0]


def kind_of(fingerprint: str) -> str:
    """Only fingerprints of one kind can be compared."""
    return fingerprint.partition(" ")[0]


def revision_in(fingerprint: str) -> str | None:
    return without_adapter(fingerprint).removeprefix(REVISION) if fingerprint.startswith(REVISION) else None
