"""`packtune predict`: each record of the data, with the model's prediction added. Memory holds one chunk of records."""

import copy
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image

from trainer.batch import Sample
from trainer.checkpoint.fingerprint import compute_model_fingerprint
from trainer.commands.prediction_log import PredictionLog
from trainer.commands.record_writers import ReadRecords, write_records
from trainer.commands.trained import trainer_for
from trainer.console import say
from trainer.data.checks import special_tokens
from trainer.data.lengths import context_length, length_limit
from trainer.data.pictures.files import origin_of
from trainer.data.read.duplicate_names import find_unused_name
from trainer.data.read.options import ReadOptions
from trainer.data.read.records import BadRecord, Record
from trainer.data.read.sources import Source, check_mapped_columns
from trainer.data.render.custom import custom_draft
from trainer.data.render.renderer import Renderer
from trainer.data.schema import Schema
from trainer.data.store.cache import digest_of
from trainer.data.store.keys import tokenizer_fingerprint
from trainer.engine.engine import SCORED_GROUPS, Engine
from trainer.errors import UserError
from trainer.evaluation import answer_all
from trainer.files import aside, discard, publish, remove_partial_outputs, writing
from trainer.generate.local import LocalSampler
from trainer.generate.question import question_of
from trainer.loop import Trainer
from trainer.recipe import Recipe, require
from trainer.report.progress import Counter
from trainer.run.lock import lock_output
from trainer.tasks.prompts import Prompts
from trainer.tasks.records import rendered_records

_TARGET_ROLES = ("answer", "chosen", "rejected", "label", "weight")  # which the input need not have
STAND_IN = "packtune_label"  # the column that a text is given, so that it reads like a training record
MAX_CHUNK_RECORDS = 4096
MAX_CHUNK_PROBABILITIES = 2**18  # a classifier's chunk shrinks as its classes grow
Render = Callable[[Record], list[Sample]]
Fields = dict[str, Any]  # those that a record gains


@dataclass
class InputSummary:
    """What the validation pass learns of the records."""

    record_count: int = 0
    skipped_indices: set[int] = field(default_factory=set)  # of the records that get no prediction
    columns: set[str] = field(default_factory=set)
    planning_samples: list[Sample] = field(default_factory=list)  # the first, the longest, and one with images
    last_tokens: set[int] = field(default_factory=set)


def predict(recipe: Recipe, kind: type[Trainer] | None, to: Path) -> None:
    trainer = trainer_for(recipe, kind)
    trainer.do_without_data()
    mesh = trainer.mesh
    generates = trainer.task.head.predicts_next
    schema, render = _prompts(trainer) if generates else _texts(trainer)
    sources = trainer.find_prediction_sources()
    for warning in (warning for source in sources for warning in source.notes):
        say(f"data.path: {warning}")
    options = ReadOptions.of(trainer.recipe.data, schema.formats)
    target_names = {name for role in _TARGET_ROLES for name in schema.formats.names.get(role, ())}
    mapping = trainer.recipe.data.columns or {}
    check_mapped_columns(sources, {name: mapping[name] for name in mapping if name not in target_names}, options)

    def read_records() -> Iterator[Any]:
        return (record for source in sources for _, record in source.rows(options))

    fingerprint = mesh.on_first(lambda: _compute_fingerprint(trainer, sources))
    summary = _summarize_input(
        pair for source in sources for pair in rendered_records(source, trainer.recipe, schema, render)
    )
    names = ", ".join(recipe.data.paths) or "The data"
    require(summary.planning_samples, f"{names} has no record to answer. Check the file.")
    chunk_size = min(MAX_CHUNK_RECORDS, max(MAX_CHUNK_PROBABILITIES // max(len(trainer.classes), 1), 1))
    log = PredictionLog(to.with_name(f"predictions-{fingerprint[:12]}.partial"))

    def open_log(stack: ExitStack) -> int:
        stack.enter_context(lock_output(log.path))
        stack.callback(log.remove_if_empty)
        return log.truncate_to_chunks(chunk_size, summary.record_count)

    with ExitStack() as stack:
        start = mesh.on_first(partial(open_log, stack))
        if start:
            say(f"Continuing after the {start:,} predictions in {log.path}.")
        counter = Counter("Predicted", summary.record_count - start)
        remaining = islice(enumerate(read_records()), start, None)
        samples = (None if index in summary.skipped_indices else render(record)[0] for index, record in remaining)
        with trainer.untrained_engine(summary.planning_samples) as engine:
            stop_tokens = summary.last_tokens & trainer.tokenizer.added_tokens_decoder.keys()
            sampler = trainer.sampler_of(engine, stop_tokens) if generates else None
            while chunk := list(islice(samples, chunk_size)):
                valid = [sample for sample in chunk if sample is not None]
                results = iter(
                    _generate(trainer, sampler, valid, start) if sampler else _classify(trainer, engine, valid)
                )
                predictions = [{"prediction": None} if sample is None else next(results) for sample in chunk]
                mesh.on_first(partial(log.append, predictions))
                counter.advance(len(chunk))
                start += len(chunk)
        mesh.on_first(lambda: _write_output(read_records, summary.columns, log, to))
    unanswered = len(summary.skipped_indices)
    without_prediction = f" {unanswered:,} have no prediction." if unanswered else ""
    say(f"Wrote {summary.record_count:,} records to {to}.{without_prediction}")


def _summarize_input(rendered: Iterator[tuple[Record, Sample | None]]) -> InputSummary:
    summary = InputSummary()
    longest: list[Sample] = []
    with_images: list[Sample] = []
    for index, (record, sample) in enumerate(rendered):
        summary.record_count += 1
        summary.columns.update(record)
        if sample is None:
            summary.skipped_indices.add(index)
            continue
        summary.last_tokens.add(int(sample.input_ids[-1]))
        if len(summary.planning_samples) < SCORED_GROUPS:
            summary.planning_samples.append(sample)
            continue
        longest = [max([*longest, sample], key=len)]
        if sample.pictures:
            with_images = [sample]
    summary.planning_samples += longest + with_images
    return summary


def _compute_fingerprint(trainer: Trainer, sources: Sequence[Source]) -> str:
    """Of everything that the predictions depend on. It is random if that includes user-defined code."""
    inputs = [tokenizer_fingerprint(trainer.tokenizer), *(source.fingerprint() for source in sources)]
    if None in inputs or trainer.own_hook("render") or trainer.own_hook("build_model") or trainer.model is not None:
        return uuid.uuid4().hex
    return digest_of(asdict(trainer.recipe), inputs, compute_model_fingerprint(trainer.recipe.model))


def _write_output(read_input: ReadRecords, input_columns: set[str], log: PredictionLog, to: Path) -> None:
    """Joins the records with their predictions. The log is removed only once the output is complete."""
    output_names: dict[str, str] = {}

    def get_output_name(name: str) -> str:
        if name not in output_names:
            output_names[name] = find_unused_name(name, input_columns)
            if output_names[name] != name:
                say(f"The data has a column {name}, so the new one is named {output_names[name]}.")
        return output_names[name]

    def read_records() -> Iterator[Record]:
        for record, fields in zip(read_input(), log.read(), strict=True):
            original = _encode_images(record) if isinstance(record, dict) else {}
            yield original | {get_output_name(name): value for name, value in fields.items()}

    temporary_path = aside(to)
    with lock_output(to), writing(to):
        remove_partial_outputs(to)
        try:
            write_records(read_records, temporary_path, format_path=to)
            to.touch(exist_ok=False)  # an atomic check, unlike exists()
            publish(temporary_path, to)
        except FileExistsError:
            raise UserError(
                f"--to {to} was created by another process meanwhile, and is unchanged. The predictions are kept in "
                f"{log.path}: run the command again with another file name in that directory."
            ) from None
        finally:
            discard(temporary_path)
    log.path.unlink()


def _encode_images(value: Any) -> Any:
    """Replaces each decoded image with the bytes of an image file."""
    if isinstance(value, dict):
        return {key: _encode_images(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_encode_images, value))
    return origin_of(value) if isinstance(value, Image.Image) else value


def _prompts(trainer: Trainer) -> tuple[Schema, Render]:
    schema = Prompts()
    schema.formats = replace(schema.formats, ignores_weight=True)
    prompter = trainer.prompter(schema)
    context = context_length(trainer.config)

    def render(record: Record) -> list[Sample]:
        samples = prompter(record)
        if samples and len(samples[0]) > context:
            raise BadRecord(
                f"the prompt has {len(samples[0]) - 1:,} tokens, and the model reads {context:,}. Shorten it."
            )
        return samples

    return schema, render


def _texts(trainer: Trainer) -> tuple[Schema, Render]:
    """Cut as training cut them. A record's own label and weight play no part."""
    recipe = trainer.recipe
    schema = trainer.task.schema
    names = schema.formats.names
    ignored = (*names["label"], *names["weight"])
    mapping = {ours: theirs for ours, theirs in (recipe.data.columns or {}).items() if ours not in ignored}
    mapping |= {"label": STAND_IN, "weight": ""}
    renderer = Renderer(replace(recipe, data=replace(recipe.data, columns=mapping)), trainer.tokenizer, schema)
    own = trainer.own_hook("render")
    limit = length_limit(recipe, trainer.config)
    special = special_tokens(trainer.tokenizer)

    def render(record: Record) -> list[Sample]:
        if own:
            parts = custom_draft(own(copy.deepcopy(record)), 1, needs_labels=False).parts
            samples = [part for part in parts if isinstance(part, Sample)]
        else:
            samples = renderer(type(record)(record | {STAND_IN: "0"}))
        return schema.truncate(samples, limit, special)

    return schema, render


def _generate(trainer: Trainer, sampler: LocalSampler, samples: list[Sample], first_index: int) -> list[Fields]:
    if not samples:
        return []
    # A completion is seeded by its index within the chunk, so each chunk needs another seed.
    recipe = replace(trainer.recipe, seed=trainer.recipe.seed + (first_index << 64))
    questions = list(map(question_of, samples))
    texts = answer_all(sampler, trainer.tokenizer, recipe, questions, recipe.generate.temperature or 0.0)
    return [{"prediction": text} for text in texts]


def _classify(trainer: Trainer, engine: Engine, samples: list[Sample]) -> list[Fields]:
    order = sorted(range(len(samples)), key=lambda index: len(samples[index]))  # equal lengths attend together
    results: dict[int, Fields] = {}
    for start in range(0, len(order), SCORED_GROUPS):
        indices = order[start : start + SCORED_GROUPS]
        results.update(zip(indices, trainer.task.answers(engine, [samples[index] for index in indices]), strict=True))
    return [results[index] for index in range(len(samples))]
