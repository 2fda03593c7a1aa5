"""Rows of Parquet files and data sets.

Arrow gives every object in a column the keys of all the others, as nulls. They are taken out again, but for those
among a call's arguments that the file shows to be real.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from trainer.data.read.duplicate_names import make_names_unique
from trainer.data.read.expansion import check_parquet_expansion
from trainer.data.read.options import ReadOptions, Rows
from trainer.data.read.records import BadRecord, Record, structured

_BATCH_ROWS = 256
_ARGUMENTS = "arguments"


def read_parquet(path: str, options: ReadOptions) -> Rows:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def rows() -> Iterator[Record]:
        with pq.ParquetFile(path) as file:
            for batch in file.iter_batches(_BATCH_ROWS):
                yield from batch.rename_columns(make_names_unique(batch.schema.names)).to_pylist(
                    maps_as_pydicts="lossy"
                )

    try:
        check_parquet_expansion(path)
        yield from read_rows(rows, pq.read_schema(path), options)
    except pa.ArrowException as error:
        raise OSError(error) from None


def parquet_class_names(path: str, column: str) -> list[str]:
    import pyarrow.parquet as pq

    described = json.loads((pq.read_schema(path).metadata or {}).get(b"huggingface", "{}"))
    feature = described.get("info", {}).get("features", {}).get(column, {})
    if isinstance(feature, list):  # how `datasets` wrote a list before version 4
        feature = feature[0]
    return feature.get("feature", feature).get("names", [])  # a list's are its element's


def read_rows(rows: Callable[[], Iterable[Any]], schema: Any, options: ReadOptions) -> Rows:
    """`schema` is Arrow's for the rows, or None where it is not known."""
    cleaner = _Cleaner(rows, options.note)
    types = {field.name: field.type for field in schema or ()}
    for number, row in enumerate(rows(), 1):
        if isinstance(row, dict):
            row = {key: cleaner.clean(value, types.get(key), row) for key, value in row.items()}
        yield number, row


class _Cleaner:
    def __init__(self, rows: Callable[[], Iterable[Any]], note: Callable[[str], None]) -> None:
        self._rows = rows
        self._note = note

    def clean(self, value: Any, kind: Any, row: Record) -> Any:
        """`kind` is the value's Arrow type, if it is known."""
        if not isinstance(value, dict | list) or hasattr(kind, "extension_name"):  # JSON keeps its own nulls
            return value
        if isinstance(value, list):
            if not value or isinstance(value[0], int):
                return value
            inner = getattr(kind, "value_type", None)
            return [self.clean(item, inner, row) for item in value]
        if hasattr(kind, "item_type"):  # a map holds only the keys that it was given
            return {key: self.clean(item, kind.item_type, row) for key, item in value.items()}
        types = _field_types(kind)
        cleaned = {key: self.clean(item, types.get(key), row) for key, item in value.items() if item is not None}
        arguments = value.get(_ARGUMENTS)
        if isinstance(arguments, dict) and len(cleaned[_ARGUMENTS]) < len(arguments):
            kept = cleaned[_ARGUMENTS]
            real = self._real_nulls(value.get("name"), arguments.keys() - kept, types.get(_ARGUMENTS), row)
            cleaned[_ARGUMENTS] = {key: kept.get(key) for key in arguments if key in kept or key in real}
        return cleaned

    def _real_nulls(self, name: Any, nulls: set[str], kind: Any, row: Record) -> set[str]:
        """Those that the tool requires, and those that no call gives a value and that can only be this tool's."""
        parameters = _parameters(row, name)
        declared = {key for key, schema in (parameters.get("properties") or {}).items() if schema is not None}
        never_set = {key for key, inner in _field_types(kind).items() if key in nulls and str(inner) == "null"}
        if never_set - declared and len(self._called_names) > 1:
            never_set &= declared
        real = nulls & {*(parameters.get("required") or ()), *never_set}
        if nulls - real and (not declared or (nulls - real) & declared):
            self._note(
                "null arguments of calls are left out, since Arrow stores missing ones alike; JSON text keeps them"
            )
        return real

    @functools.cached_property
    def _called_names(self) -> set[str]:
        return {name for row in self._rows() for name in _names_of_calls(row)}


def _field_types(kind: Any) -> dict[str, Any]:
    return {field.name: field.type for field in getattr(kind, "fields", ())}


def _parameters(row: Record, name: Any) -> dict[str, Any]:
    """The JSON schema that the row offers for a tool's arguments."""
    with contextlib.suppress(BadRecord, AttributeError, TypeError):  # Malformed tools are reported where they are read.
        for tool in structured(row.get("tools") or row.get("functions"), "the tools") or []:
            tool = structured(tool, "a tool")
            function = tool.get("function") or tool
            if function.get("name") == name:
                parameters = function.get("parameters")
                return {"properties": dict(parameters.get("properties") or {}), "required": parameters.get("required")}
    return {}


def _names_of_calls(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        if value.get(_ARGUMENTS) is not None:
            yield str(value.get("name"))
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _names_of_calls(item)
