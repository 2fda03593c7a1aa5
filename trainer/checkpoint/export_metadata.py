"""`packtune.json`: the settings and model identities that an export needs wherever it is copied.

Exports get published, so the file contains no local path and no record.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple, Self

from trainer.checkpoint import fingerprint
from trainer.checkpoint.migrations import IMPLICIT_SETTINGS
from trainer.errors import UserError, first_line
from trainer.model.adapter import SavedAdapter
from trainer.model.hub import find_model_file
from trainer.recipe import ModelConfig, require

METADATA_FILE = "packtune.json"
FORMAT_VERSION = 1
# The fields of a classifier's config.json that describe its head. An adapter directory has no config.json.
HEAD_FIELDS = ("architectures", "id2label", "problem_type", "label_unit", "label_needs_fp32", "class_weights")


class SettingSpec(NamedTuple):
    json_type: Any
    commands: tuple[str, ...]  # for which the stored value is the default


_EVALUATE = ("evaluate",)
_INFERENCE = ("evaluate", "predict", "chat")
_ALL = ("train", *_INFERENCE)
EXPORTED_SETTINGS = {
    "task": SettingSpec(str, _EVALUATE),
    "seed": SettingSpec(int, _EVALUATE),
    "model.add_tokens": SettingSpec(list, _INFERENCE),
    "model.quantize": SettingSpec(str, _INFERENCE),
    "model.image_processor": SettingSpec(dict, _INFERENCE),
    "model.image_background": SettingSpec(str, _INFERENCE),
    "data.system": SettingSpec(str, _ALL),
    "data.columns": SettingSpec(dict, ("train", "evaluate", "predict")),
    "data.header": SettingSpec(list, ("train", "evaluate", "predict")),
    "data.encoding": SettingSpec(str, ("train", "evaluate", "predict")),
    "data.documents": SettingSpec(str, ("evaluate", "predict")),
    "data.eval_fraction": SettingSpec(int | float, _EVALUATE),
    "data.eval_duplicates": SettingSpec(str, _EVALUATE),
    "data.ambiguous": SettingSpec(str, ("evaluate", "predict")),
    "data.train_on": SettingSpec(str, _EVALUATE),
    "data.bad_records": SettingSpec(str, _EVALUATE),
    "batch.max_length": SettingSpec(int, ("train", "evaluate", "predict")),
    "batch.mode": SettingSpec(str, _EVALUATE),
    "batch.overlong": SettingSpec(str, _EVALUATE),
    "train.loss_average": SettingSpec(str, _EVALUATE),
    "train.score": SettingSpec(str, _EVALUATE),
    "generate.max_tokens": SettingSpec(int, _INFERENCE),
    "generate.temperature": SettingSpec(int | float, _EVALUATE),
    "dpo.beta": SettingSpec(int | float, ("train", "evaluate")),
    "classify.balance": SettingSpec(bool, ("train", "evaluate")),
    "grpo.answers": SettingSpec(int, ("train",)),
    "grpo.beta": SettingSpec(int | float, ("train",)),
    "distill.teacher": SettingSpec(str, _EVALUATE),
    "distill.on_policy": SettingSpec(bool, _EVALUATE),
}


@dataclass(frozen=True)
class ExportMetadata:
    """How an exported model was trained.

    Attributes:
        settings: The run's values of `EXPORTED_SETTINGS`, by dotted name.
        trainer_class: The name of the `Trainer` subclass, if the run used one.
        base_name: The base model's Hub name. A local base model is identified by its fingerprint alone.
        base_fingerprint: The base model's Hub commit, or a digest of its files.
        initial_fingerprint: The fingerprint of the model at step 0, including an adapter that the run continued.
        reference_log_probs: The initial model's log-probability of each evaluation sample, keyed by one digest of
            the entire evaluation set.
        head_config: In a classifier's adapter directory, the values of `HEAD_FIELDS`.
    """

    settings: dict[str, Any] = field(default_factory=dict)
    trainer_class: str | None = None
    base_name: str | None = None
    base_fingerprint: str | None = None
    initial_fingerprint: str | None = None
    reference_log_probs: dict[str, list[float]] = field(default_factory=dict)
    head_config: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def load(cls, name: str | None, revision: str | None = None) -> Self | None:
        """Returns None if the model has no `packtune.json`."""
        path = find_model_file(name, revision, METADATA_FILE)
        if path is None:
            return None
        hint = "Copy the export again, or delete the file to use the model without its settings."
        try:
            stored = json.loads(path.read_bytes())
            version = stored["format"]
            require(version <= FORMAT_VERSION, f"{path} has format {version}. Upgrade packtune to read it.")
            metadata = cls(**{entry.name: stored[entry.name] for entry in fields(cls) if entry.name in stored})
            for setting, spec in EXPORTED_SETTINGS.items():
                value = metadata.settings.get(setting)
                is_valid = value is None or isinstance(value, spec.json_type)
                require(is_valid, f"{path} has an invalid {setting}: {value!r}. {hint}")
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise UserError(f"{path} cannot be read ({first_line(error)}). {hint}") from error
        return metadata

    def save(self, directory: Path) -> None:
        text = json.dumps({"format": FORMAT_VERSION} | asdict(self), indent=2)
        (directory / METADATA_FILE).write_text(text + "\n", "utf-8")


def select_exported_settings(recipe_tree: Mapping[str, Any]) -> dict[str, Any]:
    """`recipe_tree` is a recipe as nested dictionaries."""
    settings = {}
    for name in EXPORTED_SETTINGS:
        section, _, key = name.rpartition(".")
        value = (recipe_tree.get(section, {}) if section else recipe_tree).get(
            key, IMPLICIT_SETTINGS.get((section, key))
        )
        if value is not None:
            settings[name] = value
    return settings


def load_run_history(model_name: str | None) -> dict[str, Any]:
    """Returns the history in `run.json` if `model_name` is a run's `final/` or `export/`, and otherwise `{}`."""
    directory = Path(model_name or "").expanduser().resolve()
    if not model_name or directory.name not in ("final", "export"):
        return {}
    try:
        return json.loads((directory.parent / "run.json").read_bytes())["record"]
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def is_different_model(model: ModelConfig, expected_fingerprint: str | None) -> bool:
    """False if the fingerprints cannot be compared, as for a Hub model and its local copy."""
    directory = Path(model.name or "").expanduser()
    if not (model.name and expected_fingerprint and directory.is_dir()):
        return False
    actual = fingerprint.source_fingerprint(str(directory))
    return fingerprint.kind_of(actual) == fingerprint.kind_of(expected_fingerprint) and actual != expected_fingerprint


def require_unchanged_base(adapter: SavedAdapter) -> None:
    """Raises if the adapter's base model is not the one that it was trained on."""
    metadata = ExportMetadata.load(str(adapter.folder))
    run_fingerprint = fingerprint.without_adapter(load_run_history(str(adapter.folder)).get("model", ""))
    base = adapter.base(ModelConfig())
    if is_different_model(base, metadata.base_fingerprint if metadata else run_fingerprint):
        raise UserError(
            f"The adapter in {adapter.folder} was trained on other files than those now in {base.name}. Restore that "
            "base model, or set base_model_name_or_path in adapter_config.json to a copy of it. To apply the adapter "
            f"to the changed model, use a copy of it without {METADATA_FILE}."
        )
