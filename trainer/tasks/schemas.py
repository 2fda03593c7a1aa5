"""The data that the tasks on preferences and feedback read."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.batch import Sample
from trainer.data.read.answers import read_answer
from trainer.data.read.columns import Cells, Columns, Format, Formats
from trainer.data.read.formats import BESIDE_MESSAGES, BESIDE_QUESTION, NAMES
from trainer.data.read.preferences import read_pair, read_ranked, read_rejected
from trainer.data.read.records import BadRecord, as_flag, quote
from trainer.data.schema import Schema


class Preferences(Schema):
    """The chosen answer, then the rejected one."""

    formats = Formats(
        names=NAMES | {"responses": ("response",), "sort": ("sort",), "earlier": ("tgt",)},
        formats=(
            Format(read_pair, ("chosen", "rejected", "question"), BESIDE_QUESTION),
            Format(read_pair, ("chosen", "rejected", "messages"), BESIDE_MESSAGES),
            Format(read_pair, ("chosen", "rejected"), BESIDE_QUESTION),
            Format(read_rejected, ("rejected", "messages"), BESIDE_MESSAGES),
            Format(read_rejected, ("rejected", "question", "answer"), BESIDE_QUESTION),
            Format(read_ranked, ("question", "responses", "sort"), ("earlier", *BESIDE_MESSAGES)),
        ),
        wanted="chosen and rejected, with or without a prompt",
        example=("question", "chosen", "rejected"),
    )
    group_size = 2
    train_on = "last"

    def truncate(self, samples: list[Sample], limit: int, special_tokens: Sequence[int]) -> list[Sample]:
        pair = super().truncate(samples, limit, special_tokens)
        return [] if pair and np.array_equal(pair[0].input_ids, pair[1].input_ids) else pair


class Feedback(Schema):
    """Answers that are each marked good or bad, as KTO reads them. Samples carry the mark as `desirable`."""

    formats = Formats(
        names=NAMES,
        formats=(
            Format(read_answer, ("messages", "label"), ("answer", *BESIDE_MESSAGES)),
            Format(read_answer, ("question", "answer", "label"), BESIDE_QUESTION),
            Format(read_answer, ("input", "answer", "label"), BESIDE_QUESTION),
        ),
        wanted="messages, or a prompt and its completion, with a label of true or false",
        example=("question", "answer", "label"),
    )
    train_on = "last"

    def extras(self, cells: Cells, columns: Columns) -> dict[str, Any]:
        desirable = as_flag(cells["label"])
        if desirable is None:
            raise BadRecord(f"the label is {quote(cells['label'])}. Give true for a good answer, false for a bad one.")
        return {"desirable": desirable}
