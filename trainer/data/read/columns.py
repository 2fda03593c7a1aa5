"""Which format a record has, judged by the names of its columns alone."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from trainer.data.read.items import Item
from trainer.data.read.records import BadRecord, Record, column_name, quote
from trainer.errors import UserError

Cells = dict[str, Any]  # role -> what a record has in the column with that role

_FAMILIES = {"conversations": "ShareGPT", "instruction": "Alpaca", "src": "PaddleNLP"}
_VAGUE = ("user", "target")  # as often an id or a topic, so any other name wins
_UNTITLED = ("system", "tools", "options", "images", "media")
_CLASS_COLUMNS = {"label", "category", "labels", "class", "intent", "sentiment"}
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?")


@dataclass(frozen=True)
class Format:
    """One way to write a record: the roles that its columns have, and the function that reads them."""

    read: Callable[[Cells, "Columns"], list[Item]]
    needs: tuple[str, ...]
    optional: tuple[str, ...] = ()
    title: str = ""  # by default, the names of its columns


class Column(NamedTuple):
    name: str  # ours, which matters since `prompt` and `question` are read differently
    key: str  # the record's own


@dataclass(frozen=True)
class Columns:
    """The format that some columns have, and the role of each."""

    format: Format
    roles: dict[str, Column]
    notes: tuple[str, ...]
    unused_keys: tuple[str, ...] = ()
    in_table: bool = False  # where every cell is text
    has_default_system: bool = False

    def name(self, role: str) -> str | None:
        return self.roles[role].name if role in self.roles else None

    def cells(self, record: Record) -> Cells:
        if self.in_table:
            return {role: self._tidy(record[column.key]) for role, column in self.roles.items()}
        return {role: record[column.key] for role, column in self.roles.items()}

    @cached_property
    def title(self) -> str:
        names = [column.name for role, column in self.roles.items() if role not in _UNTITLED]
        family = next((f"{_FAMILIES[name]} " for name in names if name in _FAMILIES), "")
        return self.format.title or family + "/".join(names)

    @cached_property
    def verbatim(self) -> bool:
        """Whether texts are joined as they are, without the chat template, as TRL does with these columns."""
        if self.roles.keys() & {"messages", "system", "tools", "history", "images"}:
            return False
        if "chosen" in self.roles and not self.roles.keys() & {"question", "input"}:
            return True
        if self.has_default_system:
            return False
        return self.name("question") == "prompt" and self.name("answer") in (None, "completion")

    def _tidy(self, cell: Any) -> Any:
        """Without stray spaces. Indentation stays, and so does a space that may part a prompt from its completion."""
        if not isinstance(cell, str) or "\n" in cell or cell.startswith("    "):
            return cell
        padded = cell.startswith(" ") and cell.endswith(" ")
        return cell if self.verbatim and not padded else cell.strip(" ")


@dataclass(frozen=True)
class Formats:
    """All the formats that a task reads."""

    names: Mapping[str, tuple[str, ...]]  # each role that a column can have, and the names that it goes by
    formats: tuple[Format, ...]  # from the most specific
    wanted: str  # the usual columns, in words
    example: tuple[str, ...]  # the names that a message suggests for data.columns
    ignores_weight: bool = False  # for inference, which computes no loss

    @cached_property
    def _needed(self) -> set[str]:
        return {role for entry in self.formats for role in entry.needs}

    def known_names(self, mapping: dict[str, str]) -> set[str]:
        """The names by which a table's header is recognised."""
        ours = {name for names in self.names.values() for name in names}
        mapped = [column_name(theirs) for theirs in mapping.values() if theirs]
        return ours.union(mapped, (name.partition(".")[0] for name in mapped))

    def check_mapping(self, mapping: dict[str, str]) -> None:
        for ours in mapping.keys() - self.known_names({}):
            choices = ", ".join(names[0] for names in self.names.values())
            raise UserError(f"data.columns maps our names to yours, and {quote(ours)} is not ours. Use {choices}.")

    def match(self, keys: tuple[str, ...], mapping: dict[str, str], in_table: bool = False) -> Columns:
        """`mapping` is data.columns. The keys of a table may be a row of data that was taken for its header."""
        if in_table and self._is_data(keys, mapping):
            raise self.missing_header(keys)
        candidates = self._candidates(keys, mapping)
        if self.ignores_weight:
            candidates.pop("weight", None)
        asked_for = {role for role in self._needed & candidates.keys() if candidates[role][0].name in mapping}
        if {"chosen", "rejected"} <= candidates.keys() - self._needed and not asked_for - {"question", "input"}:
            kept = {ours: key for ours, key in mapping.items() if key and ours not in ("chosen", "rejected")}
            answers = kept | {"answer": candidates["chosen"][0].key}
            pairs = ", ".join(f"{ours}: {theirs}" for ours, theirs in answers.items())
            raise UserError(
                f"this is preference data. Give --task dpo, or for the good answers alone --data.columns '{{{pairs}}}'."
            )
        fitting = [entry for entry in self.formats if candidates.keys() >= set(entry.needs)]
        if not fitting:
            cure = self._header_cure(keys) if in_table and not candidates else ""
            raise BadRecord(
                f"the columns are {quote(list(keys))}, but the task needs {self.wanted}. {cure}{self._cure}"
            )
        # A format that needs a column named in data.columns comes before one that merely fits.
        chosen = max(fitting, key=lambda entry: len(asked_for.intersection(entry.needs)))
        plain = chosen.needs == ("text",)
        if plain and not asked_for and candidates.keys() & {"question", "answer"}:
            raise BadRecord(
                f"the columns {quote(list(keys))} could be plain text, or a question and its answer. "
                f"{self._cure} For plain text, give '{{text: text}}'."
            )
        roles = _assign(chosen, candidates)
        used = {column.key for column in roles.values()}
        parents = {column_name(key).partition(".")[0] for key in used if "." in key}
        unused = [key for key in keys if key and key not in used and column_name(key) not in parents]
        notes = [f"columns not used: {quote(unused)}; data.columns chooses others"] if unused else []
        if plain and _CLASS_COLUMNS.intersection(map(column_name, unused)):
            notes.append("read as plain text; --task classify would learn the labels instead")
        return Columns(chosen, roles, tuple(notes), tuple(unused), in_table)

    def missing_header(self, keys: tuple[str, ...]) -> UserError:
        return UserError(f"the table starts with {quote(list(keys))}, which looks like data. {self._header_cure(keys)}")

    @property
    def _cure(self) -> str:
        pairs = ", ".join(f"{name}: {letter}" for name, letter in zip(self.example, "ABCDEFGH", strict=False))
        return f"Name yours with --data.columns '{{{pairs}}}'."

    def _header_cure(self, keys: tuple[str, ...]) -> str:
        names = list(self.example)
        if names[-1] == "label" and len(keys[0]) < len(keys[-1]):
            names.insert(0, names.pop())
        names += ["other"] * (len(keys) - len(names))
        return f"If there is no header row, name the columns in order, such as --data.header '[{', '.join(names)}]'. "

    def _is_data(self, keys: tuple[str, ...], mapping: dict[str, str]) -> bool:
        """Whether a header has a number and none of our names. pandas numbers columns from 0, and that is a header."""
        names = [column_name(key) for key in keys if key]
        numbered = names == [str(number) for number in range(len(names))]
        if numbered or self.known_names({}).intersection(names):
            return False
        return any(map(_NUMBER.fullmatch, filter(None, mapping.values()) if mapping else keys))

    def _candidates(self, keys: tuple[str, ...], mapping: dict[str, str]) -> dict[str, list[Column]]:
        """For each role, the columns that could have it."""
        taken = {column_name(theirs) for theirs in mapping.values() if theirs}
        spelled = [Column(column_name(key), key) for key in keys]
        candidates = {}
        for role, names in self.names.items():
            ours = next((name for name in names if name in mapping), None)
            if ours is None:
                found = [column for name in names for column in spelled if column.name == name and name not in taken]
            elif not (theirs := mapping[ours]):
                continue
            elif theirs in keys:
                found = [Column(ours, theirs)]
            else:
                found = [Column(ours, column.key) for column in spelled if column.name == column_name(theirs)]
                if not found and role in self._needed - {"input"}:
                    raise BadRecord(f"data.columns names {quote(theirs)}, but the columns are {quote(list(keys))}.")
            if found:
                candidates[role] = found
        return candidates


def _assign(chosen: Format, candidates: dict[str, list[Column]]) -> dict[str, Column]:
    """One column for each of the format's roles. A weight and pictures are never left unread."""
    roles = {}
    for role, (first, *others) in candidates.items():
        if role not in (*chosen.needs, *chosen.optional, "weight", "images"):
            continue
        if others and role == "answer" and role not in chosen.needs:  # a conversation has its own
            continue
        if first.name != "label" and any(column.name not in _VAGUE for column in others):
            raise BadRecord(
                f"any of {quote([column.key for column in (first, *others)])} could be the {role}. "
                f"Choose with --data.columns '{{{first.name}: {column_name(first.key)}}}'."
            )
        roles[role] = first
    return roles
