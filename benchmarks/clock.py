"""What passes between `compare.py` and a contender's process: the job, and its timed result."""

import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

CUDA = torch.cuda.is_available()
IMPORTED_FILE = "imported"
READY_FILE = "ready"
RESULT_FILE = "result.json"
Row = dict[str, list[int]]  # input_ids and labels


@dataclass(frozen=True)
class Job:
    arguments: list[str]  # packtune's
    model: str
    task: str
    lr: float
    lora: bool
    quantized: bool
    classes: int
    warm: int
    whole: bool  # the run goes to its end, and is then saved or evaluated
    steps: list[list[Row]]
    test: list[Row]
    teacher: str | None
    prompts: str | None  # GRPO's, by name
    records: list[dict[str, str]]  # those prompts, in the steps' order
    answers: int  # to each
    max_tokens: int
    gated: bool = False  # see `scheduler.GatedProcess`

    @property
    def rows(self) -> list[Row]:
        return [row for step in self.steps for row in step]


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
    seconds: float  # of a timed step
    gib: float
    first_step: float  # seconds from the start of the process to the end of the first step
    job_seconds: float | None  # and to the end of the job; None if it ran beside others
    losses: list[float]  # in GRPO, rewards
    tokens: list[int]  # of each step
    device: str
    remark: str


def peak_bytes() -> int:
    if CUDA:
        return torch.cuda.max_memory_reserved()  # a CUDA graph's pool does not count as allocated
    # Not getrusage, whose peak a process inherits from its parent.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


class Clock:
    """Times from the start of the first timed step, or of any work before it, to the end of the last."""

    def __init__(self, job: Job, directory: Path, started: float) -> None:
        self.job = job
        self.directory = directory
        self.started = started
        self.steps = len(job.steps)
        self.losses: list[float] = []
        self.tokens: list[int] = []
        self.marks: list[float] = []
        self.remark: Callable[[], str] = str  # asked for after the last step

    def begin(self) -> None:
        """Only the first call counts."""
        if not self.marks:
            self._mark()

    def step(self, loss: float, tokens: int | None = None) -> None:
        self.tokens.append(tokens or sum(len(row["input_ids"]) for row in self.job.steps[len(self.losses)]))
        self.losses.append(loss)
        self._mark()
        if len(self.losses) == self.steps and not self.job.whole:
            self.report()

    def _mark(self) -> None:
        if CUDA and len(self.marks) in (1, self.job.warm, self.steps):
            torch.cuda.synchronize()
        if len(self.marks) == self.job.warm:
            self.wait_at_gate(READY_FILE)
        self.marks.append(time.time())

    def wait_at_gate(self, file_name: str) -> None:
        (self.directory / file_name).touch()
        if self.job.gated and not sys.stdin.readline():  # the scheduler has ended
            os._exit(1)

    def report(self) -> None:
        """Ends the process."""
        warm = self.job.warm
        result = Result(
            tokens_per_second=sum(self.tokens[warm:]) / (self.marks[-1] - self.marks[warm]),
            seconds=(self.marks[-1] - self.marks[warm]) / (len(self.losses) - warm),
            gib=peak_bytes() / 2**30,
            first_step=self.marks[1] - self.started,
            job_seconds=None if self.job.gated else time.time() - self.started,
            losses=self.losses,
            tokens=self.tokens,
            device=torch.cuda.get_device_name() if CUDA else f"{torch.get_num_threads()} CPU cores",
            remark=self.remark(),
        )
        (self.directory / RESULT_FILE).write_text(json.dumps(asdict(result)))
        os._exit(0)
