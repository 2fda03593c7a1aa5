"""The entry point of recipe files, `packtune` and `python -m trainer`."""

import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from trainer.commands.folders import require_model
from trainer.errors import UserError
from trainer.recipe import Recipe, require

COMMANDS = {
    "train": "Train, or continue the run in output_dir (the default).",
    "evaluate": "Score model.name on data.eval_path.",
    "predict": "Write each record of data.path with the model's prediction.",
    "chat": "Talk to model.name in the terminal.",
    "inspect": "Show the data and which tokens are trained, without loading weights.",
    "verify": "Check one step's gradient against the stock model's.",
    "export": "Turn a checkpoint into a Hugging Face folder or PEFT adapter.",
    "init": "Write a starter recipe to edit.",
}


def main(recipe: Recipe | None = None, trainer: type | None = None, arguments: Sequence[str] | None = None) -> None:
    """Runs the command on the command line, with `recipe` as its defaults and `trainer` as its class."""
    try:
        _run(recipe or Recipe(), trainer, list(sys.argv[1:] if arguments is None else arguments))
    except UserError as error:
        from trainer.console import printable

        print(f"error: {printable(str(error))}", file=sys.stderr)  # from any rank, which may be the only one to fail
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        raise SystemExit(130) from None


def _run(recipe: Recipe, kind: Any, arguments: list[str]) -> None:
    from trainer.commands.flags import Flags

    command = arguments.pop(0) if arguments and not arguments[0].startswith("-") else "train"
    require(command in COMMANDS, f"{command!r} is no command; choose from {', '.join(COMMANDS)}.")
    program = Path(sys.argv[0]).name.replace("__main__.py", "packtune")
    listed = "\n".join(f"  {name:<10}{text}" for name, text in COMMANDS.items())
    flags = Flags(recipe, program, f"commands:\n{listed}")
    add = flags.parser.add_argument
    add("--version", action="version", version=f"packtune {_version()}", help="Show the version and exit.")
    if command in ("inspect", "evaluate"):
        add("--json", action="store_true", help="Print one JSON object.")
    if command == "evaluate":
        add("--reference", metavar="MODEL", help="DPO's reference model. Default: the one that training started from.")
    if command == "export":
        add(
            "--from",
            dest="source",
            metavar="CHECKPOINT",
            help="A checkpoint's folder or step, or best. Default: the newest, or the best after early stopping.",
        )
        add("--to", metavar="FOLDER", help="Where to write. Default: export/ in output_dir.")
        add("--merge", action="store_true", help="Merge an adapter into the model's weights.")
        add("--dtype", choices=["bf16", "fp16", "fp32"], help="Of the written weights. Default: the source's.")
    if command == "predict":
        add("--to", metavar="FILE", help="The file to write: .jsonl, .json, .csv, .tsv, .parquet or .xlsx.")
    if command == "init":
        add("--to", metavar="FILE", default="recipe.py", help="The file to write.")
    recipe, options = flags.parse(arguments)
    if "trainer_class" in flags.explicit_names and command != "export":
        _require_trainer_class(recipe.trainer_class, kind, options.get("config", "the command line"))

    if command == "init":
        from trainer.commands.init import init

        return init(recipe, Path(options["to"]))
    if command == "export":
        from trainer.commands.export import export

        return export(recipe, kind, options["source"], options["to"], options["merge"], options["dtype"])
    require_model("model.name", recipe.model.name)
    require_model("distill.teacher", recipe.distill.teacher)
    if command in ("evaluate", "predict", "chat"):
        return _use_model(command, recipe, kind, options, flags.explicit_names)
    if kind is None:  # a subclass may bring its own model and data
        require(recipe.model.name, "No model: give --model.name, a Hugging Face name or a folder.")
        require(recipe.data.path, "No data: give --data.path, a file, folder, glob or Hub data set.")
        recipe.data.check_weights()
        from trainer.loop import Trainer

        kind = Trainer
    from trainer.commands.trained import resolve_recipe

    recipe = resolve_recipe(recipe, "train", kind, flags.explicit_names)
    if command == "inspect":
        from trainer.commands.inspect import inspect

        inspect(kind(recipe), options["json"])
    elif command == "verify":
        from trainer.commands.verify import verify

        with tempfile.TemporaryDirectory() as scratch:
            if not verify(kind(replace(recipe, output_dir=scratch))):
                raise SystemExit(1)
    else:
        kind(recipe).train()


def _require_trainer_class(expected_name: str | None, trainer_class: type | None, location: str) -> None:
    """A run's recipe.yaml has its settings, but not the hooks of its `Trainer` subclass."""
    class_names = [parent.__name__ for parent in trainer_class.__mro__] if trainer_class else []
    require(
        expected_name is None or expected_name in class_names,
        f"{location} has trainer_class {expected_name}, whose hooks are in its recipe file. Pass the same arguments "
        "to that file, or add --trainer_class null to run without the class.",
    )


def _version() -> str:
    try:
        return metadata.version("packtune")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _use_model(command: str, recipe: Recipe, kind: Any, options: dict[str, Any], explicit_names: set[str]) -> None:
    if kind is None:  # a subclass may bring its own model and data
        final = Path(recipe.output_dir, "final")
        wanted = f"such as {final}" if os.path.isdir(final.expanduser()) else "a Hugging Face name or a folder"
        require(recipe.model.name, f"No model: give --model.name, {wanted}.")
    if command == "predict":
        from trainer.commands.record_writers import require_known_format

        require(options["to"], "No file to write: give --to, such as predictions.jsonl.")
        to = Path(options["to"]).expanduser()
        require(not os.path.lexists(to), f"--to {to} is already there. Remove it, or give another name.")
        require_known_format(to)
        require(kind or recipe.data.path, "No data: give --data.path, a file, folder, glob or Hub data set.")
    from trainer.commands.trained import resolve_recipe

    recipe = resolve_recipe(recipe, command, kind, explicit_names)
    if command == "evaluate":
        if kind is None:
            has_data = recipe.data.eval_path or (recipe.data.path and recipe.data.eval_fraction)
            require(has_data, "No evaluation data: give --data.eval_path, a file, folder, glob or Hub data set.")
        from trainer.commands.evaluate import evaluate

        evaluate(recipe, kind, options["json"], options["reference"])
    elif command == "predict":
        from trainer.commands.predict import predict

        predict(recipe, kind, to)
    else:
        from trainer.commands.chat import chat

        chat(recipe, kind)
