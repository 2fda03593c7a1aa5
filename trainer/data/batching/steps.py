"""The source of a run's steps."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import numpy as np

from trainer.batch import Sample, Step
from trainer.data.batching.order import Order
from trainer.data.store.samples import Samples


class Steps:
    """Every rank draws the whole step, and weights its targets before any of it runs. That makes layout free."""

    def __init__(self, samples: Samples, order: Order, weigh: Callable[[Sequence[Sample]], np.ndarray]) -> None:
        self._samples = samples
        self._order = order
        self._weigh = weigh
        # The engine lays out the following step early, and knows it again by its identity.
        self.draw = lru_cache(maxsize=2)(self._draw)

    def __len__(self) -> int:
        return self._order.steps

    def __iter__(self) -> Iterator[Step]:
        return map(self._draw, range(1, len(self) + 1))

    def _draw(self, number: int) -> Step:
        """Steps count from 1."""
        samples = [self._samples[index] for index in self._order.indices(number)]
        return Step(samples, self._weigh(samples))
