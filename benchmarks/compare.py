"""Runs packtune and its peers on the same samples, one after another, each in a process of its own.

    python benchmarks/compare.py gsm8k stock --data FOLDER
    python benchmarks/compare.py gsm8k --data FOLDER --also no-onednn --checkout ../released
    python benchmarks/compare.py 8b-lora --also=--model.precision=fp8

The peers must be installed: trl, and on a GPU liger-kernel and unsloth.
"""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
import workloads
from clock import RESULT_FILE, Job, Result, Row
from scheduler import GatedProcess
from transformers import AutoModel
from workloads import WORKLOADS, Workload

from trainer import Recipe, Sample, Trainer
from trainer.commands.flags import Flags
from trainer.engine.measure import active_weights
from trainer.generate.question import question_of

H100_TFLOPS = 989
REWARD_STEPS = 6  # at each end of a run
LOSS_GAP = 0.05
LOSS_GAP_WITH_DROPOUT = 0.15


@dataclass(frozen=True)
class Contender:
    command: str  # a name that contenders.py knows, and its options
    checkout: Path | None = None  # of packtune, if not this one
    python: str = sys.executable
    target: float | None = None

    @property
    def title(self) -> str:
        return f"{self.command} in {self.checkout}" if self.checkout else self.command

    @property
    def is_peer(self) -> bool:
        return not self.command.startswith("packtune")

    def ratio(self, found: float) -> str:
        if np.isnan(found):  # no peer has a result
            return ""
        return f"{found:.2f} (target {self.target})" if self.target else f"{found:.2f}"


@dataclass
class Comparison:
    """One workload. With `saved`, each result is written there as it comes, and is not measured again."""

    name: str
    workload: Workload
    data: Path
    scratch: Path
    saved: Path | None = None
    results: dict[Contender, Result | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        arguments = workloads.arguments(self.workload, self.data.resolve(), self.scratch)
        self.trainer = Trainer(Flags(Recipe(), "", "").parse(arguments)[0])
        self.job = self._job(arguments)

    def _job(self, arguments: list[str]) -> Job:
        """Our own preparation picks the samples and their order, and every contender gets those tokens."""
        trainer = self.trainer
        workload = self.workload
        steps = len(trainer.steps) if workload.timed is None else workload.warm + workload.timed
        drawn = [trainer.steps.draw(step).samples for step in range(1, steps + 1)]
        return Job(
            arguments=arguments,
            model=trainer.recipe.model.name,
            task=trainer.recipe.task,
            lr=trainer.recipe.optim.lr,
            lora=trainer.recipe.model.lora is not None,
            quantized=trainer.recipe.model.quantize is not None,
            classes=len(trainer.data.classes),
            warm=workload.warm,
            whole=workload.timed is None or workload.is_whole_job,
            steps=list(map(_rows, drawn)),
            test=_rows(held[index] for held in trainer.data.evals.values() for index in range(len(held))),
            teacher=trainer.recipe.distill.teacher,
            prompts=workload.prompts,
            records=[question_of(prompt).record for step in drawn for prompt in step] if workload.prompts else [],
            answers=trainer.recipe.grpo.answers,
            max_tokens=trainer.recipe.generate.max_tokens,
        )

    def load_saved(self, contender: Contender) -> bool:
        """Returns whether an earlier invocation has measured `contender`."""
        saved_result = self._read_saved().get(contender.title)
        self.results[contender] = saved_result and Result(**saved_result)  # holds its position in the table
        return saved_result is not None

    def _read_saved(self) -> dict:
        return json.loads(self.saved.read_text()) if self.saved and self.saved.exists() else {}

    def run(self, contender: Contender, timeout: float | None = None) -> bool:
        """Returns whether `contender` gave a result within `timeout` seconds."""
        entry = self.start(contender, gated=False)
        try:
            with suppress(subprocess.TimeoutExpired):
                entry.process.wait(timeout)
        finally:
            entry.send_signal(signal.SIGKILL)
        return self.collect(contender, entry)

    def start(self, contender: Contender, gated: bool) -> GatedProcess:
        directory = Path(tempfile.mkdtemp(dir=self.scratch))
        job = replace(self.job, gated=gated)
        if contender.is_peer:
            job = replace(job, steps=[step[: self.workload.peer_samples] for step in job.steps])
        elif gated and torch.cuda.is_available():  # its plan must not depend on which processes run beside it
            job = replace(job, arguments=[*job.arguments, f"--model.memory_limit_gib={self.workload.memory_gib}"])
        (directory / "job.json").write_text(json.dumps(asdict(job)))
        environment = dict(os.environ)
        if contender.checkout:
            environment["PYTHONPATH"] = str(contender.checkout.resolve())
        if self.workload.is_whole_job:  # as a first run, which finds no compiled kernels
            environment |= {name: str(directory / name) for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
        script = Path(__file__).resolve().with_name("contenders.py")
        command = [contender.python, script, directory, str(time.time()), *shlex.split(contender.command)]
        with (directory / "log").open("w") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            process = subprocess.Popen(command, env=environment, cwd=directory, process_group=0, **streams)
        return GatedProcess(process, directory, self.workload.memory_gib)

    def collect(self, contender: Contender, entry: GatedProcess) -> bool:
        """Reads the result of a process that has ended, and returns whether it gave one."""
        directory = entry.directory
        log = (directory / "log").read_text(errors="replace")
        for line in log.splitlines():
            if line.startswith(("Plan:", "Out of memory")) or " goes on " in line:
                print(f"{self.name}, {contender.title}: {line}", flush=True)
        if not (directory / RESULT_FILE).exists():
            outcome = "timed out" if entry.process.wait() == -signal.SIGKILL else f"failed: {log[-1500:]}"
            print(f"{self.name}, {contender.title} {outcome}", flush=True)
            return False
        result = json.loads((directory / RESULT_FILE).read_text())
        self.results[contender] = Result(**result)
        if self.saved:
            self.saved.write_text(json.dumps(self._read_saved() | {contender.title: result}))
        return True

    def flops_per_token(self) -> float:
        """Matrix products of the plain model: two passes over the weights with LoRA, three without, and attention."""
        config = self.trainer.config
        with torch.device("meta"):
            body = AutoModel.from_config(config)
        tables = [module.weight for module in body.modules() if isinstance(module, torch.nn.Embedding)]
        weights = active_weights(body.parameters(), config) - sum(table.numel() for table in tables)
        weights += config.hidden_size * (self.job.classes or config.vocab_size)
        heads = config.num_attention_heads
        width = heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
        attending = config.num_hidden_layers - (getattr(config, "layer_types", None) or []).count("linear_attention")
        lengths = self.trainer.data.train.lengths.astype(float)
        return (4 if self.job.lora else 6) * weights + 6 * attending * width * (lengths @ lengths) / lengths.sum()

    def loss_gaps(self) -> dict[Contender, float]:
        """From the first contender's: in the worst step or, where steps or dropout masks differ, in the mean."""
        ours = next(iter(self.results.values()))
        gaps = {}
        for contender, result in self.results.items():
            if result.tokens == ours.tokens and not self._has_dropout():
                gaps[contender] = np.abs(np.divide(result.losses, ours.losses) - 1).max()
            else:
                gaps[contender] = abs(np.mean(result.losses) / np.mean(ours.losses) - 1)
        return gaps

    def agrees(self) -> bool:
        """Leaves out contenders in another precision, on other samples, or on answers of their own."""
        if self.job.prompts:
            return True
        limit = LOSS_GAP_WITH_DROPOUT if self._has_dropout() else LOSS_GAP
        for contender, gap in self.loss_gaps().items():
            rounded = "bf16" in contender.command or "fp8" in contender.command
            other_samples = contender.command == "trl-packed" or (contender.is_peer and self.workload.peer_samples)
            if not (gap < limit or rounded or other_samples):
                return False
        return True

    def _has_dropout(self) -> bool:
        return any(value for name, value in self.trainer.config.to_dict().items() if "drop" in name)

    def table(self, peak_tflops: float | None = None) -> str:
        self.results = {contender: result for contender, result in self.results.items() if result}
        if not self.results:
            return f"{self.name}: no result\n"
        if self.job.prompts:
            return self._reward_table()
        device = next(iter(self.results.values())).device
        peak_tflops = peak_tflops or (H100_TFLOPS if "H100" in device or "H200" in device else None)
        rates = {contender: result.tokens_per_second for contender, result in self.results.items()}
        best = max((rate for contender, rate in rates.items() if contender.is_peer), default=np.nan)
        job_times = (result.job_seconds for contender, result in self.results.items() if contender.is_peer)
        best_job = min(filter(None, job_times), default=np.nan)
        flops = self.flops_per_token()
        gaps = self.loss_gaps()
        lines = [
            f"{self.name}: {len(self.job.steps) - self.job.warm} timed steps of {self.workload.samples} on {device}\n",
            "| trainer | real tokens/s | × best peer | TFLOP/s (MFU) | peak GiB | first step, s | whole job, s "
            "| loss | loss gap |",
            "|---" * 9 + "|",
        ]
        for contender, result in self.results.items():
            tflops = rates[contender] * flops / 1e12
            cells = [
                contender.title,
                f"{rates[contender]:,.0f}",
                contender.ratio(rates[contender] / best),
                f"{tflops:.3g}" + (f" ({tflops / peak_tflops:.0%})" if peak_tflops else ""),
                f"{result.gib:.2f}",
                "" if result.job_seconds is None else f"{result.first_step:.0f}",
                _format_job_time(result.job_seconds, best_job),
                f"{np.mean(result.losses):.4f}",
                f"{gaps[contender]:.1e}",
            ]
            lines.append(f"| {' | '.join(cells)} | {result.remark}".rstrip())
        return "\n".join([*lines, f"\nThe loss curves {'agree' if self.agrees() else 'DO NOT agree'}.\n"])

    def _reward_table(self) -> str:
        best = min((result.seconds for contender, result in self.results.items() if contender.is_peer), default=np.nan)
        lines = [
            f"{self.name}: {len(self.job.steps) - self.job.warm} timed steps of {self.workload.samples} prompts\n",
            f"| trainer | steps/s | × best peer | peak GiB | reward, first and last {REWARD_STEPS} steps | device |",
            "|---" * 6 + "|",
        ]
        for contender, result in self.results.items():
            cells = [
                contender.title,
                f"{1 / result.seconds:.3g}",
                contender.ratio(best / result.seconds),
                f"{result.gib:.2f}",
                f"{np.mean(result.losses[:REWARD_STEPS]):.2f}, {np.mean(result.losses[-REWARD_STEPS:]):.2f}",
                result.device,
            ]
            lines.append(f"| {' | '.join(cells)} |")
        return "\n".join([*lines, ""])


def _format_job_time(seconds: float | None, best_peer_seconds: float) -> str:
    if seconds is None:
        return ""
    return f"{seconds:.1f}" + ("" if np.isnan(best_peer_seconds) else f" (×{best_peer_seconds / seconds:.2f})")


def _rows(samples: Iterable[Sample]) -> list[Row]:
    return [{"input_ids": sample.input_ids.tolist(), "labels": sample.labels.tolist()} for sample in samples]


def peers(names: Sequence[str], unsloth_python: str) -> list[Contender]:
    return [Contender(name, python=unsloth_python if name == "unsloth" else sys.executable) for name in names]


def add_common_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", type=Path, default=Path(), help="the folder of data files")
    add("--unsloth-python", default=sys.executable, help="of Unsloth's environment, since it pins an older TRL")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_common_options(parser)
    add = parser.add_argument
    add("workloads", nargs="+", choices=WORKLOADS)
    add("--peers", nargs="*", help="instead of the workload's; 'trl-flat bf16' runs that one in bf16")
    add("--also", action="append", default=[], help="one more packtune run: with these flags, own-loss or no-onednn")
    add("--checkout", type=Path, help="another checkout of packtune, to run as well")
    add("--samples", type=int, help="in a step, instead of the workload's")
    add("--model", help="a name or a shape, instead of the workload's")
    add("--teacher", help="the same, for the teacher")
    add("--steps", type=int, help="to time, instead of the workload's")
    add("--peak-tflops", type=float, help="the device's, for MFU; known for an H100")
    options = parser.parse_args()
    given = {"model": options.model, "teacher": options.teacher, "samples": options.samples, "timed": options.steps}
    changes = {name: value for name, value in given.items() if value}
    passed = True
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.workloads:
            workload = replace(WORKLOADS[name], **changes)
            contenders = [Contender("packtune", target=workload.target)]
            contenders += [Contender(f"packtune {more}") for more in options.also]
            if options.checkout:
                contenders.append(Contender("packtune", options.checkout))
            contenders += peers(workload.peers if options.peers is None else options.peers, options.unsloth_python)
            comparison = Comparison(name, workload, options.data, Path(scratch))
            finished = [comparison.run(contender) for contender in contenders]
            print(comparison.table(options.peak_tflops), flush=True)
            passed &= all(finished) and comparison.agrees()
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
