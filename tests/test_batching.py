"""Order, plan and collator, without a model."""

from types import SimpleNamespace

import exact
import numpy as np
import pytest
import torch

from trainer import Collator, Recipe, Sample
from trainer.data.batching.collate import one_row
from trainer.data.batching.order import Order
from trainer.data.batching.plan import pack, plan_step


def samples(data):
    return [Sample(**record) for record in data]


def chat_lengths(seed, count):
    return np.clip(np.random.default_rng(seed).lognormal(np.log(350), 0.9, count), 16, 4096).astype(int).tolist()


def test_pad_to_max_keeps_short_samples_and_truncates_long_ones():
    short, long = Sample([5, 6, 0], [-100, 6, 0]), Sample([1, 2, 3, 4, 5, 6, 0], [-100, -100, -100, 4, 5, 6, 0])
    batch = Collator("pad_to_max", 5, pad_token_id=0)([short, long])
    assert batch.input_ids.tolist() == [[5, 6, 0, 0, 0], [1, 2, 3, 4, 5]]
    assert batch.attention_mask.tolist() == [[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]]
    assert batch.labels.tolist() == [[-100, 6, 0, -100, -100], [-100, -100, -100, 4, 5]]
    assert batch.weights.tolist() == [0.25, 0.25]


def test_a_pack_gives_each_sample_its_own_positions():
    batch = Collator(pad_to_multiple_of=8, pad_token_id=9)([{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}])
    assert batch.input_ids.tolist() == [[1, 2, 3, 4, 5, 9, 9, 9]]
    assert batch.position_ids.tolist() == [[0, 1, 2, 0, 1, 0, 0, 0]]
    assert batch.segments.query_bounds.tolist() == [0, 3, 5, 8]
    assert (batch.targets.positions.tolist(), batch.targets.tokens.tolist()) == ([0, 1, 3], [2, 3, 5])


def contexts(batch):
    """What each use of a target sees, read from the segments alone."""
    segments, ids, seen = batch.segments, batch.input_ids.flatten(), {}
    keys = torch.arange(len(ids)) if segments.gather is None else segments.gather
    queries, bounds = segments.query_bounds.tolist(), segments.key_bounds.tolist()
    assert (queries[-1], bounds[-1]) == (len(ids), len(keys))
    for begin, end, first, last in zip(queries, queries[1:], bounds, bounds[1:], strict=False):
        assert end - begin <= segments.longest_query and last - first <= segments.longest_key
        seen |= {n: ids[keys[first : last - (end - 1 - n)]].tolist() for n in range(begin, end)}
    targets = batch.targets
    uses = zip(targets.samples.tolist(), targets.uses.tolist(), strict=True)
    return sorted((n, seen[int(targets.positions[use])], int(targets.tokens[use])) for n, use in uses)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("mode", ["pack", "pad_to_max", "pad_to_longest"])
def test_every_target_sees_exactly_its_samples_past(seed, mode):
    data = exact.tree(seed)
    wanted = [
        (n, record["input_ids"][:at], label)
        for n, record in enumerate(data)
        for at, label in enumerate(record["labels"])
        if at and label != -100
    ]
    batch = Collator(mode, 200, pad_to_multiple_of=seed % 7 or None, share_prefixes=seed % 2 == 0)(data)
    assert contexts(batch) == contexts(one_row(batch, 5)) == sorted(wanted)


def test_a_shared_target_runs_once_with_the_sum_of_its_weights():
    ids = list(range(20))
    batch = Collator(share_prefixes=True)(
        [{"input_ids": ids}, {"input_ids": ids}, {"input_ids": [*ids[:19], 7]}], [1, 2, 4]
    )
    assert batch.input_ids.numel() == 21
    assert sorted(batch.targets.weigh(batch.weights).tolist()) == [3, 4] + [7] * 18


@pytest.mark.parametrize("seed", range(30))
def test_a_plan_holds_each_sample_once_within_the_limit(seed):
    random = np.random.default_rng(seed)
    ranks, together, tokens = int(random.integers(1, 5)), int(random.integers(1, 3)), int(random.integers(30, 400))
    data = samples(exact.tree(seed, 12))
    collator = Collator(["pack", "pad_to_longest", "pad_to_max"][seed % 3], 200, share_prefixes=seed % 2 == 0)
    plan = plan_step(data, collator, tokens, ranks, together)
    assert sorted(n for batch in plan for n in batch) == list(range(12))
    assert len(plan) % ranks == 0
    for batch in plan:
        assert all(n - n % together in batch for n in batch)
        assert len(batch) <= together or collator([data[n] for n in batch]).input_ids.numel() <= tokens


@pytest.mark.parametrize("seed", range(10))
def test_packs_are_few_and_even(seed):
    lengths = chat_lengths(seed, 64)
    loads = [sum(lengths[n] for n in row) for row in pack(lengths, 8192, 1)]
    assert len(loads) == -(-sum(lengths) // 8192)
    assert max(loads) <= 8192 and max(loads) - min(loads) < 0.05 * max(loads)


def test_related_samples_go_into_the_same_micro_batch():
    families = [list(range(start, start + 50)) for start in (0, 100, 200)]
    data = [Sample([*families[n % 3], n], [*families[n % 3], n]) for n in range(12)]
    plan = plan_step(data, Collator(share_prefixes=True), 60)
    assert sorted({n % 3 for n in batch}.pop() for batch in plan) == [0, 1, 2]


def order(groups, parts=None, **settings):
    known = SimpleNamespace(groups=np.array(groups), parts=np.array(parts or [0] * len(groups)))
    return Order(known, exact.changed(Recipe(), batch__samples_per_step=4, **settings))


def epoch(order, number):
    steps = range(number * order.steps_per_epoch + 1, (number + 1) * order.steps_per_epoch + 1)
    return [index for step in steps for index in order.indices(step)]


def test_each_epoch_is_a_new_seeded_shuffle_that_keeps_groups_together():
    groups = [0, 1, 1, 1, 2, 3, 4, 4, 5, 6, 7]
    first, second = epoch(order(groups), 0), epoch(order(groups), 1)
    assert sorted(first) == sorted(second) == list(range(11))
    assert second != first == epoch(order(groups), 0) != epoch(order(groups, seed=1), 0)
    assert first[first.index(1) :][:3] == [1, 2, 3]


def test_weights_repeat_or_thin_a_source():
    mixed = order(range(12), [0] * 4 + [1] * 8, data__weights=(2.5, 0.5))
    counts = np.bincount(epoch(mixed, 0), minlength=12)
    assert sorted(counts[:4]) == [2, 2, 3, 3] and sorted(counts[4:]) == [0] * 4 + [1] * 4
    assert {n for number in range(9) for n in epoch(mixed, number)} == set(range(12))


@pytest.mark.parametrize(
    ("epochs", "max_steps", "steps"), [(None, None, 3), (2, None, 6), (0.5, None, 2), (None, 7, 7), (1, 7, 3)]
)
def test_length_of_a_run(epochs, max_steps, steps):
    assert order(range(10), train__epochs=epochs, train__max_steps=max_steps).steps == steps


def test_planning_compares_each_sample_with_few_rows():
    class Counted(int):
        comparisons = 0

        def __le__(self, other):
            Counted.comparisons += 1
            return int(self) <= other

        def __gt__(self, other):
            Counted.comparisons += 1
            return int(self) > other

    lengths = [Counted(n) for n in np.random.default_rng(0).integers(20, 400, 20_000)]
    rows = pack(lengths, 1024, 1)
    assert 0 < Counted.comparisons < 30 * len(lengths) and len(rows) < 1.02 * sum(lengths) / 1024
