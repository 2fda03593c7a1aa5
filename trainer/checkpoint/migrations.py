"""Settings that a stored run keeps, because their defaults would change its samples."""

import contextlib
import json
from dataclasses import replace
from pathlib import Path

from trainer.checkpoint.format import STATE, folder_of, saved_steps
from trainer.recipe import Recipe

# The behaviour of a run whose stored recipe does not have the setting, by section and name.
IMPLICIT_SETTINGS = {
    ("data", "eval_duplicates"): "independent",
    ("data", "ambiguous"): "accept",
    ("data", "train_base_stop"): False,
    ("model", "image_background"): "white",
}


def apply_stored_settings(recipe: Recipe) -> Recipe:
    """Gives each of IMPLICIT_SETTINGS that is at its default the value of the run in `recipe.output_dir`, if any."""
    stored_recipe = _read_stored_recipe(Path(recipe.output_dir).expanduser())
    if stored_recipe is None:
        return recipe
    for (section_name, name), implicit_value in IMPLICIT_SETTINGS.items():
        section = getattr(recipe, section_name)
        if getattr(section, name) == getattr(type(section), name):
            value = stored_recipe.get(section_name, {}).get(name, implicit_value)
            recipe = replace(recipe, **{section_name: replace(section, **{name: value})})
    return recipe


def _read_stored_recipe(output_directory: Path) -> dict | None:
    """Returns None unless the run has a checkpoint or a final model. Corrupt files are reported when the run opens."""
    checkpoints = output_directory / "checkpoints"
    state_paths = [folder_of(checkpoints, step) / STATE for step in saved_steps(checkpoints)]
    if state_paths or (output_directory / "final").exists():
        for path in (output_directory / "run.json", *state_paths):
            with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
                return json.loads(path.read_bytes())["record"]["recipe"]
    return None
