"""An export's config and tokenizer files: the source's own, changed only where the run changed them.

Transformers would spell them anew, in a way that its older versions and other tools misread. So the source and the
trained object are both spelled by transformers, and the difference between those two is applied to the source's file.
"""

import copy
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from transformers import (
    AutoImageProcessor,
    GenerationConfig,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.dynamic_module_utils import custom_object_save

from trainer import private
from trainer.checkpoint.source import MODEL_FILES, TOKENIZER_FILES, copy_files
from trainer.files import files_in

Json = dict[str, Any]

# These say how an object was loaded or last used, and nothing about the model.
INCIDENTAL = {
    *("_name_or_path", "name_or_path", "transformers_version", "dtype", "_from_model_config", "quantization_config"),
    *("is_local", "local_files_only", "truncation", "padding"),
}


@contextmanager
def edited(path: Path) -> Iterator[Json]:
    """A JSON file's content. The file keeps its bytes unless that is changed."""
    before = _read(path)
    content = copy.deepcopy(before)
    yield content
    if content != before:
        path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8")


def _read(path: Path) -> Json:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def apply_changes(content: Json, before: Json, after: Json) -> None:
    for key in before | after:
        if key in INCIDENTAL or before.get(key) == after.get(key):
            continue
        if key not in after:
            content.pop(key, None)
        elif all(isinstance(tree.get(key), dict) for tree in (content, before, after)):
            apply_changes(content[key], before[key], after[key])
        elif key == "rope_parameters" and "rope_theta" in content:
            scaling = dict(after[key])
            content["rope_theta"] = scaling.pop("rope_theta")
            content["rope_scaling"] = None if scaling.get("rope_type") == "default" else scaling
        else:
            content[key] = after[key]


def _same(before: Json, after: Json) -> bool:
    content = copy.deepcopy(before)
    apply_changes(content, before, after)
    return content == before


def parts_of(config: Json) -> Iterator[Json]:
    """A config, and those of its text model and towers."""
    yield config
    for key, value in config.items():
        if key.endswith("_config") and isinstance(value, dict):
            yield from parts_of(value)


def set_dtype(config: Json, dtype: str) -> None:
    if "dtype" not in config:
        config.setdefault("torch_dtype", dtype)
    for part in parts_of(config):
        for key in ("dtype", "torch_dtype"):
            if key in part:
                part[key] = dtype


def describes(source: Path, config: PretrainedConfig) -> bool:
    """False for the text part of a model with towers, which has its source's name but not its form."""
    return _read(source / "config.json").get("model_type", config.model_type) == config.model_type


def write_config(folder: Path, source: Path | None, model: PreTrainedModel, config: PretrainedConfig) -> None:
    """`config` is the model's, as the export is to have it."""
    if private.has_own_code(model):
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    path = folder / "config.json"
    if source and describes(source, config):
        spelled_anew = path.read_bytes()
        after = _spelled(type(config).from_pretrained(folder))
        copy_files(source, MODEL_FILES, folder)
        with edited(path) as content:
            apply_changes(content, _spelled(type(config).from_pretrained(source)), after)
            content.setdefault("model_type", config.model_type)
        if not _same(_spelled(type(config).from_pretrained(folder)), after):
            path.write_bytes(spelled_anew)
    with edited(path) as content:
        for part in list(parts_of(content)):
            part.pop("quantization_config", None)  # whole exports hold unquantised weights


def _spelled(config: PretrainedConfig | GenerationConfig) -> Json:
    return json.loads(config.to_json_string(use_diff=False))


def write_generation(folder: Path, generation: GenerationConfig) -> None:
    """Over the source's file, if `write_config` has copied one."""
    path = folder / "generation_config.json"
    if not path.exists():
        path.write_text("{}")
    with edited(path) as content:
        apply_changes(content, _spelled(GenerationConfig.from_dict(content)), _spelled(generation))
        if content != _read(path):
            content.pop("_from_model_config", None)  # or transformers would take the stop token from config.json again


def write_tokenizer(folder: Path, source: Path | None, tokenizer: PreTrainedTokenizerBase) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        trained = Path(scratch, "trained")
        tokenizer.save_pretrained(trained)
        if source:
            copy_files(source, TOKENIZER_FILES, folder)
            copy_files(trained, ("*.py",), folder)
            # Any class may raise anything here, and the files as transformers spells them will serve.
            with suppress(Exception):
                if _respell_tokenizer(folder, type(tokenizer), trained, Path(scratch)):
                    return
        shutil.copytree(trained, folder, dirs_exist_ok=True)
        _write_processor_template(folder, tokenizer.chat_template)


def _respell_tokenizer(folder: Path, kind: type[PreTrainedTokenizerBase], trained: Path, scratch: Path) -> bool:
    """Changes the source's files in `folder`, and says whether they now give the trained tokenizer."""
    if not kind.__module__.startswith("transformers"):  # the source's files name another class
        return False
    original = scratch / "original"
    kind.from_pretrained(folder).save_pretrained(original)
    if _same_tokenizer(original, trained):
        return True
    _change_tokenizer(folder, original, trained)
    kind.from_pretrained(folder).save_pretrained(scratch / "changed")
    return _same_tokenizer(scratch / "changed", trained)


def _same_tokenizer(first: Path, second: Path) -> bool:
    if files_in(first).keys() != files_in(second).keys():
        return False
    for name, path in files_in(first).items():
        same_bytes = path.read_bytes() == (second / name).read_bytes()
        if not same_bytes and not (path.suffix == ".json" and _same(_read(path), _read(second / name))):
            return False
    return True


def _change_tokenizer(folder: Path, original: Path, trained: Path) -> None:
    core_before = _read(original / "tokenizer.json")
    core = _read(trained / "tokenizer.json")
    if (folder / "tokenizer.json").exists():
        with edited(folder / "tokenizer.json") as content:
            apply_changes(content, core_before, core)
    added = [token for token in core.get("added_tokens", []) if token not in core_before["added_tokens"]]
    if (folder / "added_tokens.json").exists():
        with edited(folder / "added_tokens.json") as content:
            content |= {token["content"]: token["id"] for token in added}

    settings_before = _read(original / "tokenizer_config.json")
    settings = _read(trained / "tokenizer_config.json")
    with edited(folder / "special_tokens_map.json") as content:
        for key in content.keys() & settings.keys():
            if settings[key] != settings_before.get(key):
                content[key] = settings[key]
    template_file = trained / "chat_template.jinja"
    with edited(folder / "tokenizer_config.json") as content:
        apply_changes(content, settings_before, settings)
        if added and ("added_tokens_decoder" in content or not (folder / "tokenizer.json").exists()):
            entries = {str(token["id"]): {key: token[key] for key in token if key != "id"} for token in added}
            content["added_tokens_decoder"] = content.get("added_tokens_decoder", {}) | entries
        if _text(template_file) != _text(original / template_file.name):
            if "chat_template" in content:
                content["chat_template"] = _text(template_file)
            if "chat_template" not in content or (folder / template_file.name).exists():
                shutil.copyfile(template_file, folder / template_file.name)
            _write_processor_template(folder, _text(template_file))


def write_processor(folder: Path, processor: Any) -> None:
    """Over the source's files, if the run's image processor has other settings."""
    trained = json.loads(processor.image_processor.to_json_string())
    with suppress(OSError, ValueError):  # there are none
        if json.loads(AutoImageProcessor.from_pretrained(folder).to_json_string()) == trained:
            return
    if not any(folder.glob("*processor_config.json")):
        (folder / "processor_config.json").write_text(processor.to_json_string())
    with edited(folder / "processor_config.json") as content:
        nested = "image_processor" in content
        if nested:
            content["image_processor"] = trained
    if not nested or (folder / "preprocessor_config.json").exists():
        with edited(folder / "preprocessor_config.json") as content:
            content.clear()  # an older spelling of a setting, such as max_pixels, would win over the new one
            content |= trained | {"processor_class": type(processor).__name__}


def _text(path: Path) -> str | None:
    return path.read_text("utf-8") if path.is_file() else None


def _write_processor_template(folder: Path, template: object) -> None:
    """Processors read this file in place of the tokenizer's template."""
    if (folder / "chat_template.json").exists() and isinstance(template, str):
        with edited(folder / "chat_template.json") as content:
            content["chat_template"] = template
