"""What a user's `render` returns, as samples that can be stored."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np
from torch import Tensor

from trainer.batch import Picture, Sample
from trainer.data.classes import NamedSample
from trainer.data.read.records import Unwanted, quote
from trainer.data.read.tokens import ready_sample
from trainer.data.render.renderer import Draft, TextSample, weight_extra
from trainer.errors import UserError

_NO_EXTRAS = {"input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks"}


def custom_draft(result: Any, group_size: int, needs_labels: bool) -> Draft:
    """From a sample or a dict, a list of those, or None."""
    if result is None:
        return Draft()
    items = result if isinstance(result, list | tuple) else [result]
    if group_size > 1 and len(items) not in (0, group_size):
        raise UserError(
            f"render() returned {len(items)} samples, and the task takes {group_size} from each record. "
            "For a preference, return the chosen, then the rejected."
        )
    draft = Draft()
    for item in items:
        try:
            draft.parts.append(_sample(item, draft, needs_labels))
        except Unwanted as reason:
            draft.unwanted = str(reason)
    if group_size > 1 and len(draft.parts) < group_size:
        draft.parts.clear()
    return draft


def _sample(item: Any, draft: Draft, needs_labels: bool) -> Sample:
    kind = next((kind for kind in (NamedSample, TextSample) if isinstance(item, kind)), Sample)
    own = {}  # the fields of our own kinds of sample
    if isinstance(item, Sample):
        own = {entry.name: getattr(item, entry.name) for entry in fields(kind)}
        given = {name: value for name, value in vars(item).items() if name in _NO_EXTRAS or name not in own}
        given |= item.extras
    elif isinstance(item, Mapping) and "input_ids" in item:
        given = dict(item)
        if isinstance(given.get("extras"), Mapping):
            given |= given.pop("extras")
    else:
        raise UserError(f"render() returned {quote(item)}. Return Samples, or dicts with input_ids and labels.")

    pictures = own.get("pictures", ())
    listed = given.get("pictures")
    if isinstance(listed, list | tuple) and all(isinstance(entry, Picture) for entry in listed):
        pictures = tuple(given.pop("pictures"))
    extras: dict[str, Any] = {}
    for name, value in given.items():
        if name in _NO_EXTRAS or value is None:
            continue
        if (stored := _storable(value)) is None:
            draft.notes += (f"render()'s {quote(name)} is left out: it is no number, text or list of numbers",)
        else:
            extras[str(name)] = stored
    extras |= weight_extra(extras.pop("weight", None))
    sample = ready_sample({name: given[name] for name in given.keys() & _NO_EXTRAS}, extras)
    if needs_labels and (given.get("labels") is None or not (sample.labels[:1] >= 0).any()):
        raise UserError("render() gave no class. Put its number first in labels, and -100 after it.")
    return kind(**own | vars(sample) | {"pictures": pictures})


def _storable(value: Any) -> Any:
    """A number, a flag, a text, or an array with one dimension. None for anything else."""
    if isinstance(value, str | bool | int | float):
        return value
    if isinstance(value, Tensor):
        value = value.tolist()
    try:
        array = np.asarray(value)
    except ValueError:  # ragged
        return None
    if array.dtype.kind not in "biuf" or array.ndim > 1 or not array.size:
        return None
    return array if array.ndim else array.item()
