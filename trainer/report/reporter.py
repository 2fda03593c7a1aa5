"""Sends each line of metrics to the file, the terminal and the trackers, and keeps the page fresh."""

import math
import time
from pathlib import Path
from typing import Any

from trainer.console import say
from trainer.files import write_text
from trainer.report import metrics
from trainer.report.page import page
from trainer.report.progress import Meter
from trainer.report.trackers import Trackers
from trainer.state import History, Job

REPORT_SECONDS = 30
REPORT_SHARE = 0.005  # of the run's time, at most, goes into refreshing the page


class Reporter:
    """Does nothing on any rank but the first."""

    def __init__(self, job: Job, history: History, metrics_path: Path, page_path: Path) -> None:
        self.history = history
        self.metrics_path = metrics_path
        self.page_path = page_path
        self.meter = Meter(history.step, job.order.steps)
        self._trackers = Trackers(job.accelerator)
        self._task = job.task
        self._active = job.mesh.rank == 0
        self._cut_share = job.data.counts.cut_tokens / job.data.counts.tokens
        self._page_due = math.inf

    def start(self) -> None:
        if self._active:
            self.write_page("running", plots=False)
            self.meter.start()

    def log(self, line: dict[str, Any]) -> None:
        if self._active:
            metrics.append(self.metrics_path, line)
            self.meter.log(line)
            self._trackers.log(line)

    def refresh_page(self) -> None:
        if time.monotonic() >= self._page_due:
            self.write_page("running")

    def write_page(self, status: str, plots: bool = True) -> None:
        if not self._active:
            return
        began = time.monotonic()
        try:
            lines = metrics.read(self.metrics_path) if plots else []
            write_text(self.page_path, page(self.history, status, lines, self._cut_share, self._task.progress()))
        except Exception as error:  # a picture is no reason to lose a run
            say(f"The report was not written: {error}")
        seconds = time.monotonic() - began if plots else 0
        self._page_due = time.monotonic() + max(REPORT_SECONDS, seconds / REPORT_SHARE)
