"""What a task asks of its data. Preparation asks the schema, and never which task is running."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from transformers import PretrainedConfig

from trainer.batch import IGNORED, Sample
from trainer.data.classes import ClassIndex
from trainer.data.read.columns import Cells, Columns, Formats
from trainer.data.read.formats import ANSWER_FORMATS
from trainer.data.read.records import BadRecord, Unwanted, as_flag
from trainer.recipe import TrainOn


class Schema:
    """The records that a task reads, and what becomes of them. This one reads answers for a language model."""

    formats: Formats = ANSWER_FORMATS
    group_size = 1  # neighbouring samples that count as one, and never leave each other's micro-batch
    train_on: TrainOn | None = None  # which turns are trained, whatever data.train_on says
    uses_chat_template = True

    def extras(self, cells: Cells, columns: Columns) -> dict[str, Any]:
        """What a record's samples carry beside their weight. Raising `Unwanted` drops the record, and counts it."""
        if "label" in cells and as_flag(cells["label"]) is False:
            if columns.name("label") == "label" and str(cells["label"]).strip().lower() != "false":
                raise BadRecord(
                    "the label is 0, which may mark a bad answer. To leave such records out, give "
                    "--data.columns '{kto_tag: label}'; to train them, --data.columns '{label: \"\"}'."
                )
            raise Unwanted("the label is false")
        return {}

    def class_index(self, config: PretrainedConfig) -> ClassIndex | None:
        """What numbers the classes, where labels are classes and not tokens."""
        return None

    def target_mask(self, sample: Sample) -> np.ndarray:
        """Which of the sample's labels are predicted. Nothing predicts a text's first token."""
        mask = sample.labels != IGNORED
        mask[:1] = False
        return mask

    def trainable(self, samples: list[Sample]) -> list[Sample]:
        """Those of a record's samples that have a target. A group is kept or dropped whole."""
        kept = [sample for sample in samples if np.count_nonzero(self.target_mask(sample))]
        return [] if self.group_size > 1 and len(kept) < len(samples) else kept

    def truncate(self, samples: list[Sample], limit: int, special_tokens: Sequence[int]) -> list[Sample]:
        """A record's samples within `limit` tokens each, or none if that leaves nothing to learn."""
        return self.trainable([sample.take(slice(limit)) for sample in samples])

    def label(self, sample: Sample, classes: list[str]) -> str | None:
        """What `inspect` shows as trained, where that is no part of the sample's text."""
        return None


ANSWERS = Schema()
