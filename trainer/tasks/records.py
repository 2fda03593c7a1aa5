"""A source's raw records, each beside its sample. Preparation keeps only the samples."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from trainer.batch import Sample
from trainer.console import printable, say
from trainer.data.holdout import hold_out
from trainer.data.read.files import ReadOptions
from trainer.data.read.records import BadRecord, Record, check_record
from trainer.data.read.sources import Source
from trainer.data.schema import Schema
from trainer.errors import UserError
from trainer.recipe import Recipe

SKIPS_NAMED = 10


def rendered_records(
    source: Source, recipe: Recipe, schema: Schema, render: Callable[[Record], list[Sample]], held_out: bool = False
) -> Iterator[tuple[Record, Sample | None]]:
    """In order; with `held_out`, only those of `data.eval_fraction`. A dropped or skipped record has no sample."""
    data = recipe.data
    options = ReadOptions.of(data, schema.formats)
    rows = source.rows(options)
    if held_out:
        split = hold_out(source, recipe, schema.formats, options)
        rows = ((place, record) for place, record, held in split if held)
    skipped = 0
    for place, record in rows:
        try:
            check_record(record)
            samples = render(record)
        except UserError as error:
            problem = printable(f"{place}: {str(error).rstrip()}")
            if not isinstance(error, BadRecord):
                raise UserError(problem) from None
            if data.bad_records == "error":
                raise UserError(f"{problem} (--data.bad_records skip passes over bad records.)") from None
            skipped += 1
            if skipped <= SKIPS_NAMED:
                say(f"Not answered: {problem}")
            samples = []
        except Exception as error:
            error.add_note(printable(f"The record is at {place}."))
            raise
        yield record if isinstance(record, dict) else {}, replace(samples[0], source=str(place)) if samples else None
