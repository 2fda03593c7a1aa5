"""A record as something to answer."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainer.batch import Picture, Sample
from trainer.generate.calls import Call


@dataclass(frozen=True)
class Question:
    prompt: np.ndarray  # token ids, as training gave them
    record: dict[str, Any]  # as the file has it
    reference: str | None  # the record's own answer, as the chat template writes it, with special tokens
    calls: list[Call]  # those that the record's answer lists
    weight: float
    source: str
    pictures: tuple[Picture, ...] = ()

    @property
    def tool_names(self) -> list[str]:
        return [name for name, _ in self.calls]


def get_reference(sample: Sample) -> str | None:
    return sample.extras.get("raw_reference", sample.extras.get("reference"))


def question_of(sample: Sample) -> Question:
    """From a sample of the `Prompts` schema: a prompt, and then the token that would end its answer."""
    return Question(
        prompt=sample.input_ids[:-1],
        record=json.loads(sample.extras["record"]),
        reference=get_reference(sample),
        calls=[(name, arguments) for name, arguments in json.loads(sample.extras.get("calls", "[]"))],
        weight=sample.weight,
        source=sample.source,
        pictures=sample.pictures,
    )
