"""`init`: a starter recipe."""

from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from trainer.console import say
from trainer.errors import UserError
from trainer.recipe import Recipe

STARTER = '''"""Train with `accelerate launch`. Add `inspect` to see the data, or `--help` for every field."""

from trainer import {names}, main

recipe = Recipe(
{lines}
)

if __name__ == "__main__":
    main(recipe)
'''
SHOWN = {"output_dir", "name", "path", "mode", "samples_per_step", "lr", "epochs"}  # even at their defaults


def init(recipe: Recipe, path: Path) -> None:
    model = replace(recipe.model, name=recipe.model.name or "HuggingFaceTB/SmolLM2-135M-Instruct")
    data = replace(recipe.data, path=recipe.data.path or "data.jsonl")
    names = {"Recipe"}
    lines = "\n".join(f"    {argument}," for argument in _arguments(replace(recipe, model=model, data=data), names))
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(STARTER.format(names=", ".join(sorted(names)), lines=lines))
    except OSError as error:
        raise UserError(f"{path} was not written: {error.strerror}. Name another file with --to.") from error
    say(f"Wrote {path}. Edit it, then run: accelerate launch {path}")


def _arguments(section: Any, names: set[str]) -> list[str]:
    arguments = []
    defaults = type(section)()
    for name in (entry.name for entry in fields(section)):
        value = getattr(section, name)
        inner = _arguments(value, names) if is_dataclass(value) else []
        if inner or name in SHOWN or value != getattr(defaults, name):
            if is_dataclass(value):
                names.add(type(value).__name__)
            shown = f"{type(value).__name__}({', '.join(inner)})" if is_dataclass(value) else repr(value)
            arguments.append(f"{name}={shown}")
    return arguments
