"""Applies the settings stored in an export as the defaults of a recipe whose `model.name` is that export."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from trainer.checkpoint.export_metadata import (
    EXPORTED_SETTINGS,
    ExportMetadata,
    load_run_history,
    select_exported_settings,
)
from trainer.console import say
from trainer.data.read.columns import Columns, Formats
from trainer.data.read.nested import add_nested_columns, has_column
from trainer.data.read.options import ReadOptions
from trainer.data.read.records import Record, column_name, quote
from trainer.data.read.sources import Source
from trainer.errors import UserError
from trainer.model.adapter import SavedAdapter
from trainer.recipe import DataConfig, Recipe
from trainer.tasks import TASKS, Task

Settings = dict[str, Any]  # by dotted name
_INPUT_SETTINGS = ("data.encoding", "data.header", "data.columns")
_TASK_SETTINGS = ("task", "batch.mode", "batch.overlong")


def apply_export_defaults(
    recipe: Recipe,
    command: str,
    find_sources: Callable[[Recipe], list[Source]],
    task_class: type[Task] | None = None,
    explicit_names: Collection[str] = (),
) -> Recipe:
    """Fills in each setting that has its built-in default and is not in `explicit_names`.

    Args:
        command: train, evaluate, predict or chat.
        find_sources: Returns the data that the command reads. A setting that describes a file or its columns only
            applies where that data needs it.
        task_class: The task of a `Trainer` subclass.
    """
    if not recipe.model.use_export_settings or not (stored := _load_settings(recipe, command)):
        return recipe
    current = select_exported_settings(asdict(recipe))
    built_in = select_exported_settings(asdict(Recipe()))
    defaults = {
        name: value
        for name, value in stored.items()
        if name in EXPORTED_SETTINGS and command in EXPORTED_SETTINGS[name].commands and name not in explicit_names
        if current.get(name) == built_in.get(name) and value not in (built_in.get(name), [])
    }
    if recipe.data.eval_path or not recipe.data.path:
        defaults.pop("data.eval_fraction", None)
    if task_class:
        defaults.pop("task", None)
    if "task" in defaults and (reason := _find_missing_task_input(current | defaults)):
        say(f"Evaluating the next-token loss instead of task {defaults.pop('task')}, which {reason}.")

    if defaults.keys() & {*_INPUT_SETTINGS, *_TASK_SETTINGS}:
        task_name = defaults.get("task", recipe.task)
        if command == "predict" and task_name == Recipe.task:
            task_name = stored.get("task", task_name)
        formats = (task_class or TASKS.get(task_name, Task)).schema.formats
        sources = find_sources(recipe)
        inherited = {name: defaults.pop(name) for name in _INPUT_SETTINGS if name in defaults}
        defaults |= _select_input_settings(inherited, recipe.data, sources, formats, needs_labels=command != "predict")
        data = _replace_settings(recipe, {name: defaults[name] for name in inherited if name in defaults}).data
        columns = _match_columns(data, sources, formats)
        if "task" in defaults and not columns and _match_columns(data, sources, Task.schema.formats):
            say(f"Evaluating the next-token loss, since the data has no columns for task {defaults.pop('task')}.")
        if defaults.get("task", recipe.task) != stored.get("task"):
            defaults.pop("batch.overlong", None)
        # The other modes only change the layout, and blocks require text without prompts.
        is_plain_text = columns and columns.format.needs in (("text",), ("input_ids",))
        if not (defaults.get("batch.mode") == "blocks" and is_plain_text):
            defaults.pop("batch.mode", None)

    if defaults:
        values = ", ".join(f"{name}={quote(value)}" for name, value in defaults.items())
        say(f"Using the settings that {recipe.model.name} was trained with: {values}.")
    return _replace_settings(recipe, defaults | {"model.use_export_settings": False})


def _load_settings(recipe: Recipe, command: str) -> Settings:
    """For inference, the surrounding run directory adds what the export omits, such as a local teacher's path."""
    name = recipe.model.name
    metadata = ExportMetadata.load(name, recipe.model.revision)
    settings = metadata.settings if metadata else {}
    if command != "train" and (history := load_run_history(name)):
        settings = select_exported_settings(history["recipe"]) | settings
    if "model.quantize" in settings and not SavedAdapter.named(name, recipe.model.revision):
        del settings["model.quantize"]  # a merged model has unquantised weights
    return settings


def _find_missing_task_input(settings: Settings) -> str | None:
    """Returns why the stored task cannot be evaluated with these settings, if it cannot."""
    if settings["task"] not in TASKS:
        return "is defined in its recipe file"
    if settings["task"] == "distill" and not settings.get("distill.teacher"):
        return "needs --distill.teacher"
    if not TASKS[settings["task"]].has_eval_loss and not settings.get("train.score"):
        return "needs --train.score or the score hook in its recipe file"
    return None


def _select_input_settings(
    inherited: Settings, data: DataConfig, sources: Sequence[Source], formats: Formats, needs_labels: bool
) -> Settings:
    """Returns the part of `inherited` that applies to `sources`, which may differ from the run's files."""
    selected = dict(inherited)
    known_names = formats.known_names({})
    if "data.columns" in inherited:
        selected["data.columns"] = {
            role: column for role, column in inherited["data.columns"].items() if role in known_names
        }

    def build_config(**overrides: Any) -> DataConfig:
        return replace(data, **{name.removeprefix("data."): value for name, value in selected.items()} | overrides)

    if "data.encoding" in selected:
        with suppress(UserError):
            for _ in _read_records(build_config(encoding=data.encoding), sources, formats):
                pass
            del selected["data.encoding"]
    if "data.header" in selected:
        without_header = build_config(header=None)
        with suppress(UserError):
            first_record = next(_read_records(without_header, sources, formats), {})
            if formats.known_names(without_header.columns or {}).intersection(map(column_name, first_record)):
                del selected["data.header"]
    if mapping := selected.pop("data.columns", None):
        with suppress(UserError):  # reported with its location when the data is prepared
            mapping = _remove_absent_columns(mapping, _read_records(build_config(columns=mapping), sources, formats))
        is_worse = (
            needs_labels
            and not _match_columns(build_config(columns=mapping), sources, formats)
            and _match_columns(build_config(), sources, formats)
        )
        if mapping and not is_worse:
            selected["data.columns"] = mapping
    return selected


def _remove_absent_columns(mapping: dict[str, str], records: Iterator[Record]) -> dict[str, str]:
    """An empty name disables a role, and is kept."""
    absent = {column for column in mapping.values() if column}
    for record in records:
        absent = {column for column in absent if not has_column(record, column)}
        if not absent:
            break
    return {role: column for role, column in mapping.items() if column not in absent}


def _match_columns(data: DataConfig, sources: Sequence[Source], formats: Formats) -> Columns | None:
    """Returns the format of the first record, or None if it has none of `formats`."""
    with suppress(UserError):
        for record in _read_records(data, sources, formats):
            mapping = data.columns or {}
            return formats.match(tuple(add_nested_columns(record, mapping)), mapping)
    return None


def _read_records(data: DataConfig, sources: Sequence[Source], formats: Formats) -> Iterator[Record]:
    options = ReadOptions.of(data, formats)
    return (record for source in sources for _, record in source.rows(options) if isinstance(record, dict))


def _replace_settings(recipe: Recipe, settings: Settings) -> Recipe:
    for name, value in settings.items():
        section, _, key = name.rpartition(".")
        changes = {section: replace(getattr(recipe, section), **{key: value})} if section else {key: value}
        recipe = replace(recipe, **changes)
    return recipe
