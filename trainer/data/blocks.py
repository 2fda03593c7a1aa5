"""Cutting a text into pieces, and joining texts into blocks."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trainer.batch import Sample
from trainer.data.read.records import Place


def cut(sample: Sample, limit: int) -> list[Sample]:
    """Pieces of `limit` tokens. A last token alone could not be trained, so it takes the one before it along."""
    starts = list(range(0, len(sample), limit))
    if len(sample) % limit == 1 and len(starts) > 1 and limit > 2:
        starts[-1] -= 1
    return [sample.take(slice(start, end)) for start, end in zip(starts, [*starts[1:], None], strict=True)]


def block_key(sample: Sample) -> tuple[tuple[str, Any], ...]:
    """The extras that a block has as a whole, so that its samples must agree in them: the weight, and any text."""
    return tuple(sorted(item for item in sample.extras.items() if item[0] == "weight" or isinstance(item[1], str)))


def join(samples: list[Sample]) -> Sample:
    """Samples of one `block_key`, end to end. A sample's number goes to each of its tokens, and 0 where it has none."""
    extras = dict(block_key(samples[0]))
    for name in dict.fromkeys(name for sample in samples for name in sample.extras if name not in extras):
        extras[name] = np.concatenate([np.broadcast_to(one.extras.get(name, False), len(one)) for one in samples])
    input_ids = np.concatenate([sample.input_ids for sample in samples])
    labels = np.concatenate([sample.labels for sample in samples])
    return Sample(input_ids, labels, extras)


class Joiner:
    """Takes texts one after another, and writes blocks of `limit` tokens, each with the place where it starts."""

    def __init__(self, limit: int, write: Callable[[Sample, Place], None]) -> None:
        self._limit = limit
        self._write = write
        self._waiting: list[Sample] = []
        self._length = 0
        self._place = Place("", 0)

    def add(self, sample: Sample, place: Place) -> None:
        if not self._waiting:
            self._place = place
        self._waiting.append(sample)
        self._length += len(sample)
        # At least two tokens are held back, so that the remainder always has a target.
        full = (self._length - 2) // self._limit * self._limit
        if full > 0:
            joined = join(self._waiting)
            for block in cut(joined.take(slice(full)), self._limit):
                self._write(block, self._place)
                self._place = place
            self._waiting = [joined.take(slice(full, None))]
            self._length -= full

    def finish(self) -> None:
        for block in cut(join(self._waiting), self._limit):
            self._write(block, self._place)
