"""Runs the trainer's CUDA path without a GPU, at full size, and checks the memory plan against counted bytes.

    python benchmarks/dry_run.py                      all cases
    python benchmarks/dry_run.py 1.5b-4090 8b-h100    some
    python benchmarks/dry_run.py --card H100 recipes/sft.py --data.path chats.jsonl --model.compile true

It needs Linux and a C compiler, and for compiled layers torch's CUDA build. It computes no number and times nothing.
"""

# ruff: noqa: E402 (the card must be in place before torch, and then the trainer, are imported)

from fake_gpu import runtime  # isort: split

import argparse
import gc
import io
import json
import runpy
import sys
import tempfile
from contextlib import redirect_stderr
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import shapes
import torch
from dry_cases import CASES, Case
from fake_gpu import inductor
from fake_gpu.cards import CARDS
from fake_gpu.device import CUDA, Counts, Device
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

DEVICE = Device(CARDS["H100"])
runtime.install(DEVICE)
inductor.install(DEVICE)

from trainer import Recipe, Trainer, private
from trainer.commands.flags import Flags
from trainer.engine import measure
from trainer.generate.sampler import Request
from trainer.tasks.task import Task

GIB = 2**30
SLACK = 1.15  # the plan may exceed the counted peak by this factor
HOST_GIB = 256
MAX_PADDING_FRACTION = 0.06
MAX_TOKEN_LAUNCHES = 50
GENERATED_TOKENS = 96
NO_TRITON = "No module named 'triton'"  # as with torch's CPU build

# The trainer times the first, and reads the second from the machine that it runs on.
measure.device_flops = lambda *_: DEVICE.card.tflops * 1e12
measure.spare_memory = lambda: HOST_GIB * GIB
private.alias_memory = DEVICE.alias_memory
Task.expects_gradient = lambda *_: False  # every gradient reads as zero


@dataclass(frozen=True)
class Result:
    plan: str
    obstacle: str | None
    limit: float
    planned: float
    peak: int
    planned_host: float
    pinned: int
    micro_batches: int
    launches: int
    attention_calls: float  # forward, for each layer and micro-batch
    syncs: list[str]
    early_syncs: list[str]
    replayed_steps: int  # in which every micro-batch replayed a graph, and none was captured
    padding_fraction: float
    token_launches: float  # for each decoding step
    token_syncs: float
    disabled: list[str]  # optimizations that failed their checks

    def faults(self, case: Case) -> list[str]:
        checks = {
            f"it is not packed, because {self.obstacle}": self.obstacle,
            "the peak is over the plan": self.peak > self.planned,
            "the plan is far over the peak": self.planned > SLACK * self.peak,
            "more is pinned than planned": self.pinned > self.planned_host,
            f"the host waits early at {', '.join(self.early_syncs)}": self.early_syncs,
            "too many launches": case.most_launches and self.launches > case.most_launches,
            f"only {self.replayed_steps} steps replay graphs": self.replayed_steps < case.min_replayed_steps,
            "too much padding": case.min_replayed_steps and self.padding_fraction >= MAX_PADDING_FRACTION,
            "too many launches for a token": self.token_launches >= MAX_TOKEN_LAUNCHES,
            "more than one sync for a token": self.token_syncs > 1,
            " ".join(self.disabled): self.disabled,
        }
        return [fault for fault, found in checks.items() if found]


def build(case: Case, folder: Path) -> Trainer:
    data = folder / "data.jsonl"
    data.write_text("\n".join(map(json.dumps, case.records())))
    flags = [f"--data.path={data}", f"--batch.samples_per_step={case.samples}", "--model.compile=false", *case.flags]
    recipe, _ = Flags(Recipe(str(folder / "run")), "", "").parse(flags)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(shapes.config(case.shape), dtype=torch.bfloat16)
    if recipe.model.quantize:
        runtime.quantize(model)
    words = Tokenizer(models.WordLevel({str(token): token for token in range(300)}, "0"))
    trainer = Trainer(recipe, model.to(CUDA), PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2"))
    trainer.set_up()
    return trainer


def heaviest_step(trainer: Trainer) -> int:
    """The one with the largest micro-batch."""
    engine = trainer.engine

    def largest(step: int) -> int:
        return max(part.computed_tokens for part in engine.layout(trainer.steps.draw(step), engine.plan).micro_batches)

    return max(range(1, len(trainer.steps) + 1), key=largest)


@dataclass(frozen=True)
class CountedStep:
    counts: Counts
    padding_tokens: int
    real_tokens: int
    is_replayed: bool


def count_step(trainer: Trainer, step: int) -> CountedStep:
    engine = trainer.engine
    trainer.step = step - 1
    counts = DEVICE.restart_counts()
    replay_count = engine.graphs.replay_count if engine.graphs else None
    trainer.train_step()
    DEVICE.restart_counts()
    graphs = engine.graphs
    parts = engine.layout(trainer.steps.draw(step), engine.plan, graphs.sizes if graphs else ()).micro_batches
    padding = sum(part.padding_tokens for part in parts)
    is_replayed = graphs is not None and graphs.replay_count - len(parts) == replay_count
    return CountedStep(counts, padding, sum(part.computed_tokens for part in parts) - padding, is_replayed)


def count_generation(trainer: Trainer, sequence_count: int) -> tuple[float, float]:
    """Returns the launches and the syncs of a decoding step, as the mean over all after the first token."""
    prompts = np.random.default_rng(0).integers(3, 300, (sequence_count, 80))
    requests = [Request(prompt, GENERATED_TOKENS, 1.0, (index,)) for index, prompt in enumerate(prompts)]
    totals = []

    def record_totals(index: int, _token: int, _is_last: bool) -> None:
        if index == 0:
            totals.append((DEVICE.counts.launches.total(), len(DEVICE.counts.syncs)))

    DEVICE.restart_counts()
    trainer.sampler(requests, record_totals)
    return tuple(np.subtract(totals[-1], totals[0]) / (len(totals) - 1))


def run(case: Case) -> Result:
    gc.collect()
    DEVICE.card = CARDS[case.card]
    DEVICE.pinned.reserved = 0
    before = DEVICE.used
    assert before < 2**26, "the last case has left its tensors behind"
    set_up = DEVICE.restart_counts()
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()) as log:
        trainer = build(case, Path(folder))
        with trainer.engine as engine:
            heaviest = heaviest_step(trainer)
            # The optimizer's state exists from the second step.
            numbers = range(1, len(trainer.steps) + 1) if case.min_replayed_steps else [heaviest]
            first_steps = [count_step(trainer, step) for step in numbers]
            if case.compiled:
                engine.enable_compilation()
            later_steps = [count_step(trainer, heaviest) for _ in range(1 + case.compiled)]
            steps = [step.counts for step in (*first_steps, *later_steps)]
            plan = engine.plan
            sizes = engine.planner.sizes
            micro_batches = engine.layout(trainer.steps.draw(heaviest), plan).turns
            generation = count_generation(trainer, case.generated_sequences) if case.generated_sequences else (0, 0)
    launches = steps[-1].launches
    attention = sum(count for name, count in launches.items() if "attention" in name and "backward" not in name)
    return Result(
        plan=plan.describe(sizes).partition(";")[0],
        obstacle=engine.passes.findings.obstacle,
        limit=sizes.limit,
        planned=plan.bytes(sizes),
        peak=max(counts.peak for counts in (set_up, *steps)) - before,
        planned_host=plan.host_bytes(sizes),
        pinned=DEVICE.pinned.reserved,
        micro_batches=micro_batches,
        launches=launches.total(),
        attention_calls=attention / micro_batches / (sizes.layers + plan.recomputed),
        syncs=steps[-1].syncs,
        early_syncs=steps[-1].early_syncs,
        replayed_steps=sum(step.is_replayed for step in first_steps),
        padding_fraction=sum(step.padding_tokens for step in first_steps)
        / sum(step.real_tokens for step in first_steps),
        token_launches=generation[0],
        token_syncs=generation[1],
        disabled=[line for line in log.getvalue().splitlines() if "goes on" in line and NO_TRITON not in line],
    )


def run_cases(names: list[str], as_json: bool) -> bool:
    if not as_json:
        columns = ["case", "card", "plan", "planned GiB", "peak GiB", "ratio", "launches", "syncs (early)"]
        columns += ["replayed steps (padding)", "launches and syncs a token"]
        print(f"| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|")
    passed = True
    for name in names:
        case = CASES[name]
        result = run(case)
        faults = result.faults(case)
        passed &= not faults
        cells = [
            f"`{name}`",
            case.card,
            result.plan,
            f"{result.planned / GIB:.2f}",
            f"{result.peak / GIB:.2f}",
            f"{result.planned / result.peak:.2f}",
            f"{result.launches:,}",
            f"{len(result.syncs)} ({len(result.early_syncs)})",
            f"{result.replayed_steps} ({result.padding_fraction:.1%})" if case.min_replayed_steps else "",
            f"{result.token_launches:.0f}, {result.token_syncs:.0f}" if case.generated_sequences else "",
        ]
        row = f"| {' | '.join(cells)} | {'; '.join(faults)}".rstrip()
        print(json.dumps({"case": name, "faults": faults, **asdict(result)}) if as_json else row, flush=True)
    return passed


def run_recipe(card: str, path: str, flags: list[str]) -> None:
    """The whole run, as `accelerate launch` would start it. What it writes holds zeros, and is thrown away."""
    DEVICE.card = CARDS[card]
    train_step = Trainer.train_step

    def reported(trainer: Trainer) -> dict:
        counts = DEVICE.restart_counts()
        metrics = train_step(trainer)
        planned = trainer.engine.plan.bytes(trainer.engine.planner.sizes)
        print(
            f"Step {trainer.step}: peak {counts.peak / GIB:.2f} of {planned / GIB:.2f} GiB planned, "
            f"{counts.launches.total():,} launches ({counts.launches['graph']} graphs), "
            f"{len(counts.syncs)} syncs ({len(counts.early_syncs)} early)."
        )
        return metrics

    Trainer.train_step = reported
    with tempfile.TemporaryDirectory() as folder:
        sys.argv = [path, *flags, f"--output_dir={folder}"]
        runpy.run_path(path, run_name="__main__")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--card", choices=CARDS, help="run a recipe file, with the flags that follow it, on this card")
    parser.add_argument("--json", action="store_true", help="print an object for each case")
    parser.add_argument("rest", nargs=argparse.REMAINDER, metavar="CASE", help=", ".join(CASES))
    options = parser.parse_args()
    with DEVICE:
        if options.card:
            return run_recipe(options.card, options.rest[0], options.rest[1:])
        if unknown := set(options.rest) - set(CASES):
            parser.error(f"no such case: {', '.join(unknown)}")
        raise SystemExit(not run_cases(options.rest or list(CASES), options.json))


if __name__ == "__main__":
    main()
