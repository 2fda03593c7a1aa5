"""What every raw record must satisfy, and how its cells are read and quoted."""

import ast
import json
import re
import reprlib
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from trainer.errors import UserError

Record = dict[str, Any]

MAX_CHARACTERS = 16_000_000
MAX_DEPTH = 64
MAX_TURNS = 2_000
TOO_LARGE = f"the record has over {MAX_CHARACTERS:,} characters. Split it into smaller records."
ACCEPT_HINT = "If the data is correct as it is, give --data.ambiguous accept."
TOO_DEEP = f"the record is nested over {MAX_DEPTH} levels deep. Flatten it."

_SHORT = reprlib.Repr()
_SHORT.maxstring = 80
_SHORT.maxlist = 12
_SHORT.maxlevel = 2

# A string, or what NumPy writes where Python would not: `array(`, its dtype, and no comma between two objects.
_NUMPY_SPELLING = re.compile(
    r"""(?P<string>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|\barray(?=\()|,\s*dtype=\w+|(?P<gap>(?<=[})])\s+(?=[{a]))"""
)


class BadRecord(UserError):
    """A fault of one record, which `data.bad_records=skip` may pass over. Whoever knows the place adds it."""


class AmbiguousRecord(BadRecord):
    """A record that has two possible interpretations. `data.ambiguous=accept` disables the checks that raise this."""

    def __str__(self) -> str:
        return f"{super().__str__()} {ACCEPT_HINT}"


class Unwanted(Exception):
    """The record is sound, but has nothing that should be trained."""


class Place(NamedTuple):
    file: str
    line: int  # in Parquet files and data sets, the row's number from 1

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class TableRow(dict):
    """A record from a table, where a space at the edge of a cell is seldom meant."""


class Passage(dict):
    """A document's text. A long one comes in several passages, so that it need not fit in memory."""

    def __init__(self, text: str, first: bool = True, last: bool = True) -> None:
        super().__init__(text=text)
        self.first = first
        self.last = last


def common_prefix_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    differences = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


def quote(value: Any) -> str:
    return _SHORT.repr(value)


def column_name(key: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(key).strip().lower())


def parse_json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise BadRecord(TOO_DEEP) from None
    except ValueError as error:
        reason = f"{error.msg}, character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise BadRecord(f"{what} is not valid JSON ({reason}). Correct it.") from None


def check_record(record: Any) -> int:
    """Raises what a reader found wrong with the record or what the limits do, and returns its size."""
    if isinstance(record, BadRecord):
        raise record
    if not isinstance(record, dict):
        raise BadRecord(f"the record is {quote(record)}. Give an object with named fields, such as messages or text.")
    return check_limits(record)


def check_limits(value: Any, depth: int = 0) -> int:
    """Refuses a value that is too large, too deep or not Unicode, and returns its size in characters."""
    if isinstance(value, str):
        size = len(value)
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError as error:
                near = quote(value[max(error.start - 20, 0) : error.end])
                raise BadRecord(f"half of a surrogate pair stands at the end of {near}. Remove it.") from None
    elif isinstance(value, dict | list):
        if depth >= MAX_DEPTH:
            raise BadRecord(TOO_DEEP)
        size = 0
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            if type(item) is str and item.isascii():  # the two usual cases, without a call
                size += len(item)
            elif type(item) is int:
                size += 1
            else:
                size += check_limits(item, depth + 1)
    else:
        size = 1
    if size > MAX_CHARACTERS:
        raise BadRecord(TOO_LARGE)
    return size


def structured(value: Any, what: str) -> Any:
    """A list or object, also where a table has stored it as text: in JSON, or in Python's spelling as pandas does."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        parsed = parse_json(value, what)
    except BadRecord:
        parsed = _python_literal(value)
        if parsed is None:
            raise
    check_limits(parsed)
    return parsed


def _python_literal(text: str) -> list | dict | None:
    source = _NUMPY_SPELLING.sub(lambda match: "," if match["gap"] else match["string"] or "", text.strip())
    try:
        with warnings.catch_warnings(action="ignore"):
            value = json.loads(json.dumps(ast.literal_eval(source)))
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return None
    return value if isinstance(value, list | dict) else None


def as_text(value: Any, what: str) -> str:
    """A cell as text. Missing values, which pandas writes as NaN, are empty."""
    if isinstance(value, str):
        return value
    if value is None or value != value:
        return ""
    if isinstance(value, dict | list | bytes):
        raise BadRecord(f"{what} is {quote(value)}, not text. Store it as one string.")
    return json.dumps(value) if isinstance(value, bool) else str(value)


def as_flag(value: Any) -> bool | None:
    """True or false as JSON, Python or a spreadsheet spells it, and None for anything else."""
    word = str(value).strip().lower()
    if word in ("true", "1", "1.0"):
        return True
    return False if word in ("false", "0", "0.0") else None
