"""`packtune inspect`: what a run would train on, shown without loading any weights."""

import io
import itertools
import json
import math
import os
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text
from transformers import PreTrainedTokenizerBase

from trainer.batch import Picture, Sample
from trainer.console import is_first_rank, printable
from trainer.data.batching.collate import Collator
from trainer.data.batching.order import Order
from trainer.data.batching.plan import plan_step
from trainer.data.pictures.show import spelled
from trainer.data.prepare import Data
from trainer.data.schema import Schema
from trainer.data.store.tally import LISTED, amount
from trainer.inputs import Inputs
from trainer.recipe import Mode, Recipe

EXAMPLES = 20
EXAMPLES_SHOWN = 3
# Layouts are planned for the first steps, up to either bound.
PLANNED_STEPS = 50
PLANNED_TOKENS = 2_000_000
ASSUMED_TOKENS_PER_DEVICE = 16_384  # `auto` depends on the weights and the device


class _Run(NamedTuple):
    span: slice
    trained: bool


def inspect(trainer: Inputs, as_json: bool) -> None:
    recipe = trainer.recipe
    tokenizer = trainer.tokenizer
    schema = trainer.task.schema
    data = trainer.data
    if not is_first_rank():
        return
    order = trainer.order
    samples = [data.train[index] for index in range(min(EXAMPLES, len(data.train)))]
    report = asdict(data.counts) | {
        "max_length": data.max_length,
        "steps": order.steps,
        "steps_per_epoch": order.steps_per_epoch,
        "classes": data.classes,
        "class_counts": data.class_counts(),
        "duplicates": data.duplicates(),
        "sources": [asdict(tally) for tally in data.tallies],
        "histogram": _histogram(data.train.lengths),
        "layouts": _layouts(data, recipe, order, trainer.task.head.predicts_next),
        "examples": [_example(sample, tokenizer, schema, data.classes) for sample in samples],
    }
    if as_json:
        print(json.dumps(report, indent=2))
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(data.summary(most=LISTED))
    _print_lengths(console, report)
    _print_layouts(console, report, recipe)
    groups = max(EXAMPLES_SHOWN // schema.group_size, 1)
    for sample in samples[: groups * schema.group_size]:
        _print_sample(console, sample, tokenizer, schema, data.classes)


def _decode(tokenizer: PreTrainedTokenizerBase, ids: np.ndarray) -> str:
    return tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False)


def _text(tokenizer: PreTrainedTokenizerBase, sample: Sample, span: slice = slice(0, None)) -> str:
    pictures = [replace(own, start=own.start - span.start, end=own.end - span.start) for own in sample.pictures]
    return spelled(sample.input_ids[span], pictures, partial(_decode, tokenizer), _picture_name)


def _picture_name(picture: Picture) -> str:
    return f"[{os.path.basename(picture.path) or 'picture'}: {amount(picture.tokens, 'token')}]"


def _runs(sample: Sample, schema: Schema) -> Iterator[_Run]:
    """The sample's stretches of targets and of context."""
    trained = schema.target_mask(sample)
    edges = [0, *(np.flatnonzero(np.diff(trained)) + 1), len(sample)]
    return (_Run(slice(start, end), bool(trained[start])) for start, end in itertools.pairwise(edges))


def _own_extras(sample: Sample) -> dict[str, Any]:
    return {name: value for name, value in sample.extras.items() if name not in sample.token_extras}


def _example(sample: Sample, tokenizer: PreTrainedTokenizerBase, schema: Schema, classes: list[str]) -> dict[str, Any]:
    if (label := schema.label(sample, classes)) is None:
        trained = [_decode(tokenizer, sample.labels[run.span]) for run in _runs(sample, schema) if run.trained]
    else:
        trained = [label]
    example = {"source": sample.source, "text": _text(tokenizer, sample), "trained": trained}
    return example | {"extras": extras} if (extras := _own_extras(sample)) else example


def _histogram(lengths: np.ndarray) -> list[dict[str, int]]:
    least = int(lengths.min())
    most = int(lengths.max())
    width = (most - least) // 8 + 1
    counts = np.bincount((lengths - least) // width).tolist()
    starts = range(least, most + 1, width)
    return [
        {"from": start, "to": min(start + width - 1, most), "samples": count}
        for start, count in zip(starts, counts, strict=True)
    ]


def _layouts(data: Data, recipe: Recipe, order: Order, can_share: bool) -> dict[str, Any]:
    """For each collator mode, an epoch's padding and shared tokens, scaled up from its first steps on one device."""
    batch = recipe.batch
    real = 0
    steps: list[list[Sample]] = []
    while len(steps) < min(PLANNED_STEPS, order.steps_per_epoch) and real < PLANNED_TOKENS:
        steps.append([data.train[index] for index in order.indices(len(steps) + 1)])
        real += sum(map(len, steps[-1]))
    tokens = batch.tokens_per_device
    budget = max(ASSUMED_TOKENS_PER_DEVICE, data.max_length) if tokens == "auto" else tokens
    names: list[Mode] = ["blocks"] if batch.mode == "blocks" else ["pack", "pad_to_longest", "pad_to_max"]
    modes = {}
    for mode in names:
        sharing = batch.share_prefixes and mode == "pack" and can_share
        collator = Collator(mode, data.max_length, 0, batch.pad_to_multiple_of, sharing)
        computed = 0
        padding = 0
        for step in steps:
            for indices in plan_step(step, collator, budget, group_size=order.group_size):
                owners = collator([step[index] for index in indices]).owners
                computed += owners.numel()
                padding += int((owners < 0).sum())
        scale = data.counts.tokens / real
        shared = real + padding - computed
        modes[mode] = {"padding_tokens": round(padding * scale), "shared_tokens": round(shared * scale)}
    return {"planned_steps": len(steps), "tokens_per_device": budget, "modes": modes}


def _print_lengths(console: Console, report: dict[str, Any]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(justify="right")
    table.add_column(justify="right")
    table.add_column()
    tallest = max(row["samples"] for row in report["histogram"])
    for row in report["histogram"]:
        bar = "#" * math.ceil(40 * row["samples"] / tallest)
        table.add_row(f"{row['from']:,} to {row['to']:,}", f"{row['samples']:,}", bar)
    console.print("\nSamples by length in tokens", style="bold")
    console.print(table)


def _print_layouts(console: Console, report: dict[str, Any], recipe: Recipe) -> None:
    layouts = report["layouts"]
    real = report["tokens"]
    table = Table("mode", box=None, pad_edge=False)
    for name in ("real", "target", "cut", "padding", "shared", "computed"):
        table.add_column(name, justify="right")
    for mode, counts in layouts["modes"].items():
        padding = counts["padding_tokens"]
        shared = counts["shared_tokens"]
        cells = real, report["target_tokens"], report["cut_tokens"], padding, shared, real + padding - shared
        table.add_row(f"{mode}*" if mode == recipe.batch.mode else mode, *(f"{cell:,}" for cell in cells))
    console.print(f"\nSteps: {report['steps']:,} ({report['steps_per_epoch']:,} an epoch)", style="bold")
    console.print(table)
    console.print(
        f"Tokens in one pass over the data; * is this run's mode. Padding and shared tokens are estimated from the "
        f"first {amount(layouts['planned_steps'], 'step')}, on one device at {layouts['tokens_per_device']:,} tokens."
    )
    if shared := layouts["modes"].get("pack", {}).get("shared_tokens"):
        console.print(f"Shared prefixes save about {shared / real:.0%} of the tokens, if the model has no dropout.")


def _print_sample(
    console: Console, sample: Sample, tokenizer: PreTrainedTokenizerBase, schema: Schema, classes: list[str]
) -> None:
    """Trained text is green, or between marks where there is no colour."""
    coloured = console.color_system is not None and not console.no_color
    label = schema.label(sample, classes)
    legend = f"trained: {'green' if coloured else '[[...]]'}" if label is None else f"label {label}"
    extras = _own_extras(sample)
    if label is not None:  # which is what such a task's other extras spell
        extras = {name: value for name, value in extras.items() if name == "weight"}
    facts = [amount(len(sample), "token"), *(f"{name} {value}" for name, value in extras.items()), legend]
    console.print(printable(f"\n{sample.source} ({'; '.join(facts)})"), style="bold")
    if label is not None:
        console.print(_abridged(_decode(tokenizer, sample.input_ids)))
        return
    text = Text()
    for run in _runs(sample, schema):
        part = _abridged(_text(tokenizer, sample, run.span))
        if run.trained:
            text.append(part if coloured else f"[[{part}]]", "green")
        else:
            text.append(part, "dim")
    console.print(text)


def _abridged(text: str) -> str:
    return printable(text if len(text) < 700 else f"{text[:300]} [...] {text[-300:]}")
