"""Decodes and processes pictures in threads, ahead of the passes that need them."""

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from torch import Tensor

from trainer.batch import Picture
from trainer.data.pictures.processor import Processor

AHEAD_BYTES = 2**30
FIRST_AHEAD = 4  # jobs, until one has shown how large they are
MOST_THREADS = 8

Job = Sequence[Sequence[Picture]]  # the pictures of each row, for one call of the processor
_Key = tuple[tuple[str, ...], ...]


def _key(job: Job) -> _Key:
    return tuple(tuple(picture.digest for picture in row) for row in job)


class Pixels:
    def __init__(self, processor: Processor) -> None:
        self._processor = processor
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._pool = ThreadPoolExecutor(max(min(cores - 1, MOST_THREADS), 1), "packtune-pictures")
        self._waiting: dict[_Key, Job] = {}
        self._started: dict[_Key, Future[dict[str, Tensor]]] = {}
        self._largest = 0  # bytes of a job's result

    def expect(self, jobs: Iterable[Job]) -> None:
        """All that will be taken next, in that order. Any other work is dropped."""
        expected = {_key(job): job for job in jobs}
        for key in self._started.keys() - expected.keys():
            self._started.pop(key).cancel()
        self._waiting = {key: job for key, job in expected.items() if key not in self._started}
        self._start_more()

    def take(self, job: Job) -> dict[str, Tensor]:
        """The model's keywords, on the host."""
        self._waiting.pop(_key(job), None)
        started = self._started.pop(_key(job), None)
        inputs = started.result() if started else self._processor.pixel_inputs(job)
        self._largest = max(self._largest, sum(tensor.nbytes for tensor in inputs.values()))
        self._start_more()
        return inputs

    def _start_more(self) -> None:
        most = max(AHEAD_BYTES // self._largest, 1) if self._largest else FIRST_AHEAD
        while self._waiting and len(self._started) < most:
            key = next(iter(self._waiting))
            self._started[key] = self._pool.submit(self._processor.pixel_inputs, self._waiting.pop(key))
