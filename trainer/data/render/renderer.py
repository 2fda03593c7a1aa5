"""A raw record to its tokenized samples."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from trainer.batch import IGNORED, Sample
from trainer.data.classes import NamedSample
from trainer.data.pictures.processor import Processor
from trainer.data.read.columns import Columns
from trainer.data.read.items import Completion, Item, Labelled, Spans, Text
from trainer.data.read.markers import check_chat_markers, check_text_markers
from trainer.data.read.messages import Chat
from trainer.data.read.nested import add_nested_columns, list_columns
from trainer.data.read.pictures import IGNORE, listed_pictures, place_pictures
from trainer.data.read.records import BadRecord, Passage, Record, TableRow, Unwanted, check_record, quote
from trainer.data.render.encoder import APART, BREAK, Encoder, Pieces, start_text
from trainer.data.render.masks import mask_chat
from trainer.data.render.pictures import Illustrated, Illustrator
from trainer.data.render.template import Template
from trainer.data.schema import ANSWERS, Schema
from trainer.errors import UserError
from trainer.recipe import Recipe

Part = Pieces | Illustrated | Labelled | Sample


@dataclass(frozen=True)
class TextSample(Sample):
    """Plain text, which can be cut anywhere and joined to other text."""

    ends_document: bool = True


@dataclass
class Draft:
    """A record up to the point of tokenizing, which is faster for many at once."""

    columns: Columns | None = None
    parts: list[Part] = field(default_factory=list)
    extras: dict[str, Any] = field(default_factory=dict)
    passage: Passage | None = None  # if it is plain text
    stops: set[str] = field(default_factory=set)
    notes: tuple[str, ...] = ()
    unwanted: str = "render() returned nothing"  # why there are no parts, if so
    problem: UserError | None = None  # with a picture, which shows only when the draft is tokenized


class Renderer:
    """Call it on a record. It raises a UserError for a bad one, and gives no samples for one not to be trained."""

    def __init__(
        self,
        recipe: Recipe,
        tokenizer: PreTrainedTokenizerBase,
        schema: Schema = ANSWERS,
        limit: int | None = None,
        processor: Processor | None = None,
    ) -> None:
        """Samples will be cut off at `limit` tokens, if it is given, so answers past it need no rendering.

        Without a `processor`, the model cannot see.
        """
        self.tokenizer = tokenizer
        self.picture_files: dict[str, list[int] | None] = {}  # each that a record has named, with its stamp
        self._processor = processor
        self.encoder = Encoder(tokenizer)
        self._schema = schema
        self._limit = limit
        self._mapping = recipe.data.columns or {}
        self._system = recipe.data.system
        self._rejects_ambiguous = recipe.data.ambiguous == "error"
        self._image_root = recipe.data.image_root
        self._words = recipe.model.add_tokens
        self._train_on = schema.train_on or recipe.data.train_on
        self._columns = functools.lru_cache(256)(self._match)
        schema.formats.check_mapping(self._mapping)

    def __call__(self, record: Record) -> list[Sample]:
        check_record(record)
        draft = self.draft(record)
        (samples,) = self.tokenize([draft])
        if draft.problem:
            raise draft.problem
        return samples

    def draft(self, record: Record) -> Draft:
        in_table = isinstance(record, TableRow)
        record = add_nested_columns(record, self._mapping)
        try:
            columns = self._columns(tuple(record), in_table)
        except BadRecord as error:
            if nested_names := [name for name in list_columns(record) if name not in record]:
                raise BadRecord(f"{error} Dotted names select nested fields: {quote(nested_names)}.") from None
            raise
        if in_table and self._mapping:
            self._check_header(record, columns)
        cells = columns.cells(record)
        draft = Draft(columns, notes=columns.notes)
        try:
            draft.extras = weight_extra(cells.get("weight")) | self._schema.extras(cells, columns)
            listed = listed_pictures(cells["images"]) if "images" in cells else []
            for item in columns.format.read(cells, columns):
                self._add(draft, item, record, listed)
        except Unwanted as reason:
            draft.parts = []
            draft.unwanted = str(reason)
        return draft

    def tokenize(self, drafts: list[Draft]) -> list[list[Sample]]:
        """A draft with a bad picture gets no samples, and its `problem` set."""
        masked = self.encoder.encode([pieces for draft in drafts for pieces in _texts(draft)])
        parts = [part for draft in drafts for part in draft.parts]
        texts = [part.content for part in parts if isinstance(part, Labelled) and isinstance(part.content, tuple)]
        whole = self.encoder.encode_whole(texts)
        return [_located(draft, [_finish(part, draft, masked, whole) for part in draft.parts]) for draft in drafts]

    @functools.cached_property
    def template(self) -> Template:
        return Template(self.tokenizer, self._words)

    @functools.cached_property
    def _illustrator(self) -> Illustrator:
        if self._processor is None:
            raise UserError(
                "the record has a picture, and this model cannot see. Choose a model that reads pictures or, "
                f"to train on the text alone, remove any image parts and {IGNORE}."
            )
        return Illustrator(self._processor, self._words, self.picture_files, self._image_root)

    @functools.cached_property
    def _start(self) -> str:
        """The tokens that open text which goes through no template."""
        return start_text(self.tokenizer)

    @functools.cached_property
    def _end(self) -> str:
        if end := self.tokenizer.eos_token or self.tokenizer.sep_token:
            return end
        raise UserError("The tokenizer has no eos_token to end a text with. Set one in its tokenizer_config.json.")

    def _match(self, keys: tuple[str, ...], in_table: bool) -> Columns:
        columns = self._schema.formats.match(keys, self._mapping, in_table)
        is_implicit_weight = columns.name("weight") == "weight" and "weight" not in self._mapping
        if self._rejects_ambiguous and is_implicit_weight and columns.unused_keys:
            key = columns.roles["weight"].key
            raise UserError(
                f"the column {quote(key)} could be the record's weight in the loss, or an attribute like the unused "
                f"columns {quote(list(columns.unused_keys))}. To use it, give --data.columns '{{weight: weight}}'; "
                "to ignore it, --data.columns '{weight: \"\"}'."
            )
        return replace(columns, has_default_system=bool(self._system))

    def _check_header(self, row: Record, columns: Columns) -> None:
        """A label that recurs as the name of its column shows that data.columns names a row of data."""
        label = columns.roles.get("label")
        if label and row[label.key] == label.key and not self._schema.formats.known_names({}) & {label.key.lower()}:
            raise self._schema.formats.missing_header(tuple(row))

    def _add(self, draft: Draft, item: Item, record: Record, listed: list[Any]) -> None:
        if isinstance(item, Chat):
            self._add_chat(draft, item, listed)
            return
        if listed:
            raise UserError(
                "the record has a picture, and only a conversation, or a question and its answer, can hold one. "
                f"To train on the text alone, {IGNORE}."
            )
        if self._system:
            draft.notes += ("data.system is not used, since this format goes through no chat template",)
        if isinstance(item, Text):
            self._add_text(draft, record if isinstance(record, Passage) else Passage(item.text))
        elif isinstance(item, Completion):
            self._add_completion(draft, item)
        elif isinstance(item, Spans):
            draft.parts.append(item.spans)
        else:
            draft.parts.append(item)

    def _add_chat(self, draft: Draft, chat: Chat, listed: list[Any]) -> None:
        pictures = []
        reads_marks = bool(listed) or (self._processor is not None and self._mapping.get("images") != "")
        if reads_marks or chat.pictures:
            pictures = place_pictures(chat.messages, chat.pictures, listed, reads_marks)
        if self._rejects_ambiguous:
            check_chat_markers(chat, allow_image_text=self._mapping.get("images") == "")
        if self._system:
            chat.default_system(self._system)
        template = self._illustrator.template if pictures else self.template
        masked = mask_chat(chat, template, self._train_on, self._is_overlong)
        draft.parts += self._illustrator(masked.samples, pictures) if pictures else masked.samples
        draft.stops |= masked.stops
        draft.notes += (*sorted(chat.notes), *masked.notes)

    def _is_overlong(self, text: str) -> bool:
        return self._limit is not None and len(next(self.encoder.encode([[(text, False)]]))) >= self._limit

    def _add_text(self, draft: Draft, passage: Passage) -> None:
        text = passage["text"]
        opening = self._opening(text) if passage.first else [(BREAK, False)]
        draft.parts.append([*opening, (self._closed(text) if passage.last else text, True)])
        draft.passage = passage

    def _add_completion(self, draft: Draft, item: Completion) -> None:
        prompt = (item.prompt, self._train_on == "all")
        draft.parts.append([*self._opening(item.prompt), prompt, (self._closed(item.completion), True)])
        draft.stops.add(self._end)
        draft.notes += (
            "prompt and answer are joined as they are; to use the chat template, "
            "map the prompt's column to `question` in data.columns",
        )

    def _is_model_marker(self, marker: str) -> bool:
        return marker in str(self.tokenizer.chat_template) or marker in self._added_tokens

    @functools.cached_property
    def _added_tokens(self) -> set[str]:
        return set(self.tokenizer.get_added_vocab())

    def _opening(self, text: str) -> Pieces:
        if self._rejects_ambiguous:
            check_text_markers(text, self._is_model_marker)
        return [] if text.startswith(self._start) else [(self._start, False), (APART, False)]

    def _closed(self, text: str) -> str:
        return text.rstrip() if text.rstrip().endswith(self._end) else text + self._end


def weight_extra(cell: Any) -> dict[str, float]:
    """A record's weight as an extra. A weight of 1 is no different from none."""
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        return {}
    weight = math.nan
    if not isinstance(cell, bool | np.ndarray):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            weight = float(cell)
    if not 0 <= weight < math.inf:
        raise BadRecord(
            f"the weight is {quote(cell)}. Give one number of 0 or more, such as 2.5. "
            "If the column means something else, give --data.columns '{weight: \"\"}'."
        )
    if weight == 0:
        raise Unwanted("the weight is 0")
    return {} if weight == 1 else {"weight": weight}


def _texts(draft: Draft) -> list[Pieces]:
    """Those that are tokenized with a mask. It waits for the draft's pictures."""
    try:
        parts = [part.expanded() if isinstance(part, Illustrated) else part for part in draft.parts]
    except BadRecord as problem:
        draft.problem = problem
        draft.parts = []
        return []
    return [part for part in parts if isinstance(part, list)]


def _located(draft: Draft, samples: list[Sample]) -> list[Sample]:
    """The draft's samples with their pictures."""
    pairs = zip(draft.parts, samples, strict=True)
    try:
        return [part.located(sample) if isinstance(part, Illustrated) else sample for part, sample in pairs]
    except BadRecord as problem:
        draft.problem = problem
        return []


def _finish(part: Part, draft: Draft, masked: Iterator[Sample], whole: Iterator[Sample]) -> Sample:
    """A part's sample, taken from those that were tokenized together, with the record's extras."""
    if isinstance(part, Labelled):
        sample = part.content if isinstance(part.content, Sample) else next(whole)
        labels = np.full(len(sample), IGNORED)
        numbered = isinstance(part.label, str) and part.label.isdecimal() and len(part.label) < 10
        labels[:1] = int(str(part.label)) if numbered else 0
        return NamedSample(sample.input_ids, labels, {**sample.extras, **draft.extras}, label=part.label)
    sample = part if isinstance(part, Sample) else next(masked)
    if draft.passage is not None:
        return TextSample(sample.input_ids, sample.labels, draft.extras, ends_document=draft.passage.last)
    return replace(sample, extras={**sample.extras, **draft.extras}) if draft.extras else sample
