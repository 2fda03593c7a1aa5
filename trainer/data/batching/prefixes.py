"""Finding the prefixes that samples share.

In sorted order, a sample's longest common prefix with any earlier sample is the one with its neighbour. So the
sorted list is already a depth-first walk of the prefix tree, and no tree needs building.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from trainer.batch import Sample, distinct_ids

SHORTEST_PREFIX = 16
LEAST_SAVING = 0.03  # below this share of the tokens, gathering keys costs about what sharing saves


def _ids(sample: Sample) -> np.ndarray:
    return distinct_ids(sample.input_ids, sample.pictures)


def common_prefix(first: Sample, second: Sample) -> int:
    """The tokens that are worth sharing."""
    length = min(len(first), len(second))
    differs = np.flatnonzero(_ids(first)[:length] != _ids(second)[:length])
    common = int(differs[0]) if len(differs) else length
    return common if common >= SHORTEST_PREFIX else 0


def walk(samples: Sequence[Sample]) -> tuple[list[int], list[int]]:
    """The samples' indices in tree order, and the tokens that each shares with the one before it."""
    order = sorted(range(len(samples)), key=lambda index: _ids(samples[index]).astype(np.int64).tobytes())
    shared = [common_prefix(samples[before], samples[index]) for before, index in pairwise(order)]
    return order, [0, *shared] if order else []


def pays(saved: int, samples: Sequence[Sample]) -> bool:
    return saved > LEAST_SAVING * sum(map(len, samples))
