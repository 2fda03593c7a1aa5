"""One pass over the sources that turns their records into samples on disk, in bounded memory."""

import contextlib
import copy
import gc
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rich.progress import Progress, TextColumn, TimeElapsedColumn
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from trainer.batch import IGNORED, Sample
from trainer.console import console, printable
from trainer.data.base_stop import append_base_stop_token
from trainer.data.checks import check_not_empty, check_tokenizer, special_tokens
from trainer.data.holdout import SplitRows, hold_out, starts_record
from trainer.data.lengths import Fitter, length_limit
from trainer.data.pictures.files import stamp
from trainer.data.pictures.processor import Processor
from trainer.data.read.options import ReadOptions
from trainer.data.read.records import BadRecord, Passage, Place, Record, Unwanted, check_record
from trainer.data.read.sources import Source
from trainer.data.render.custom import custom_draft
from trainer.data.render.pictures import Illustrated
from trainer.data.render.renderer import Draft, Renderer
from trainer.data.schema import Schema
from trainer.data.store.samples import Samples, SampleWriter
from trainer.data.store.tally import Tally
from trainer.errors import UserError
from trainer.recipe import Recipe

Render = Callable[[Record], Any]

DOCUMENTS = "plain text, a document a file"  # the format of text files
_BATCH_CHARACTERS = 300_000
_RECORD_CHARACTERS = 100  # what a record costs beside its text
_PICTURE_CHARACTERS = 10_000  # and a picture, whose bytes a batch may hold
_BATCHES_IN_FLIGHT = 2


@dataclass
class PictureSources:
    """What the samples' pictures depend on, beside the records."""

    processor: str  # its fingerprint
    folder: str  # that relative paths started from
    files: dict[str, list[int] | None]  # each one's stamp

    def are_current(self, processor: Processor | None) -> bool:
        if processor is None or processor.fingerprint() != self.processor or os.getcwd() != self.folder:
            return False
        return all(stamp(path) == known for path, known in self.files.items())


@dataclass
class Built:
    """All that is known beside the samples."""

    tallies: list[Tally]  # the training sources', then the evaluation sources'
    classes: list[str]
    stop_tokens: list[int]
    digests: list[str]  # for each training source
    pictures: PictureSources | None  # if any record has one


@dataclass
class _Entry:
    place: Place
    number: int  # among the records on its line
    fitter: Fitter
    counted: bool  # as a record, which a document's later passages are not
    in_document: bool
    draft: Draft = field(default_factory=Draft)


def embedding_rows(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> int:
    return getattr(config.get_text_config(), "vocab_size", None) or len(tokenizer)


def _pictures_in(draft: Draft) -> int:
    return sum(len(part.pictures) for part in draft.parts if isinstance(part, Illustrated | Sample))


@contextlib.contextmanager
def _old_objects_frozen() -> Iterator[None]:
    """Batches in flight keep setting off the collector, which would walk every imported module each time."""
    frozen_by_user = gc.get_freeze_count() > 0
    gc.freeze()
    try:
        yield
    finally:
        if not frozen_by_user:
            gc.unfreeze()


class Builder:
    def __init__(
        self,
        recipe: Recipe,
        tokenizer: PreTrainedTokenizerBase,
        config: PretrainedConfig,
        schema: Schema,
        render: Render | None,
        processor: Processor | None,
        copies_pictures: bool,
        base_stop_tokens: Sequence[int],
    ) -> None:
        self._base_stop_tokens = base_stop_tokens
        self._processor = processor
        self._copies_pictures = copies_pictures
        self._has_pictures = False
        self._recipe = recipe
        self._tokenizer = tokenizer
        self._schema = schema
        self._render = render
        self._limit = length_limit(recipe, config)
        cut_off = None if recipe.batch.overlong == "split" else self._limit
        self._renderer = Renderer(recipe, tokenizer, schema, cut_off, processor)
        self._embeddings = embedding_rows(config, tokenizer)
        self._vocabulary = max(self._embeddings, len(tokenizer)) if recipe.model.add_tokens else self._embeddings
        self._control = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._classes = schema.class_index(config)
        self._stop_ids: set[int] = set()

    @_old_objects_frozen()
    def build(self, folder: Path, sources: list[Source], held: list[Source]) -> Built:
        """Fills the folders `train`, `eval0`, `eval1` and so on."""
        if self._classes and not sources:
            self._classes.from_model()
        writer = self._writer(folder / "train", self._append_base_stop_token if self._base_stop_tokens else None)
        training, evaluation = self._read_training(folder, writer, sources)
        if self._classes and self._classes.start_over():
            for written in list(folder.iterdir()):
                shutil.rmtree(written)
            writer = self._writer(folder / "train")
            training, evaluation = self._read_training(folder, writer, sources)
        if self._classes and sources and self._recipe.data.ambiguous == "error":
            self._classes.check_unambiguous()
        for number, source in enumerate(held):
            evaluation.append(self._fitter(source, self._writer(folder / f"eval{number}"), 0, evaluation=True))
            self._read(source, evaluation[-1], None)
        fitters = training + evaluation
        for fitter in fitters:
            check_not_empty(fitter.tally)
        classes: list[str] = []
        numbers: list[int] = []
        if self._classes:
            classes, numbers = self._classes.finish()
            for note in self._classes.notes():
                fitters[0].tally.note(note)
        stores = {own: own.close(numbers) for own in (writer, *(fitter.writer for fitter in evaluation))}
        for fitter in fitters:
            self._count(fitter, stores[fitter.writer])
        return Built(
            tallies=[fitter.tally for fitter in fitters],
            classes=classes,
            stop_tokens=sorted(self._stop_ids),
            digests=[stores[fitter.writer].digest(fitter.part, classes) for fitter in training],
            pictures=self._picture_sources(),
        )

    def _picture_sources(self) -> PictureSources | None:
        if self._processor is None or not (self._has_pictures or self._renderer.picture_files):
            return None
        return PictureSources(self._processor.fingerprint(), os.getcwd(), self._renderer.picture_files)

    def _read_training(
        self, folder: Path, writer: SampleWriter, sources: list[Source]
    ) -> tuple[list[Fitter], list[Fitter]]:
        """The fitters of the training data, and those of what is held out of it."""
        training = []
        evaluation = []
        for part, source in enumerate(sources):
            training.append(self._fitter(source, writer, part, evaluation=False))
            held_out = None
            if self._recipe.data.eval_fraction:
                held_out = self._fitter(source, self._writer(folder / f"eval{part}"), part, evaluation=True)
                evaluation.append(held_out)
            self._read(source, training[-1], held_out)
        return training, evaluation

    def _writer(self, folder: Path, transform: Callable[[Sample], Sample] | None = None) -> SampleWriter:
        return SampleWriter(folder, self._schema.target_mask, self._copies_pictures, transform)

    def _append_base_stop_token(self, sample: Sample) -> Sample:
        if self._stop_ids.issubset(self._base_stop_tokens):
            return sample
        return append_base_stop_token(sample, self._stop_ids, self._base_stop_tokens, self._limit)

    def _fitter(self, source: Source, writer: SampleWriter, part: int, evaluation: bool) -> Fitter:
        tally = Tally(source.name, evaluation, source.files)
        special = special_tokens(self._tokenizer)
        return Fitter(self._recipe.batch, self._schema, self._limit, special, writer, tally, part)

    def _count(self, fitter: Fitter, samples: Samples) -> None:
        own = samples.parts == fitter.part
        counts = fitter.tally.counts
        counts.samples = int(own.sum())
        counts.tokens = int(samples.lengths[own].sum())
        counts.target_tokens = int(samples.target_counts[own].sum())
        counts.pictures = int(samples.picture_counts[own].sum())
        counts.picture_tokens = int(samples.picture_tokens[own].sum())
        if set(fitter.tally.formats) != {"token ids"}:
            check_tokenizer(self._tokenizer, self._embeddings, samples, fitter.part, fitter.tally)

    def _read(self, source: Source, fitter: Fitter, held_out: Fitter | None) -> None:
        for note in source.notes:
            fitter.tally.note(note)
        columns = (TextColumn("Preparing: {task.completed:,} records"), TimeElapsedColumn())
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            counter = progress.add_task("", total=None)
            for entries, rendered in self._tokenized(self._batches(source, fitter, held_out)):
                for entry, samples in zip(entries, rendered, strict=True):
                    try:
                        self._keep(entry, samples, source, learn=not fitter.tally.evaluation)
                    except Unwanted as reason:
                        entry.fitter.drop(str(reason), entry.place)
                    except UserError as error:
                        self._refuse(error, entry)
                progress.advance(counter, len(entries))
        fitter.finish()
        if held_out:
            held_out.finish()

    def _rows(self, source: Source, tally: Tally) -> SplitRows:
        data = self._recipe.data
        options = replace(ReadOptions.of(data, self._schema.formats), note=tally.note)
        if data.eval_fraction:
            return hold_out(source, self._recipe, self._schema.formats, options)
        return ((place, record, False) for place, record in source.rows(options))

    def _batches(self, source: Source, fitter: Fitter, held_out: Fitter | None) -> Iterator[list[_Entry]]:
        entries: list[_Entry] = []
        size = 0
        entry = None
        for place, record, held in self._rows(source, fitter.tally):
            number = entry.number + 1 if entry and entry.place == place else 1
            own = held_out if held and held_out else fitter
            entry = _Entry(place, number, own, starts_record(record), isinstance(record, Passage))
            if entry.counted:
                entry.fitter.tally.counts.records += 1
            try:
                size += check_record(record) + _RECORD_CHARACTERS
                entry.draft = self._draft(record)
                size += _PICTURE_CHARACTERS * _pictures_in(entry.draft) if self._processor else 0
                entries.append(entry)
            except UserError as error:
                self._refuse(error, entry)
            except Exception as error:
                error.add_note(printable(f"The record is at {place}."))
                raise
            if size > _BATCH_CHARACTERS:
                yield entries
                entries = []
                size = 0
        yield entries

    def _tokenized(self, batches: Iterator[list[_Entry]]) -> Iterator[tuple[list[_Entry], list[list[Sample]]]]:
        """Tokenizing lets go of the interpreter's lock, so it runs beside the drafting of the next batches."""
        waiting: deque[tuple[list[_Entry], Future]] = deque()
        with ThreadPoolExecutor(1) as pool:
            for entries in batches:
                waiting.append((entries, pool.submit(self._renderer.tokenize, [entry.draft for entry in entries])))
                if len(waiting) > _BATCHES_IN_FLIGHT:
                    oldest, job = waiting.popleft()
                    yield oldest, job.result()
            yield from ((entries, job.result()) for entries, job in waiting)

    def _draft(self, record: Record) -> Draft:
        if self._render is None:
            return self._renderer.draft(record)
        rendered = self._render(copy.deepcopy(record))  # an in-memory dataset yields the same objects in every pass
        return custom_draft(rendered, self._schema.group_size, needs_labels=self._classes is not None)

    def _keep(self, entry: _Entry, samples: list[Sample], source: Source, learn: bool) -> None:
        draft = entry.draft
        tally = entry.fitter.tally
        if draft.problem:
            raise draft.problem
        if entry.counted:
            title = "render()"
            if draft.columns:
                title = DOCUMENTS if entry.in_document else draft.columns.title
            tally.formats[title] = tally.formats.get(title, 0) + 1
        if not samples:
            raise Unwanted(draft.unwanted)
        for sample in samples:
            self._check_tokens(sample)
            self._check_placeholders(sample)
            self._has_pictures = self._has_pictures or bool(sample.pictures)
        if self._classes:
            names = source.class_names(draft.columns.roles["label"].key if draft.columns else "label")
            samples = [self._classes.number(sample, names, learn) for sample in samples]
        elif self._render:
            self._stop_ids.update(stop for sample in samples for stop in self._closing_control_token(sample))
        self._stop_ids.update(self._tokenizer.convert_tokens_to_ids(list(draft.stops)))
        entry.fitter.add(samples, entry.place)
        for note in dict.fromkeys(draft.notes):
            tally.note(note, entry.place)

    def _check_tokens(self, sample: Sample) -> None:
        if not len(sample):
            raise BadRecord("the record has no tokens. Fill it in, or remove it.")
        largest = max(sample.input_ids.max(), 0 if self._classes else sample.labels.max())
        if largest >= self._vocabulary:
            raise UserError(
                f"the token id {largest} is past the model's {self._vocabulary:,} embeddings. "
                "Use the model's own tokenizer, and name new tokens in model.add_tokens."
            )

    def _check_placeholders(self, sample: Sample) -> None:
        """One without its picture would train blind, or take the features of another sample's."""
        if self._processor is None:
            return
        found = sample.input_ids == self._processor.placeholder
        whole = all(found[picture.start : picture.end].sum() == picture.tokens for picture in sample.pictures)
        if not whole or found.sum() != sum(picture.tokens for picture in sample.pictures):
            cure = "Remove it, or give the picture in an images column."
            if self._render:
                cure = "Pass pictures to super().render, and return its sample's pictures with the same input_ids."
            raise BadRecord(f"the sample has the model's own token for pictures, with no picture for it. {cure}")

    def _closing_control_token(self, sample: Sample) -> set[int]:
        """The special token, if any, with which a user's sample ends its last answer."""
        if not (sample.labels[1:] == IGNORED).any():  # plain text
            return set()
        return self._control.intersection(sample.labels[sample.labels != IGNORED][-1:].tolist())

    def _refuse(self, error: UserError, entry: _Entry) -> None:
        within = f" (record {entry.number} on that line)" if entry.number > 1 else ""
        problem = f"{entry.place}{within}: {str(error).rstrip()}"
        if not isinstance(error, BadRecord):
            raise UserError(problem) from None
        if self._recipe.data.bad_records == "error":
            raise UserError(f"{problem} (--data.bad_records skip passes over bad records.)") from None
        entry.fitter.tally.skip(problem)
