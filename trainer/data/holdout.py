"""Which of a source's records `data.eval_fraction` holds out."""

import array
import contextlib
import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from trainer.data.read.columns import Formats
from trainer.data.read.documents import word_border
from trainer.data.read.nested import add_nested_columns
from trainer.data.read.options import ReadOptions
from trainer.data.read.records import Passage, Place, Record, TableRow, column_name
from trainer.data.read.sources import Source
from trainer.errors import UserError
from trainer.recipe import Recipe

Rows = Iterator[tuple[Place, Any]]
SplitRows = Iterator[tuple[Place, Any, bool]]  # with whether the record is held out

_ID_COLUMNS = {"", "id", "idx", "index", "uid", "uuid"}
_HASH_BYTES = 8


def starts_record(record: Any) -> bool:
    return not isinstance(record, Passage) or record.first


def hold_out(source: Source, recipe: Recipe, formats: Formats, options: ReadOptions) -> SplitRows:
    """Yields the records of a training source with their side of the split. A single document gives its end."""
    if len(_get_record_hashes(source, recipe, formats)) == 1:
        passages = (record for _, record in source.rows(options) if isinstance(record, Passage))
        character_count = sum(len(passage["text"]) for passage in passages)
        if character_count < 2:
            raise UserError(f"{source.name} has one record, so none can be held out. Unset data.eval_fraction.")
        train_count = round(character_count * (1 - recipe.data.eval_fraction))
        yield from _split_document(source.rows(options), min(max(train_count, 1), character_count - 1))
        return
    eval_flags = iter(_compute_eval_mask(source, recipe, formats))
    is_eval = False
    for location, record in source.rows(options):
        if starts_record(record):
            is_eval = bool(next(eval_flags, False))
        yield location, record, is_eval


def _compute_eval_mask(source: Source, recipe: Recipe, formats: Formats) -> np.ndarray:
    """Returns True for each held-out record. The first source that contains a record decides for all its copies."""
    seen_hashes = eval_hashes = np.empty(0, np.uint64)
    for current in source.train_sources or [source]:
        hashes = _get_record_hashes(current, recipe, formats)
        record_count = len(hashes)
        eval_count = min(max(round(record_count * recipe.data.eval_fraction), 1), record_count - 1)
        ranks = np.random.default_rng([recipe.seed, record_count]).permutation(record_count)
        if recipe.data.eval_duplicates == "independent":
            mask = ranks < eval_count
        else:
            inherited_count = int(np.isin(hashes, eval_hashes).sum())
            shuffled = hashes[np.argsort(ranks)]
            candidates = shuffled[~np.isin(shuffled, seen_hashes)]
            selected = _select_groups(candidates, eval_count - inherited_count, allow_empty=inherited_count > 0)
            eval_hashes = np.append(eval_hashes, selected)
            seen_hashes = np.append(seen_hashes, hashes)
            mask = np.isin(hashes, eval_hashes)
        if current is source:
            break
    if record_count and (mask.all() or not mask.any()):
        raise UserError(
            f"data.eval_fraction cannot split {source.name}: its {record_count:,} records are duplicates of each other "
            "or of records in an earlier data.path entry. Remove the duplicates, or give data.eval_path."
        )
    return mask


def _select_groups(shuffled_hashes: np.ndarray, max_records: int, allow_empty: bool) -> np.ndarray:
    """Returns the hashes of the first groups of duplicates that fit in `max_records`, or else of the smallest."""
    hashes, first_indices, group_sizes = np.unique(shuffled_hashes, return_index=True, return_counts=True)
    order = np.argsort(first_indices)
    selected = []
    for group_index in order:
        if max_records <= 0:
            break
        if group_sizes[group_index] <= max_records:
            selected.append(group_index)
            max_records -= group_sizes[group_index]
    if not selected and not allow_empty and len(order):
        selected.append(order[np.argmin(group_sizes[order])])
    return hashes[selected]


def _get_record_hashes(source: Source, recipe: Recipe, formats: Formats) -> np.ndarray:
    """Returns a content hash for each record. The result is cached on `source`."""
    if source.record_hashes is None:
        mapping = recipe.data.columns or {}
        match_columns = functools.lru_cache(256)(functools.partial(formats.match, mapping=mapping))

        def select_content(record: Record) -> Record:
            if not source.has_custom_render:
                with contextlib.suppress(UserError):  # reported when the record is rendered
                    record = add_nested_columns(record, mapping)
                    roles = match_columns(tuple(record), in_table=isinstance(record, TableRow)).roles
                    return {role: record[column.key] for role, column in roles.items() if role != "weight"}
            return {str(key): value for key, value in record.items() if column_name(key) not in _ID_COLUMNS}

        records = (record for _, record in source.rows(ReadOptions.of(recipe.data, formats)))
        source.record_hashes = _hash_records(records, select_content)
    return source.record_hashes


def _hash_records(records: Iterable[Any], select_content: Callable[[Record], Record]) -> np.ndarray:
    hashes = array.array("Q")
    for index, record in enumerate(records):
        serialized = str(index)  # an invalid record is a duplicate of no other
        if isinstance(record, dict):
            content = select_content(record).items()
            stripped = {key: value.strip() if isinstance(value, str) else value for key, value in content}
            with contextlib.suppress(RecursionError, TypeError, ValueError):
                serialized = json.dumps(stripped, sort_keys=True, default=_serialize_value)
        if not starts_record(record):
            serialized += str(hashes.pop())
        hashes.append(int.from_bytes(hashlib.blake2b(serialized.encode(), digest_size=_HASH_BYTES).digest()))
    return np.array(hashes, np.uint64)


def _serialize_value(value: Any) -> str:
    """Serializes a value that JSON has no type for. `str` would abbreviate an array and omit an image's pixels."""
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        value = np.asarray(value).tobytes()
    return hashlib.blake2b(value).hexdigest() if isinstance(value, bytes) else str(value)


def _split_document(rows: Rows, trained: int) -> SplitRows:
    """Holds out what follows about `trained` characters. No end token is put where the two meet."""
    for place, passage in rows:
        text = passage["text"]
        if 0 <= trained < len(text):
            border = word_border(text, trained)
            if text[:border].strip():
                yield place, Passage(text[:border], passage.first, last=False), False
            rest = Place(place.file, place.line + text.count("\n", 0, border))
            yield rest, Passage(text[border:], first=True, last=passage.last), True
        else:
            yield place, passage, trained < 0
        trained -= len(text)
