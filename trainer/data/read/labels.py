"""Records of a text and its label: a class, a list of classes, or a number."""

import ast
import json
import math
import re
from typing import Any

from trainer.batch import Sample
from trainer.data.read.columns import Cells, Columns
from trainer.data.read.items import Item, Labelled
from trainer.data.read.records import BadRecord, as_text, quote
from trainer.data.read.tokens import integers, ready_sample
from trainer.errors import UserError

LARGEST_VALUE = 1e15  # fp32 must hold the squares of the head's gradients

_FRACTION = re.compile(r"[+-]?\d*\.\d*[1-9]\d*(e-\d+)?|[+-]?\d+e-\d+")
_BRACKETS = re.compile(r"\[(.*)\]|\{(.*)\}|\((.*)\)", re.DOTALL)
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ENTRY = re.compile(rf"""{_QUOTED}|[^,\s'"][^,]*""")
_NUMBERS = re.compile(r"(?:[-\d.\s,]|true|false)*+", re.IGNORECASE)
_NUMPY_SCALAR = re.compile(rf"np\.\w+\(({_QUOTED}|[^()]*)\)")


def read_labelled_text(cells: Cells, columns: Columns) -> list[Item]:
    label = _label(cells["label"])
    return [Labelled(_texts(cells), label)]


def read_labelled_tokens(cells: Cells, columns: Columns) -> list[Item]:
    return [Labelled(_tokens(cells), _label(cells["label"]))]


def read_text_with_value(cells: Cells, columns: Columns) -> list[Item]:
    """The value itself travels as an extra."""
    return [Labelled(_texts(cells), "")]


def read_tokens_with_value(cells: Cells, columns: Columns) -> list[Item]:
    return [Labelled(_tokens(cells), "")]


def as_value(label: Any) -> float:
    try:
        value = float(label.replace("\N{MINUS SIGN}", "-") if isinstance(label, str) else label)
    except (TypeError, ValueError, OverflowError):
        value = math.nan
    if abs(value) <= LARGEST_VALUE:
        return value
    cure = "Give one number, such as 3.8. For names of classes, use --task classify."
    if math.isfinite(value):
        cure = f"Give it in larger units: the limit is {LARGEST_VALUE:g}."
    elif re.fullmatch(r"[-+\d.\s]*,[\d,.\s]*", str(label)):
        cure = "Its comma could mark decimals or thousands. Write numbers as 1234.5."
    raise BadRecord(f"the label is {quote(label)}. {cure}")


def _texts(cells: Cells) -> tuple[str, ...]:
    roles = [role for role in ("question", "text", "text_pair", "body") if role in cells]
    texts = tuple(text for role in roles if (text := as_text(cells[role], f"the {role}")).strip())
    if not texts:
        raise BadRecord("the text is empty. Fill it in, or remove the record.")
    return texts


def _tokens(cells: Cells) -> Sample:
    extras = {name: integers(cells[name], name) for name in ("token_type_ids",) if cells.get(name) is not None}
    return ready_sample(cells, extras)


def _label(cell: Any) -> str | tuple[str, ...]:
    entries = _spelled_list(cell.strip()) if isinstance(cell, str) else cell
    if isinstance(entries, list | tuple):
        return tuple(map(_class_name, entries))
    return _class_name(cell)


def _spelled_list(cell: str) -> list[str] | None:
    """A list as JSON, Python, NumPy or PostgreSQL writes it into a table. `[UNK]` and `(other)` are names."""
    if not (match := _BRACKETS.fullmatch(cell)):
        return None
    inside = _NUMPY_SCALAR.sub(r"\1", cell[1:-1]).strip()
    if _NUMBERS.fullmatch(inside):
        return inside.replace(",", " ").split()
    if inside[0] not in "'\"" and ("," not in inside or match[3]):
        return None
    try:
        entries = [entry.strip() for entry in _ENTRY.findall(inside)]
        if cell[0] == "{" and any(entry.startswith(":") for entry in entries):
            raise ValueError("a mapping")
        return [_unquoted(entry) for entry in entries]
    except (SyntaxError, ValueError):
        raise BadRecord(f'the label is {quote(cell)}. Give a list of names, such as ["a", "b"].') from None


def _unquoted(entry: str) -> str:
    if entry[0] == '"':
        return json.loads(entry)
    return ast.literal_eval(entry) if entry[0] == "'" else entry


def _class_name(label: Any) -> str:
    """A fraction stops the run even where bad records are skipped: all the data is for another task."""
    name = as_text(label, "the label").strip()
    if not name:
        raise BadRecord(f"the label is {quote(label)}. Give a class's name or number, or [] for none of several.")
    if _FRACTION.fullmatch(name):
        raise UserError(
            f"the label {quote(label)} is a fraction, and classify would make a class of every value. "
            f"To predict a number, use --task regress. If this is a class, give it a name such as 'v{name}'."
        )
    return name.removesuffix(".0") if re.fullmatch(r"-?\d+\.0", name) else name
