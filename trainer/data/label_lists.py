"""Several labels for a text. Only all of the training data shows whether it has them, and how it spells them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from transformers import PretrainedConfig

from trainer.batch import Sample
from trainer.data.classes import ClassIndex, NamedSample, class_key, with_first_label
from trainer.data.read.records import ACCEPT_HINT, BadRecord, quote
from trainer.errors import UserError

SEPARATORS = ";|,"
_AMBIGUOUS_SEPARATORS = (*SEPARATORS, "/", "\\", "+", "&", "#", ":", "、", "·", "•", " and ", " - ", " ")
_SPAN_TAG = re.compile(r"o|[biesul]-\S+")  # BIO, BIOES or BILOU, as `class_key` normalizes it
_JOINED_NUMBERS = re.compile(r"\d+(\s*[,;|]\s*\d+)+")
_DECIMAL_COMMA = re.compile(r"-?\d+(,\d+)?")
_FLAGS = {"0": False, "1": True, "false": False, "true": True}


@dataclass(frozen=True)
class _Spelling:
    several: bool = False
    separator: str | None = None  # between the labels in one cell
    width: int | None = None  # of lists that hold a 0 or 1 for each class


class LabelIndex(ClassIndex):
    """Where there are several labels, each sample carries its class numbers in the extra `classes`."""

    def __init__(self, config: PretrainedConfig) -> None:
        super().__init__(config)
        self._model_has_several = getattr(config, "problem_type", None) == "multi_label_classification"
        self._assumed: _Spelling | None = None  # guessed from the first record, and checked at the end
        self._cells: set[str] = set()  # the labels that are no lists
        self._widths: set[int] = set()
        self._only_flags = True
        self._list_count = 0  # of lists with two or more entries
        self._repeating_list_count = 0  # of lists that have an entry twice

    def from_model(self) -> None:
        super().from_model()
        self._assumed = _Spelling(several=self._model_has_several)

    def number(self, sample: Sample, names: list[str], learn: bool) -> Sample:
        label = _label_of(sample)
        if learn:
            self._observe(label)
        self._assumed = self._assumed or self._evident()
        if not self._assumed.several:
            if isinstance(label, tuple) and not learn and len(label) != 1:
                raise BadRecord(f"the label is {quote(list(label))}, but {self._origin} has one for each text.")
            if isinstance(label, tuple):  # in the training data, which will be read again
                sample = NamedSample(sample.input_ids, sample.labels, sample.extras, label="".join(label))
            return super().number(sample, names, learn)
        numbers = {self._number_of(name, names, learn) for name in self._listed(label, self._assumed, learn)}
        return with_first_label(sample, 0, classes=tuple(numbers))

    def start_over(self) -> bool:
        evident = self._evident()
        if self._assumed in (None, evident):
            return super().start_over()
        self._assumed = evident
        self._forget()
        return True

    def check_unambiguous(self) -> None:
        keys = set(self._numbers)
        if self._of_data or keys <= set(map(class_key, self._of_model)) or (self._assumed and self._assumed.width):
            return  # the dataset, the model or the list positions define the classes
        tags = {tag for key in keys for tag in key.split()}
        has_span_tags = "o" in tags and len(tags) > 1 and all(map(_SPAN_TAG.fullmatch, tags))
        is_sequence = self._list_count > 0 or tags != keys
        if (has_span_tags and is_sequence) or 2 * self._repeating_list_count > self._list_count:
            raise UserError(
                f"The training labels {quote(sorted(map(self._spelling, keys)))} look like a tag for each word, and "
                f"task classify predicts labels for a whole text. Give each text's distinct labels. {ACCEPT_HINT}"
            )
        for separator in _AMBIGUOUS_SEPARATORS:
            if key := _find_joined_label(keys, separator):
                name = "whitespace" if separator == " " else quote(separator.strip())
                raise UserError(
                    f"The training label {quote(self._spelling(key))} could be one class, or several labels with the "
                    f'separator {name}. Write several labels as a list, such as ["a", "b"]. {ACCEPT_HINT}'
                )

    def finish(self) -> tuple[list[str], list[int]]:
        if self._assumed and self._assumed.width:  # a place that is 0 in every record is a class too
            for place in range(self._assumed.width):
                self._number_of(str(place), [], learn=True)
        names, numbers = super().finish()
        if joined := next(filter(_JOINED_NUMBERS.fullmatch, names), None):
            raise UserError(
                f"The label {quote(joined)} could be several labels or one number. Write several as a list, such as "
                "[1, 2]. For numbers, write them as 1.2 and use --task regress."
            )
        return names, numbers

    def notes(self) -> Iterator[str]:
        yield from super().notes()
        if self._assumed and self._assumed.width:
            yield "each list is read as a 0 or 1 for every class, and classes are named by their place, from 0"
        if self._assumed and self._assumed.separator:
            yield f"a label with {quote(self._assumed.separator)} in it is read as several"

    def _observe(self, label: str | tuple[str, ...]) -> None:
        if isinstance(label, str):
            self._cells.add(class_key(label))
        else:
            self._widths.add(len(label))
            self._list_count += len(label) > 1
            self._repeating_list_count += len(set(label)) < len(label)
            self._only_flags &= all(class_key(name) in _FLAGS for name in label)

    def _evident(self) -> _Spelling:
        if self._only_flags and len(self._widths) == 1 and not self._cells and min(self._widths) > 1:
            return _Spelling(several=True, width=min(self._widths))
        known = set(map(class_key, self._of_model)) if self._model_has_several else set()
        separator = next((mark for mark in SEPARATORS if self._parts_labels(mark, known)), None)
        fits_model = bool(known) and self._cells <= known
        return _Spelling(bool(self._widths or separator or fits_model), separator)

    def _parts_labels(self, mark: str, known: set[str]) -> bool:
        """A name may have a comma in it. The mark parts labels if some cell's parts are all labels elsewhere."""
        cells = [{part.strip() for part in cell.split(mark)} for cell in self._cells]
        if mark == "," and all(map(_DECIMAL_COMMA.fullmatch, self._cells)):
            return False
        alone = known.union(*(parts for parts in cells if len(parts) == 1))
        return any(len(parts) > 1 and parts <= alone for parts in cells)

    def _listed(self, label: str | tuple[str, ...], spelling: _Spelling, learn: bool) -> list[str]:
        if isinstance(label, str):
            bare = label[1:-1] if label[:1] + label[-1:] in ("[]", "{}") else label
            separator = spelling.separator
            if not learn and self._key(bare) not in self._numbers:  # evaluation data may have a spelling of its own
                separator = next((mark for mark in SEPARATORS if mark in bare), None)
            parts = bare.split(separator) if separator else [bare]
            return [part.strip() for part in parts if part.strip()]
        flags = [_FLAGS.get(class_key(name)) for name in label]
        only_model = not (self._cells or self._widths)  # no training data has shown the spelling
        if only_model and len(flags) == len(self._of_model) and None not in flags:
            return [name for name, flag in zip(self._of_model, flags, strict=True) if flag]
        if spelling.width is None:
            return list(label)
        if not learn and (len(flags) != spelling.width or None in flags):
            raise BadRecord(f"the label is {quote(list(label))}. Give a 0 or 1 for each of {spelling.width} classes.")
        return [str(place) for place, flag in enumerate(flags) if flag]


def _find_joined_label(keys: set[str], separator: str) -> str | None:
    """Returns a class whose parts are all classes too, or any joined one if the classes are combinations of few parts.

    A hierarchy such as `sport/tennis` has more parts than classes, and so is not reported.
    """
    parts_by_key = {key: {part.strip() for part in key.split(separator)} - {""} for key in sorted(keys)}
    joined = {
        key: parts for key, parts in parts_by_key.items() if len(parts) > 1 and not _JOINED_NUMBERS.fullmatch(key)
    }
    part_count = len(set().union(*joined.values()))
    is_combinatorial = len(joined) >= (2 * part_count if separator == " " else part_count)  # names often share words
    return next((key for key, parts in joined.items() if is_combinatorial or parts <= keys), None)


def _label_of(sample: Sample) -> str | tuple[str, ...]:
    return sample.label if isinstance(sample, NamedSample) else str(sample.labels[0])
