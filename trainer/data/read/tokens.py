"""Records that are tokenized already."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trainer.batch import IGNORED, Sample
from trainer.data.read.columns import Cells, Columns
from trainer.data.read.items import Item
from trainer.data.read.records import BadRecord, quote, structured

MASKS = ("completion_mask", "assistant_masks", "loss_mask")  # 0 where a token is not trained


def read_tokens(cells: Cells, columns: Columns) -> list[Item]:
    return [ready_sample(cells, {})]


def ready_sample(cells: Cells, extras: Mapping[str, Any]) -> Sample:
    """Token ids with their extras, without the padding that their attention mask marks."""
    ids = integers(cells["input_ids"], "input_ids")
    given = {name: integers(cells[name], name) for name in ("labels", "attention_mask", *MASKS) if _has(cells, name)}
    for name, values in (given | dict(extras)).items():
        if isinstance(values, np.ndarray) and len(values) != len(ids):
            problem = f"{name} has {len(values)} entries and input_ids {len(ids)}"
            raise BadRecord(f"{problem}. Give one for each token, unshifted.")
    labels = given.get("labels", ids)
    for name in given.keys() & MASKS:
        labels = np.where(given[name] != 0, labels, IGNORED)
    if ids.min() < 0 or (labels[labels != IGNORED] < 0).any():
        raise BadRecord(f"a token id or label is negative. Only labels may be, and only {IGNORED}.")
    sample = Sample(ids, labels, extras)
    return sample.take(given["attention_mask"] != 0) if "attention_mask" in given else sample


def integers(value: Any, name: str) -> np.ndarray:
    try:
        array = np.asarray(structured(value, name))
    except ValueError:
        array = np.empty(0)
    whole = array.dtype.kind in "iub" or (array.dtype.kind == "f" and name in MASKS and np.isin(array, (0, 1)).all())
    if array.ndim != 1 or not len(array) or not whole:
        raise BadRecord(f"{name} is {quote(value)}. Give a flat list of whole numbers.")
    return array.astype(np.int64)


def _has(cells: Cells, name: str) -> bool:
    return cells.get(name) is not None
