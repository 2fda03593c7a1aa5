"""A recipe's fields as flags and YAML keys. Flags beat YAML, which beats the Python recipe."""

import difflib
import re
from argparse import SUPPRESS, ArgumentError, RawDescriptionHelpFormatter
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

import docstring_parser
import yaml
from jsonargparse import ArgumentParser, DefaultHelpFormatter

from trainer.errors import UserError
from trainer.recipe import Recipe, require


class Setting(NamedTuple):
    name: str  # dotted
    kind: Any
    value: Any
    description: str


def _section(kind: Any) -> Any:
    """The dataclass that a field holds, if it holds one."""
    return next((option for option in (kind, *get_args(kind)) if is_dataclass(option)), None)


def settings(section: Any, prefix: str = "") -> Iterator[Setting]:
    """Every field of a recipe, or of one of its sections."""
    described = {entry.arg_name: entry.description for entry in docstring_parser.parse(section.__doc__).params}
    for entry in fields(section):
        value = getattr(section, entry.name)
        if inner := _section(entry.type):
            yield from settings(value or inner(), f"{prefix}{entry.name}.")
        else:
            description = " ".join((described.get(entry.name) or "").split())
            yield Setting(prefix + entry.name, entry.type, value, description)


class _Help(RawDescriptionHelpFormatter, DefaultHelpFormatter):
    """Keeps each command on its own line."""


class Flags:
    def __init__(self, recipe: Recipe, program: str, description: str) -> None:
        self.recipe = recipe
        self.explicit_names: set[str] = set()  # the settings that `parse` found in flags or YAML
        self.types = {setting.name: setting.kind for setting in settings(recipe)}
        self.parser = ArgumentParser(
            prog=program,
            description=description,
            usage="%(prog)s [command] [--config run.yaml] [--section.field value ...]",
            formatter_class=_Help,
            exit_on_error=False,
            allow_abbrev=False,
        )
        self.parser.add_argument("--config", default=SUPPRESS, metavar="FILE", help="A YAML file of these settings.")
        group = self.parser.add_argument_group("settings")  # so that a command's own options come first
        lora = "Also --model.lora. true or false: train adapters. Any --model.lora.* flag turns them on."
        group.add_argument("--lora", type=bool | dict | None, default=SUPPRESS, help=lora)
        for name, kind, value, text in settings(recipe):
            now = f" [{value}]".replace("%", "%%") if value not in (None, ()) else ""
            group.add_argument(f"--{name}", type=kind, default=SUPPRESS, metavar="X", help=text + now)

    def parse(self, arguments: Sequence[str]) -> tuple[Recipe, dict[str, Any]]:
        """The recipe, and the values of any options that a command has added to `parser`."""
        # The parser cannot hold a flag beside others that extend its name.
        arguments = [re.sub(r"^--model\.lora(?=$|=)", "--lora", argument) for argument in arguments]
        for name in (argument[2:].partition("=")[0] for argument in arguments if argument.startswith("--")):
            if f"--{name}" not in self.parser._option_string_actions and not name.startswith("data.columns."):
                raise self._unknown(name, "the command line")
        try:
            given = self.parser.parse_args(list(arguments)).as_dict()
        except ArgumentError as error:
            raise _one_line(error) from error
        options = {name: given.pop(name) for name in list(given) if name not in {e.name for e in fields(Recipe)}}
        values = self._read(options["config"]) if "config" in options else {}
        if "lora" in options:
            values |= self._checked({"model": {"lora": options["lora"]}}, "--model.lora")
        flags = dict(self._flattened(given))
        if any(name.startswith("model.lora.") for name in flags):
            values["model.lora"] = True
        self.explicit_names = {*values, *flags}
        return _with(self.recipe, values | flags), options

    def _read(self, path: str) -> dict[str, Any]:
        try:
            tree = yaml.safe_load(Path(path).read_bytes())
        except (OSError, yaml.YAMLError) as error:
            raise UserError(f"--config {path} cannot be read: {' '.join(str(error).split())}") from error
        require(isinstance(tree or {}, dict), f"{path} must hold settings by section, such as 'optim: {{lr: 1e-4}}'.")
        return self._checked(tree or {}, path)

    def _checked(self, tree: dict[str, Any], place: str) -> dict[str, Any]:
        values = {}
        for name, value in self._flattened(tree):
            if name == "model.lora" and value in (None, False, True, {}):
                values[name] = value is True or value == {}
            elif name in self.types:
                try:
                    values[name] = self.parser.parse_object({name: value})[name]
                except ArgumentError as error:
                    raise _one_line(error, f"{place}: ") from error
            elif value or not any(known.startswith(f"{name}.") for known in self.types):
                raise self._unknown(name, place)
        return values

    def _flattened(self, tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
        for key, value in tree.items():
            if isinstance(value, dict) and value and f"{prefix}{key}" not in self.types:
                yield from self._flattened(value, f"{prefix}{key}.")
            else:
                yield f"{prefix}{key}", value

    def _unknown(self, name: str, place: str) -> UserError:
        inside = [known for known in self.types if known.startswith(f"{name}.")]
        same = [known for known in self.types if known.endswith("." + name.rpartition(".")[2])]
        close = inside or same or difflib.get_close_matches(name, self.types, 1)
        return UserError(f"{name} in {place} is no setting; {f'did you mean {close[0]}?' if close else 'see --help.'}")


def _one_line(error: ArgumentError, place: str = "") -> UserError:
    lines = [line.strip() for line in str(error).splitlines() if not line.strip().startswith("Source:")]
    message = place + " ".join(lines[:2]).replace("Parser key ", "")
    if message.lower().startswith("unrecognized arguments"):
        message += ". Each value follows its flag, and a glob, a list or a text with spaces goes in quotes."
    return UserError(message)


def _with(section: Any, values: dict[str, Any], prefix: str = "") -> Any:
    changes: dict[str, Any] = {}
    for entry in fields(section):
        name = prefix + entry.name
        inner = _section(entry.type)
        if inner and values.get(name) is False:
            changes[entry.name] = None
        elif inner and any(key == name or key.startswith(f"{name}.") for key in values):
            changes[entry.name] = _with(getattr(section, entry.name) or inner(), values, f"{name}.")
        elif name in values:
            changes[entry.name] = values[name]
    return replace(section, **changes)
