"""The length limit: what it is for a model, and what it does to a record's samples."""

from collections.abc import Sequence

from transformers import PretrainedConfig

from trainer.batch import Sample
from trainer.data.blocks import Joiner, block_key, cut, join
from trainer.data.read.records import BadRecord, Place
from trainer.data.render.renderer import TextSample
from trainer.data.schema import Schema
from trainer.data.store.samples import SampleWriter
from trainer.data.store.tally import Tally
from trainer.errors import UserError
from trainer.recipe import BatchConfig, Recipe

BLOCK_LENGTH = 4096
OPEN_BLOCKS = 256  # unfinished blocks at a time, one for each weight
UNLIMITED = 1 << 31

# These count positions from the padding id plus one, which their configs do not say.
_OFFSET_POSITIONS = ("roberta", "camembert", "mpnet", "longformer", "data2vec-text", "ibert", "luke", "xmod")


def context_length(config: PretrainedConfig) -> int:
    config = config.get_text_config()
    names = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
    stated = next((size for name in names if isinstance(size := getattr(config, name, 0), int) and size > 0), None)
    if stated and any(family in config.model_type for family in _OFFSET_POSITIONS):
        return stated - (config.pad_token_id or 0) - 1
    return stated or UNLIMITED


def length_limit(recipe: Recipe, config: PretrainedConfig) -> int:
    asked = recipe.batch.max_length
    context = context_length(config)
    if not asked:
        return min(context, BLOCK_LENGTH) if recipe.batch.mode == "blocks" else context
    # Rotary positions go on past the context. A table of learned ones ends there.
    if asked > context and not getattr(config.get_text_config(), "rope_parameters", None):
        raise UserError(f"batch.max_length is {asked}, but the model has {context} positions. Give {context} or less.")
    return asked


class Fitter:
    """Fits one source's records to the limit, counts what that costs, and writes the rest."""

    def __init__(
        self,
        batch: BatchConfig,
        schema: Schema,
        limit: int,
        special_tokens: Sequence[int],
        writer: SampleWriter,
        tally: Tally,
        part: int,
    ) -> None:
        self.writer = writer
        self.tally = tally
        self.part = part
        self._batch = batch
        self._schema = schema
        self._limit = limit
        self._special_tokens = special_tokens
        self._joiners: dict[tuple, Joiner] = {}
        self._in_document = False  # the record before was a passage of a document that goes on
        self._document_place = Place("", 0)
        self._document_length = 0
        self._passages: list[Sample] = []

    def add(self, samples: list[Sample], place: Place) -> None:
        first = samples[0]
        continues = self._in_document
        self._in_document = isinstance(first, TextSample) and not first.ends_document
        overlong = self._batch.overlong or ("split" if isinstance(first, TextSample) else "truncate")
        if overlong == "split" and any(sample.pictures for sample in samples):
            overlong = "truncate"  # a later piece would ask about pictures that it lacks
        if self._batch.mode == "blocks":
            self._join(samples, place)
        elif not (continues or self._in_document):
            self._fit(samples, overlong, place)
        elif overlong == "split":
            self._split_passage(samples, place, continues)
        else:
            self._gather_passage(first, place, continues)

    def drop(self, reason: str, place: Place) -> None:
        self.tally.counts.dropped += 1
        self.tally.note(f"dropped: {reason}", place)

    def finish(self) -> None:
        """Writes what still waits for more text."""
        for joiner in self._joiners.values():
            joiner.finish()
        self._joiners.clear()
        if self._passages:
            document = join(self._passages)
            self._passages = []
            self._fit([document], self._batch.overlong or "split", self._document_place)

    def _fit(self, samples: list[Sample], overlong: str, place: Place) -> None:
        trainable = self._schema.trainable(samples)
        if not trainable:
            self.drop("no token is a target", place)
        elif max(map(len, trainable)) <= self._limit:
            self._write(trainable, place)
        else:
            self._add_overlong(trainable, overlong, place)

    def _split_passage(self, samples: list[Sample], place: Place, continues: bool) -> None:
        """A document's pieces run on across its passages."""
        if not continues:
            self._document_place = place
            self._document_length = 0
        self._join(samples, place)
        length = self._document_length + sum(map(len, samples))
        if self._document_length <= self._limit < length:
            self._count_split(self._document_place)
        self._document_length = length
        if not self._in_document:
            self.finish()

    def _gather_passage(self, passage: Sample, place: Place, continues: bool) -> None:
        """A document that is not to be split is judged whole, as soon as it ends or passes the limit."""
        if not continues:
            self._document_place = place
        elif not self._passages:
            self.tally.counts.cut_tokens += len(passage)
            return
        self._passages.append(passage)
        if not self._in_document or sum(map(len, self._passages)) > self._limit:
            self.finish()

    def _add_overlong(self, samples: list[Sample], overlong: str, place: Place) -> None:
        limit = f"{self._limit:,} tokens (batch.max_length)"
        if overlong == "error":
            raise BadRecord(
                f"the sample has {max(map(len, samples)):,} tokens, over the limit of {self._limit:,}. "
                "Raise batch.max_length, or set batch.overlong to truncate, drop or split."
            )
        kept: list[Sample] = []
        if overlong == "split":
            kept = self._schema.trainable([piece for sample in samples for piece in cut(sample, self._limit)])
        elif overlong == "truncate":
            kept = self._schema.truncate(samples, self._limit, self._special_tokens)
        self.tally.counts.cut_tokens += sum(map(len, samples)) - sum(map(len, kept))
        if not kept:
            self.drop(f"longer than {limit}" if overlong == "drop" else f"nothing to learn within {limit}", place)
        elif overlong == "split":
            self._count_split(place)
            for piece in kept:
                self._write([piece], place)
        else:
            self.tally.counts.truncated += 1
            self.tally.note(f"truncated to {limit}", place)
            self._write(kept, place)

    def _count_split(self, place: Place) -> None:
        self.tally.counts.split += 1
        self.tally.note(f"split into pieces of {self._limit:,} tokens (batch.max_length)", place)

    def _join(self, samples: list[Sample], place: Place) -> None:
        for sample in samples:
            if not isinstance(sample, TextSample) and (sample.labels[1:] != sample.input_ids[1:]).any():
                raise UserError(
                    "batch.mode blocks joins plain text, and would cut this record's answers off their prompts. "
                    "Use batch.mode pack."
                )
            key = block_key(sample)
            if key not in self._joiners:
                if self._joiners:
                    self.tally.note("a block joins only records with the same weight and the same text in extras")
                if len(self._joiners) == OPEN_BLOCKS:
                    self._joiners.pop(next(iter(self._joiners))).finish()
                self._joiners[key] = Joiner(self._limit, self._write_block)
            self._joiners[key].add(sample, place)

    def _write_block(self, block: Sample, place: Place) -> None:
        if self._schema.trainable([block]):
            self._write([block], place)

    def _write(self, group: list[Sample], place: Place) -> None:
        self.writer.add(group, self.part, place)
