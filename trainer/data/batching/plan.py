"""Which of a step's samples go into which micro-batch. The plan changes speed and memory, never the result."""

import bisect
import heapq
from collections.abc import Sequence

from trainer.batch import Sample
from trainer.data.batching import prefixes
from trainer.data.batching.collate import Collator

KEYS_PER_TOKEN = 8  # a shared prefix's keys are gathered once for each sample, so they need a bound of their own

Assignment = list[list[int]]  # for each micro-batch, the indices of what it holds


def plan_step(
    samples: Sequence[Sample],
    collator: Collator,
    tokens: int,
    ranks: int = 1,
    group_size: int = 1,
    max_keys: float | None = None,
) -> Assignment:
    """Indices into `samples` for each micro-batch of at most `tokens` positions; rank r runs `plan[r::ranks]`.

    Each run of `group_size` samples is a unit that stays whole. A unit over the limit gets a micro-batch to itself.
    The plan's length is a multiple of `ranks`, so its last entries may be empty. `max_keys` bounds the keys that a
    micro-batch gathers for shared prefixes; by default it is `KEYS_PER_TOKEN * tokens`.
    """
    units = [samples[start : start + group_size] for start in range(0, len(samples), group_size)]
    if collator.packs:
        multiple = collator.pad_to_multiple_of or 1
        tokens = max(tokens // multiple, 1) * multiple
        shared = _share(units, tokens, ranks, max_keys or KEYS_PER_TOKEN * tokens) if collator.share_prefixes else None
        plan = shared or pack([sum(map(len, unit)) for unit in units], tokens, ranks)
    else:
        plan = stack([collator.row_length(max(map(len, unit))) * group_size for unit in units], tokens, ranks)
    plan = [[unit * group_size + n for unit in batch for n in range(group_size)] for batch in plan if batch]
    return plan + [[] for _ in range(-len(plan) % ranks)]


def pack(lengths: Sequence[int], tokens: int, ranks: int) -> Assignment:
    """As few, evenly loaded rows as fit."""
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    tight: Assignment = []
    rooms: list[tuple[int, int]] = []  # each row's free tokens and its number, fullest first
    for index in longest_first:
        fitting = bisect.bisect_left(rooms, (lengths[index], 0))
        if fitting < len(rooms):
            room, row = rooms.pop(fitting)
        else:
            room = tokens
            row = len(tight)
            tight.append([])
        tight[row].append(index)
        bisect.insort(rooms, (room - lengths[index], row))

    even: Assignment = [[] for _ in range(len(tight) + -len(tight) % ranks)]
    loads = [(0, row) for row in range(len(even))]
    for index in longest_first:
        load, row = loads[0]
        if load and load + lengths[index] > tokens:
            return tight
        even[row].append(index)
        heapq.heapreplace(loads, (load + lengths[index], row))
    return even


def stack(widths: Sequence[int], tokens: int, ranks: int) -> Assignment:
    """Padded rows, similar lengths together."""
    plan: Assignment = []
    most = -(-len(widths) // ranks)
    for index in sorted(range(len(widths)), key=lambda index: -widths[index]):
        if not plan or len(plan[-1]) >= min(most, tokens // widths[plan[-1][0]]):
            plan.append([])
        plan[-1].append(index)
    return plan


def cut(
    sizes: Sequence[int], shared: Sequence[int], keys: Sequence[int], tokens: int, ranks: int, max_keys: float
) -> Assignment:
    """Cuts a walk of the prefix tree into as few, even runs as fit. A run's first unit pays for its prefix."""

    def runs(limit: int) -> Assignment:
        plan: Assignment = []
        load = gathered = 0
        for index, size in enumerate(sizes):
            load += size - shared[index]
            gathered += keys[index]
            if not plan or load > limit or gathered > max_keys:
                plan.append([])
                load = size
                gathered = keys[index]
            plan[-1].append(index)
        return plan

    count = len(runs(tokens))
    count += -count % ranks
    return runs(bisect.bisect_left(range(tokens), True, key=lambda limit: len(runs(limit)) <= count))


def _share(units: Sequence[Sequence[Sample]], tokens: int, ranks: int, max_keys: float) -> Assignment | None:
    order, shared = prefixes.walk([unit[0] for unit in units])
    keys = [sum(map(len, units[index])) for index in order]
    inner = [sum(prefixes.common_prefix(units[index][0], other) for other in units[index][1:]) for index in order]
    if not prefixes.pays(sum(shared) + sum(inner), [sample for unit in units for sample in unit]):
        return None
    sizes = [whole - saved for whole, saved in zip(keys, inner, strict=True)]
    return [[order[n] for n in run] for run in cut(sizes, shared, keys, tokens, ranks, max_keys)]
