"""Keeps every column of a table whose header repeats a name."""

from collections.abc import Collection, Sequence
from itertools import count


def find_unused_name(name: str, used_names: Collection[str]) -> str:
    """Returns `name`, or else the first of `name_2`, `name_3`, ... that is not in `used_names`."""
    candidates = (name if number == 1 else f"{name}_{number}" for number in count(1))
    return next(candidate for candidate in candidates if candidate not in used_names)


def make_names_unique(names: Sequence[str]) -> list[str]:
    """The first column of each name keeps it, and a later one gets its position as a suffix."""
    used_names = set(names)
    unique_names: dict[str, None] = {}
    for position, name in enumerate(names, 1):
        unique_name = find_unused_name(f"{name}_{position}", used_names) if name in unique_names else name
        used_names.add(unique_name)
        unique_names[unique_name] = None
    return list(unique_names)
