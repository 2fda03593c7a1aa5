"""How far a run is: a bar in a terminal, and a line now and then in a notebook or a log file."""

import math
import time
from collections import deque
from datetime import timedelta
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn

from trainer.console import console, printable, say

LINE_SECONDS = 10
WINDOW = 50  # steps that the speed and the time left are taken over


def shown(value: Any) -> str:
    """None stands for a value that was not finite."""
    if value is None:
        return "nan"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def in_words(metric: str) -> str:
    return metric.replace("eval_", "evaluation ", 1)


def evaluation(metrics: dict[str, Any]) -> str:
    scores = {name.removeprefix("eval_"): value for name, value in metrics.items() if name.startswith("eval_")}
    return printable(", ".join(f"{name} {shown(value)}" for name, value in scores.items()))


class Meter:
    def __init__(self, step: int, steps: int) -> None:
        self.steps = steps
        self._said_at = -math.inf
        self._times = deque([time.monotonic()], maxlen=WINDOW + 1)
        self._tokens: deque[int] = deque(maxlen=WINDOW)
        self._live = console.is_interactive and not console.is_jupyter
        columns = (BarColumn(20), TextColumn("{task.description}", markup=False))
        self._bar = Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False)
        self._task = self._bar.add_task(f"step {step:,}/{steps:,}", total=steps, completed=step)

    def start(self) -> None:
        if self._live:
            self._bar.start()

    def stop(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def log(self, metrics: dict[str, Any]) -> None:
        step = metrics["step"]
        now = time.monotonic()
        if "tokens" not in metrics:
            return say(f"Evaluation at step {step:,}: {evaluation(metrics)}")
        self._times.append(now)
        self._tokens.append(metrics["tokens"])
        seconds = max(now - self._times[0], 1e-9)
        left = timedelta(seconds=round(seconds / len(self._tokens) * (self.steps - step)))
        speed = f"{sum(self._tokens) / seconds:,.0f} tokens/s"
        watched = "reward" if "reward" in metrics else "loss"
        line = f"step {step:,}/{self.steps:,}  {watched} {shown(metrics.get(watched))}  {speed}  {left} left"
        if self._live:
            self._bar.update(self._task, completed=step, description=line)
        elif now - self._said_at >= LINE_SECONDS or step == self.steps:
            self._said_at = now
            say(line)


class Counter:
    """A line now and then on long work that is no training step. Short work passes in silence."""

    def __init__(self, verb: str, total: int) -> None:
        self.verb = verb
        self.total = total
        self.done = 0
        self._began = time.monotonic()
        self._said_at = self._began

    def advance(self, records: int) -> None:
        self.done = min(self.done + records, self.total)
        now = time.monotonic()
        if now - self._said_at >= LINE_SECONDS:
            self._said_at = now
            elapsed = timedelta(seconds=round(now - self._began))
            say(f"{self.verb} {self.done:,} of {self.total:,} records in {elapsed}")
