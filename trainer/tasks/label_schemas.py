"""The data that classifiers read."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from transformers import PretrainedConfig

from trainer.batch import IGNORED, Sample
from trainer.data.classes import ClassIndex, ValueIndex
from trainer.data.label_lists import LabelIndex
from trainer.data.read.columns import Cells, Columns, Format, Formats
from trainer.data.read.formats import WEIGHT_NAMES
from trainer.data.read.labels import (
    as_value,
    read_labelled_text,
    read_labelled_tokens,
    read_text_with_value,
    read_tokens_with_value,
)
from trainer.data.schema import Schema

VALUE_NAMES = ("label", "labels", "score", "rating", "target", "value", "similarity")


class Classes(Schema):
    """A text whose first label is its class or, if texts can have several, whose extra `classes` lists them."""

    formats = Formats(
        names={
            "text": ("text", "sentence", "sentence1", "text1", "text_a", "premise", "question1"),
            "text_pair": ("text_pair", "sentence2", "text2", "text_b", "hypothesis", "question2"),
            "label": ("label", "category", "labels", "class", "intent", "sentiment"),
            "question": ("question",),
            "body": (
                *("review", "review_text", "comment", "comment_text", "content", "body", "tweet", "message", "sms"),
                *("utterance", "query", "document"),
            ),
            "input_ids": ("input_ids",),
            "attention_mask": ("attention_mask",),
            "token_type_ids": ("token_type_ids",),
            "images": ("images",),  # only to refuse them
            "weight": WEIGHT_NAMES,
        },
        formats=(
            Format(read_labelled_text, ("text", "text_pair", "label")),
            Format(read_labelled_text, ("text", "label"), ("question",)),
            Format(read_labelled_text, ("question", "label")),
            Format(read_labelled_tokens, ("input_ids", "label"), ("attention_mask", "token_type_ids")),
            Format(read_labelled_text, ("body", "label")),
        ),
        wanted="text and label",
        example=("text", "label"),
    )
    uses_chat_template = False

    def extras(self, cells: Cells, columns: Columns) -> dict[str, Any]:
        return {}

    def class_index(self, config: PretrainedConfig) -> ClassIndex:
        return LabelIndex(config)

    def target_mask(self, sample: Sample) -> np.ndarray:
        return sample.labels != IGNORED

    def truncate(self, samples: list[Sample], limit: int, special_tokens: Sequence[int]) -> list[Sample]:
        return [_shorten_texts(sample, limit, special_tokens) for sample in samples]

    def label(self, sample: Sample, classes: list[str]) -> str:
        return ", ".join(classes[number] for number in classes_of(sample)) or "(none)"


class Values(Classes):
    """A text with a number, which is the extra `value`."""

    formats = replace(
        Classes.formats,
        names={
            **Classes.formats.names,
            "label": VALUE_NAMES,
        },
        formats=tuple(
            replace(entry, read=read_tokens_with_value if "input_ids" in entry.needs else read_text_with_value)
            for entry in Classes.formats.formats
        ),
    )

    def extras(self, cells: Cells, columns: Columns) -> dict[str, Any]:
        return {"value": as_value(cells["label"])}

    def class_index(self, config: PretrainedConfig) -> ClassIndex:
        return ValueIndex(config)

    def label(self, sample: Sample, classes: list[str]) -> str:
        return f"{sample.extras['value']:.12g}"


def classes_of(sample: Sample) -> tuple[int, ...]:
    return sample.extras.get("classes", (int(sample.labels[0]),))


def _shorten_texts(sample: Sample, limit: int, special_tokens: Sequence[int]) -> Sample:
    """Keeps the special tokens, and takes from the end of whichever text between them is longest."""
    if len(sample) <= limit:
        return sample
    special = np.isin(sample.input_ids, special_tokens)
    if special.sum() >= limit:  # A text that spells out many of them: only the outer two are structure.
        special[1:-1] = False
    positions = np.arange(len(sample))
    depth = positions - np.maximum.accumulate(np.where(special, positions, -1))
    kept = sample.take(np.sort(np.argsort(depth, kind="stable")[:limit]))
    return replace(kept, labels=sample.labels[:limit])
