"""Resolves the recipe and builds the `Trainer` for a command whose `model.name` may be an export."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from trainer.checkpoint.export_defaults import apply_export_defaults
from trainer.checkpoint.export_metadata import ExportMetadata
from trainer.console import say
from trainer.data.read.unsplit_sources import find_unsplit_sources
from trainer.inputs import find_all_sources
from trainer.loop import Trainer
from trainer.model.adapter import SavedAdapter
from trainer.recipe import Recipe
from trainer.tasks.classifier import task_name


def resolve_recipe(
    recipe: Recipe, command: str, trainer_class: type[Trainer] | None, explicit_names: Collection[str]
) -> Recipe:
    """Returns the recipe with the data that `command` reads, and with the export's settings as defaults."""
    if command == "evaluate" and recipe.data.eval_path:
        recipe = replace(recipe, data=replace(recipe.data, path=None, weights=None))
    if command == "predict":
        recipe = replace(recipe, data=replace(recipe.data, eval_path=None, eval_fraction=0.0))
    if command != "train":
        _log_model_name(recipe, command, trainer_class)
    find_sources = find_unsplit_sources if command == "predict" else find_all_sources
    task_class = trainer_class.task_class if trainer_class else None
    return apply_export_defaults(recipe, command, find_sources, task_class, explicit_names)


def _log_model_name(recipe: Recipe, command: str, trainer_class: type[Trainer] | None) -> None:
    """A recipe file's `model.name` is the model before training, which is easily mistaken for the result."""
    name = recipe.model.name
    message = f"Model: {name or 'the one that build_model returns'}."
    output_directory = Path(recipe.output_dir).expanduser()
    is_from_this_run = name and Path(name).expanduser().resolve().is_relative_to(output_directory.resolve())
    if (output_directory / "final").is_dir() and not is_from_this_run:
        final = Path(recipe.output_dir, "final")
        message += f" The trained model of this output_dir is not used; to {command} with it, add --model.name {final}."
    say(message)
    metadata = ExportMetadata.load(name, recipe.model.revision)
    if metadata and metadata.trainer_class and trainer_class is None:
        say(
            f"It was trained by the class {metadata.trainer_class}. To use its hooks, run {command} in its recipe file."
        )


def trainer_for(recipe: Recipe, kind: type[Trainer] | None) -> Trainer:
    model = recipe.model
    # New adapters change no output, but quantised and fp8 layers are only built beneath adapters.
    if not (model.quantize or model.precision == "fp8") or SavedAdapter.named(model.name, model.revision):
        recipe = replace(recipe, model=replace(model, lora=None))
    kind = kind or Trainer
    trainer = kind(recipe)
    if recipe.task == Recipe.task and kind.task_class is None and (task := task_name(trainer.config)):
        return kind(replace(recipe, task=task))
    return trainer
