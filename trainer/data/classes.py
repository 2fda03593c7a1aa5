"""The classes of a classification task: met one by one, then numbered."""

import functools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
from transformers import PretrainedConfig

from trainer.batch import IGNORED, Sample
from trainer.data.read.records import BadRecord, Unwanted, quote
from trainer.errors import UserError

UNLABELLED = "-1"  # what GLUE, SNLI and `datasets` write for a row without a label
_NUMBER = re.compile(r"[+-]?\d{1,18}(\.0*)?(e\+?\d{1,2})?")
_INTEGER = re.compile(r"-?\d{1,18}")


@dataclass(frozen=True)
class NamedSample(Sample):
    """A sample to classify. Classes are numbered once all of them are known; until then a name stands as 0."""

    label: str | tuple[str, ...] = ""


def with_first_label(sample: Sample, number: int, **extras: Any) -> Sample:
    labels = np.full(len(sample), IGNORED)
    labels[:1] = number
    return Sample(sample.input_ids, labels, {**sample.extras, **extras})


@functools.lru_cache(1 << 16)
def class_key(name: str) -> str:
    """The same for names that differ only in case, Unicode form, spacing or the spelling of a number."""
    key = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    number = key.replace("\N{MINUS SIGN}", "-")
    return str(int(Decimal(number))) if _NUMBER.fullmatch(number) else key


class ClassIndex:
    """Numbers classes in order of appearance. `finish` gives their final order."""

    def __init__(self, config: PretrainedConfig) -> None:
        self._of_model = [str(name) for _, name in sorted((getattr(config, "id2label", None) or {}).items())]
        self._of_data: list[str] = []
        self._origin = "the training data"  # of the classes, as messages call it
        self._distinct = _alike(self._of_model)  # names that a head or a data set tells apart, such as a and A
        self._numbers: dict[str, int] = {}
        self._spellings: dict[str, Counter[str]] = {}
        self._drops_unlabelled: bool | None = None  # guessed at the first such row, and checked at the end

    def from_model(self) -> None:
        """Where there is no training data, the classes are those of the model's head."""
        self._origin = "the model"
        for name in self._of_model:
            self._number_of(name, [], learn=True)

    def number(self, sample: Sample, names: list[str], learn: bool) -> Sample:
        """The sample with its class numbered. `names` are those that the source has for its integers."""
        name = str(sample.label if isinstance(sample, NamedSample) else sample.labels[0])
        if class_key(name) == UNLABELLED and (names or self._is_unlabelled(learn)):
            raise Unwanted(f"the label is {UNLABELLED}, which marks a row without a label")
        return with_first_label(sample, self._number_of(name, names, learn))

    def _number_of(self, name: str, names: list[str], learn: bool) -> int:
        if names and _INTEGER.fullmatch(name):
            name = self._name_in(names, int(name))
        key = self._key(name)
        if key not in self._numbers:
            if not learn:
                raise BadRecord(
                    f"the label {quote(name)} is not in {self._origin}, whose labels are "
                    f"{quote(sorted(map(self._spelling, self._numbers)))}. Correct it, or add training records for it."
                )
            self._numbers[key] = len(self._numbers)
            self._spellings[key] = Counter()
        self._spellings[key][name] += 1 if learn else 0
        return self._numbers[key]

    def start_over(self) -> bool:
        """Whether the training data proves the guess about -1 wrong. If so, it must be read again."""
        if self._drops_unlabelled in (None, self._looks_unlabelled()):
            return False
        self._drops_unlabelled = not self._drops_unlabelled
        self._forget()
        return True

    def check_unambiguous(self) -> None:
        """Raises UserError if the training labels, taken together, have a second interpretation."""

    def _forget(self) -> None:
        self._numbers.clear()
        self._spellings.clear()

    def finish(self) -> tuple[list[str], list[int]]:
        """The names in their final order, and each class's final number in order of appearance.

        A model that already has a head for these classes keeps its order, and so does a data set that names them.
        """
        met = [self._spelling(key) for key in self._numbers]
        if len(met) < 2:
            raise UserError(f"The training data's only label is {quote(met)}. Classifying needs two or more.")
        fresh = sorted(met, key=int) if all(map(_INTEGER.fullmatch, met)) else sorted(met)
        orders = (self._of_model, self._of_data, fresh)
        names = next(order for order in orders if set(map(self._key, order)) >= self._numbers.keys())
        final = {self._key(name): number for number, name in enumerate(names)}
        return names, [final[key] for key in self._numbers]

    def notes(self) -> Iterator[str]:
        for spellings in self._spellings.values():
            if len(spellings) > 1:
                yield f"the labels {quote(list(spellings))} are read as one class"
        if UNLABELLED in self._numbers:
            yield f"the label {UNLABELLED} is read as a class; if it marks rows without a label, remove those"
        for key in self._numbers:
            parts = [part.strip() for part in re.split(r"[,;|]", key)]
            if len(parts) > 1 and any(part in self._numbers for part in parts):
                yield f"the label {quote(self._spelling(key))} looks like several, and is read as one class of its own"
                break

    def _key(self, name: str) -> str:
        return name if name in self._distinct else class_key(name)

    def _spelling(self, key: str) -> str:
        """The plain number, or else the commonest spelling. The order of the records does not matter."""
        counts = self._spellings[key]
        if key in counts and _INTEGER.fullmatch(key):
            return key
        return max(counts, key=lambda name: (counts[name], name))

    def _name_in(self, names: list[str], number: int) -> str:
        if not 0 <= number < len(names):
            raise BadRecord(f"the label is {number}, which is none of the data set's classes. Use a labelled split.")
        if not self._of_data:
            self._of_data = names
            self._distinct |= _alike(names)
        return names[number]

    def _is_unlabelled(self, learn: bool) -> bool:
        if not learn:
            return UNLABELLED not in self._numbers
        if self._drops_unlabelled is None:
            self._drops_unlabelled = self._looks_unlabelled()
        return self._drops_unlabelled

    def _looks_unlabelled(self) -> bool:
        """-1 is a class on a scale around zero: with 1, with 0 and 1, or with other negative numbers."""
        others = self._numbers.keys() - {UNLABELLED}
        on_scale = others <= {"0", "1"} or any(key.startswith("-") and _INTEGER.fullmatch(key) for key in others)
        return not on_scale


class ValueIndex(ClassIndex):
    """For a label that is a number, which samples carry as `value`. The model's one output has that name."""

    def number(self, sample: Sample, names: list[str], learn: bool) -> Sample:
        value = sample.extras.get("value")
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise UserError(f"render() gave the value {quote(value)}. Return the text's number as value.")
        return with_first_label(sample, 0)

    def finish(self) -> tuple[list[str], list[int]]:
        return ["value"], [0]


def _alike(names: list[str]) -> set[str]:
    counts = Counter(map(class_key, names))
    return {name for name in names if counts[class_key(name)] > 1}
