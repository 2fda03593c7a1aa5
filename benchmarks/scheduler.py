"""Lets contenders load and compile together on one GPU, and suspends all others while one is timed."""

import os
import signal
import subprocess
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from clock import IMPORTED_FILE, READY_FILE

POLL_SECONDS = 0.05
DRAIN_SECONDS = 0.7  # for the work that suspended processes have already queued on the GPU


@dataclass(frozen=True, eq=False)
class GatedProcess:
    """A process group that waits for a line on its standard input before loading, and again before its timed steps.

    It creates a file in `directory` when it reaches each gate.
    """

    process: subprocess.Popen
    directory: Path
    memory_gib: float

    def open_gate(self) -> None:
        with suppress(BrokenPipeError):  # it has failed already
            os.write(self.process.stdin.fileno(), b"\n")

    def send_signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


def wait_for_imports(processes: Iterable[GatedProcess], deadline: float) -> None:
    for entry in processes:
        while entry.process.poll() is None and not (entry.directory / IMPORTED_FILE).exists():
            if time.monotonic() > deadline:
                return
            time.sleep(POLL_SECONDS)


def run_gated(processes: Sequence[GatedProcess], memory_gib: float, deadline: float) -> Iterator[GatedProcess]:
    """Yields each process when it has ended. At `deadline`, a `time.monotonic` value, all are killed."""
    waiting = list(processes)
    running: list[GatedProcess] = []
    try:
        while (waiting or running) and time.monotonic() < deadline:
            for entry in list(waiting):
                if not running or entry.memory_gib + sum(other.memory_gib for other in running) <= memory_gib:
                    waiting.remove(entry)
                    running.append(entry)
                    entry.open_gate()
            for entry in list(running):
                if (entry.directory / READY_FILE).exists():
                    _time_alone(entry, [other for other in running if other is not entry], deadline)
                if entry.process.poll() is not None:
                    running.remove(entry)
                    yield entry
            time.sleep(POLL_SECONDS)
    finally:
        for entry in processes:
            entry.send_signal(signal.SIGKILL)
    yield from running + waiting


def _time_alone(entry: GatedProcess, others: list[GatedProcess], deadline: float) -> None:
    for other in others:
        other.send_signal(signal.SIGSTOP)
    time.sleep(DRAIN_SECONDS if others else 0)
    entry.open_gate()
    with suppress(subprocess.TimeoutExpired):
        entry.process.wait(max(deadline - time.monotonic(), 0))
    for other in others:
        other.send_signal(signal.SIGCONT)
