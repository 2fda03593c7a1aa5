"""The memory plan, and what happens when it is wrong."""

import json
import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import exact
import pytest
import torch
from exact import assert_matches, build, records, reference
from ranks import on_ranks

from trainer import Trainer, UserError
from trainer.engine import measure
from trainer.engine.memory import GIB, Load, Pace, Plan, Sizes
from trainer.engine.planner import Planner

PACE = Pace(layer=1e-6, recomputation=0.33, head=3e-6, launches=2.5e-3, ridge=512)


def planner(gib, tokens=32768, least=32768, host=64, **changes):
    sizes = Sizes(
        limit=gib * GIB,
        host=host * GIB,
        resident=2 * GIB,
        update=0,
        layers=16,
        layer=90_000,
        casts=0,
        matrix=0,
        mlp=50_000,
        state=4096,
        logits=2e6,
        head=0,
    )
    return Planner(sizes, PACE, [Load(tokens, tokens / 2, sample=200)], **{"most": tokens, "least": least} | changes)


def test_a_long_sample_gets_the_least_recomputation_that_fits():
    plans = [planner(gib).fastest() for gib in (200, 40, 20, 7.8, 5.5)]
    assert plans[0].recomputed == 0 < plans[1].recomputed < plans[2].recomputed < 16
    assert [(plan.tiled, plan.offloaded) for plan in plans[2:]] == [(False, False), (True, False), (True, True)]
    assert planner(200, recompute=True).fastest().recomputed == 16


def test_recomputing_beats_micro_batches_that_wait_for_the_host():
    cramped = planner(2.9, tokens=6400, least=200)
    assert not Plan(1000, chunk=64).fits(cramped.sizes)
    plan = cramped.fastest()
    assert plan.tokens >= 2000 and plan.recomputed > 8


def test_one_long_sample_does_not_enlarge_every_micro_batch(tmp_path):
    trainer = exact.ready(tmp_path, build(max_position_embeddings=4096), records([3000] + [300] * 9))
    laid_out = trainer.engine.layout(trainer.steps.draw(1), trainer.engine.plan)
    tokens = sorted(part.computed_tokens for part in laid_out.micro_batches)
    assert tokens[-1] == 3000
    assert tokens[-2] <= 2048  # the other samples together have 2,700


@pytest.mark.parametrize("seed", range(8))
def test_no_plan_that_fits_is_much_faster(seed):
    draw = random.Random(seed)
    chooser = planner(draw.uniform(4, 40), tokens=draw.randint(4000, 30000), least=draw.randint(100, 4000))
    chosen = chooser.fastest()
    assert chosen.fits(chooser.sizes)
    for _ in range(300):
        other = Plan(draw.randint(chooser.least, chooser.most), draw.randint(0, 16), chunk=draw.randint(64, 4000))
        if other.fits(chooser.sizes):
            seconds = [plan.seconds(chooser.sizes, PACE, chooser.loads) for plan in (chosen, other)]
            assert seconds[0] < 1.1 * seconds[1]


def test_the_optimizer_is_planned():
    roomy = planner(40, tokens=4000, least=200)
    assert replace(roomy, sizes=replace(roomy.sizes, update=39 * GIB)).fastest() is None


@pytest.mark.parametrize(
    ("tokens", "step_count", "setting", "expected"),
    [(500, 100, "auto", True), (500, 5, "auto", False), (8000, 100, "auto", False), (8000, 5, True, True)],
)
def test_graphs_are_planned_where_they_save_more_than_their_capture(tokens, step_count, setting, expected):
    chooser = replace(planner(40, tokens, least=200, cuda_graphs=setting), pace=replace(PACE, step_count=step_count))
    assert chooser.fastest().graphed == expected


def test_elementwise_results_are_recomputed_only_to_fit():
    def plan_for(gib):
        chooser = planner(gib, tokens=4000, least=4000)
        return replace(chooser, sizes=replace(chooser.sizes, elementwise=40_000)).fastest()

    assert not plan_for(40).lean
    assert plan_for(7).lean


@pytest.mark.parametrize(
    ("chooser", "cure"),
    [
        (planner(3), r"2 devices with .* parallel.sequence 2, or batch.max_length \d+"),
        (planner(20, recompute=False), r"model\.activation_checkpointing auto"),
        (planner(5.5, host=1), r"4\.0 GiB of free host memory"),
    ],
)
def test_when_nothing_fits_the_error_has_a_cure(chooser, cure):
    assert chooser.fastest() is None
    with pytest.raises(UserError, match=cure):
        raise chooser.no_fit(ranks=1, sequence=1, sharded=False)


def test_a_limit_below_the_weights(tmp_path):
    with pytest.raises(UserError, match=r"Weights and optimizer alone .* devices with parallel\.sharding fsdp"):
        exact.ready(tmp_path, build(), records(), model__memory_limit_gib=1e-4)


def test_only_the_chosen_experts_take_time():
    model = build("mixtral", num_local_experts=8, num_experts_per_tok=2)
    experts = model.model.layers[0].mlp.experts
    assert measure.active_weights(experts.parameters(), model.config) == 2 * 3 * 32 * 48


def peak_bytes(work):
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max().item()


def long_run(folder, mib):
    model = build(hidden_size=64, intermediate_size=256, num_hidden_layers=6, max_position_embeddings=2048)
    return exact.ready(folder, model, records([1500]), model__memory_limit_gib=mib / 1024, train__epochs=3)


@pytest.mark.parametrize("mib", [200, 40, 29, 21])
def test_a_step_stays_within_its_plan(tmp_path, mib):
    trainer = long_run(tmp_path, mib)
    plan = trainer.engine.plan
    sizes = trainer.engine.planner.sizes
    trainer.train_step()
    assert (plan.recomputed > 0) == (mib < 200) and plan.tiled == (mib == 21)
    assert 0.7 * plan.bytes(sizes) < sizes.resident + peak_bytes(trainer.train_step) <= plan.bytes(sizes)


def test_recomputing_elementwise_results_saves_memory_and_changes_no_bit(tmp_path):
    engine = (trainer := long_run(tmp_path, 200)).engine
    peaks = []
    found = []
    for lean in (True, False):
        engine.follow(replace(engine.plan, lean=lean))
        peaks.append(peak_bytes(lambda: engine.forward_backward(trainer.steps.draw(1))))
        found.append([parameter.grad.clone() for parameter in trainer.model.parameters()])
    assert peaks[0] < 0.7 * peaks[1]
    assert all(map(torch.equal, *found))


class Cramped(Trainer):
    """The last rank has room for 41 tokens."""

    def build_model(self):
        def limit(_, inputs):
            if self.step and self.mesh.rank == self.mesh.size - 1 and inputs[0].shape[1] > self.room:
                raise torch.OutOfMemoryError

        self.model.model.norm.register_forward_pre_hook(limit)
        return self.model

    room = 41


def cramped(folder):
    assert_matches(exact.step(folder, build(), records(), Cramped), reference(build(), records()))
    with pytest.raises(UserError, match=r"Out of memory with .* layers recomputed"):
        exact.step(folder, build(), records(), type("Full", (Cramped,), {"room": 0}))
    return True


def test_running_out_of_memory_leads_to_a_thriftier_plan(tmp_path):
    assert cramped(tmp_path) and all(on_ranks(2, cramped, tmp_path))


def sharded(folder, limit):
    trainer = exact.ready(folder, build(num_hidden_layers=24), records([8]), model__memory_limit_gib=limit / 1024)
    return trainer.engine.network.sharded


def test_a_model_too_large_to_copy_is_sharded(tmp_path):
    assert on_ranks(2, sharded, tmp_path, 5) == [True, True]
    assert on_ranks(2, sharded, tmp_path, 45) == [False, False]


@pytest.mark.skipif(sys.platform != "linux", reason="the dry run needs Linux")
def test_the_cuda_path_keeps_its_plan_and_waits_only_once():
    command = [sys.executable, Path(__file__).parents[1] / "benchmarks" / "dry_run.py", "--json", "tiny", "tiny-t4"]
    command.append("tiny-graphs")
    environment = {name: value for name, value in os.environ.items() if name != "ACCELERATE_USE_CPU"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    results = list(map(json.loads, done.stdout.splitlines()))
    assert [(len(result["syncs"]), result["attention_calls"]) for result in results] == [(1, 1)] * 3
