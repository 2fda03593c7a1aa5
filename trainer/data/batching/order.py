"""Which samples form each step: a function of the seed and the step alone, so a run can continue anywhere."""

import math

import numpy as np

from trainer.data.store.samples import Samples
from trainer.recipe import Recipe


class Order:
    def __init__(self, samples: Samples, recipe: Recipe, group_size: int = 1, default_epochs: float = 1) -> None:
        self.seed = recipe.seed
        self.groups = np.asarray(samples.groups)
        self.parts = np.asarray(samples.parts)
        self.group_size = group_size
        self.size = recipe.batch.samples_per_step * self.group_size
        units = np.bincount(self.parts) // self.group_size
        weights = recipe.data.weights or [1.0] * len(units)
        self.quotas = [max(round(n * w), min(n, 1)) * self.group_size for n, w in zip(units, weights, strict=False)]
        self.steps_per_epoch = math.ceil(sum(self.quotas) / self.size)

        epochs = recipe.train.epochs
        max_steps = recipe.train.max_steps
        if epochs is None and max_steps is None:
            epochs = default_epochs
        by_epochs = epochs and math.ceil(round(epochs * self.steps_per_epoch, 6))
        self.steps = int(min(limit for limit in (by_epochs, max_steps) if limit))
        # The steps that show every sample: one epoch, unless each epoch draws a new share of some source.
        self.covering_steps = self.steps if recipe.data.weights else min(self.steps, self.steps_per_epoch)
        self._epoch = -1
        self._shuffled = np.empty(0, np.int64)

    def indices(self, step: int) -> list[int]:
        """The samples of a step, counted from 1. An epoch's last step may be short."""
        epoch, offset = divmod(step - 1, self.steps_per_epoch)
        if self._epoch != epoch:
            self._epoch = epoch
            self._shuffled = self._shuffle(epoch)
        return self._shuffled[offset * self.size : (offset + 1) * self.size].tolist()

    def _shuffle(self, epoch: int) -> np.ndarray:
        random = np.random.default_rng([self.seed, epoch])
        drawn = []
        keys = []
        for part, quota in enumerate(self.quotas):
            members = np.flatnonzero(self.parts == part)
            group = np.unique(self.groups[members], return_inverse=True)[1]
            for taken in range(0, quota, max(len(members), 1)):
                # A group's samples draw one key, so a stable sort leaves them side by side.
                key = random.random(len(members))[group]
                kept = np.sort(np.argsort(random.random(len(members))[group], kind="stable")[: quota - taken])
                drawn.append(members[kept])
                keys.append(key[kept])
        return np.concatenate(drawn)[np.argsort(np.concatenate(keys), kind="stable")]
