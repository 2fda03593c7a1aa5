"""Dotted names in `data.columns`, such as `reward_model.ground_truth`, which select nested fields."""

import copy
from collections.abc import Mapping
from typing import Any

from trainer.data.read.records import BadRecord, Record, column_name, structured

_MISSING = object()


def add_nested_columns(record: Record, mapping: Mapping[str, str]) -> Record:
    """Returns `record` with a column for each dotted name in `mapping` that it has. The argument is not modified."""
    for name in mapping.values():
        if name and "." in name and not _has_top_level_column(record, name):
            value = _get_nested_value(record, name)
            if value is not _MISSING:
                record = copy.copy(record)
                record[name] = value
    return record


def has_column(record: Record, name: str) -> bool:
    """Returns whether `name` is a column of `record`, or the dotted name of a nested field."""
    return _has_top_level_column(record, name) or _get_nested_value(record, name) is not _MISSING


def list_columns(record: Record) -> list[str]:
    """Returns the column names, with each object-valued column replaced by the dotted names of its fields."""
    names = []
    for key, value in record.items():
        names += [f"{key}.{field}" for field in value] if isinstance(value, dict) and value else [key]
    return names


def _has_top_level_column(record: Record, name: str) -> bool:
    return name in record or column_name(name) in map(column_name, record)


def _get_nested_value(value: Any, dotted_name: str) -> Any:
    for part in dotted_name.split("."):
        try:
            value = structured(value, part)  # a table stores an object as JSON text
        except BadRecord:
            return _MISSING
        if isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        elif isinstance(value, dict):
            matches = (item for key, item in value.items() if column_name(key) == column_name(part))
            value = value[part] if part in value else next(matches, _MISSING)
        else:
            return _MISSING
    return value
