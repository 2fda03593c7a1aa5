"""An exception or a signal saves every completed step, and the resumed run equals the uninterrupted one."""

import json
import multiprocessing
import os
import random
import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from ranks import on_ranks
from runs import (
    Crash,
    assert_same_run,
    changed,
    chats,
    checkpoints,
    curve,
    elsewhere,
    make_recipe,
    steps_trained,
    train,
    weights,
)

from trainer import Trainer, UserError
from trainer.checkpoint.format import REPLACED_SUFFIX
from trainer.run import rendezvous, signals

pytestmark = pytest.mark.usefixtures("without_plots")


class FaultyTrainer(Trainer):
    """Calls `fault` where `trigger` maps the location to the step, on `faulty_ranks`."""

    trigger = None
    faulty_ranks = range(1)

    def fault(self):
        raise Crash

    def inject(self, location):
        if self.trigger == {location: self.step} and self.mesh.rank in self.faulty_ranks:
            self.fault()

    def train_step(self):
        self.inject("before_step")
        metrics = super().train_step()
        self.inject("after_update")
        return metrics

    def token_loss(self, logits, targets):
        self.inject("training_loss" if torch.is_grad_enabled() else "evaluation_loss")
        return super().token_loss(logits, targets)

    def on_step_end(self, metrics):
        self.inject("on_step_end")


def build_faulty_trainer(recipe, location, step):
    trainer = FaultyTrainer(recipe)
    trainer.trigger = {location: step}
    return trainer


@pytest.fixture(scope="module")
def reference_recipe(tmp_path_factory):
    """An uninterrupted run of 3 steps that evaluates after steps 2 and 3, and saves only at the end."""
    directory = tmp_path_factory.mktemp("reference")
    settings = {"train__epochs": 1, "train__eval_every": 2, "checkpoint__every": None, "checkpoint__keep_best": False}
    recipe = make_recipe(directory, data__eval_path=chats(directory / "eval.jsonl", 2, 20), **settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PACKTUNE_CACHE", str(directory / "cache"))
        patch.setenv("ACCELERATE_USE_CPU", "true")
        patch.setattr("trainer.report.page.svg", lambda *_: "")
        return train(recipe).recipe


@pytest.fixture
def recipe(reference_recipe, tmp_path):
    return changed(reference_recipe, output_dir=str(tmp_path / "run"))


def assert_resumes_exactly(recipe, reference_recipe, saved_step, tolerance=0.0):
    assert checkpoints(recipe) == [f"step-{saved_step:08d}"]
    resumed = train(recipe, FaultyTrainer)
    assert resumed.step == 3
    assert_same_run(recipe, reference_recipe, tolerance)
    torch.testing.assert_close(curve(recipe, "eval_loss"), curve(reference_recipe, "eval_loss"), rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("location", "step", "saved_step"), [("training_loss", 2, 1), ("on_step_end", 2, 2), ("evaluation_loss", 3, 3)]
)
def test_hook_exception_saves_completed_steps(recipe, reference_recipe, location, step, saved_step):
    with pytest.raises(Crash):
        build_faulty_trainer(recipe, location, step).train()
    assert_resumes_exactly(recipe, reference_recipe, saved_step)
    last_loss = curve(reference_recipe, "eval_loss")[-1][1]
    assert f"loss {last_loss:.4g}" in Path(recipe.output_dir, "final/README.md").read_text()


def test_exception_after_the_update_saves_that_step(recipe, reference_recipe):
    with pytest.raises(Crash):
        build_faulty_trainer(recipe, "after_update", 2).train()
    assert checkpoints(recipe) == ["step-00000002"]
    # The state that a kill leaves while a checkpoint is being replaced
    saved = Path(recipe.output_dir, "checkpoints/step-00000002")
    saved.rename(saved.with_suffix(REPLACED_SUFFIX))
    assert steps_trained(recipe, FaultyTrainer) == [3]
    torch.testing.assert_close(weights(recipe), weights(reference_recipe), rtol=0, atol=0)


def test_partial_optimizer_step_is_not_saved(recipe):
    class PartialUpdate(Trainer):
        def build_optimizer(self):
            optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
            optimizer.register_step_post_hook(lambda *_: 1 / (2 - self.step) and None)
            return optimizer

    with pytest.raises(ZeroDivisionError):
        train(recipe, PartialUpdate)
    assert not list(Path(recipe.output_dir).glob("checkpoints/*"))


def fail_on_second_rank(cases):
    error_types = []
    for recipe, location, step in cases:
        trainer = build_faulty_trainer(recipe, location, step)
        trainer.faulty_ranks = [1]
        with pytest.raises((Crash, UserError)) as raised:
            trainer.train()
        error_types.append(raised.type)
    return error_types


def test_hook_exception_on_one_fsdp_rank_saves_all_shards(recipe, reference_recipe):
    sharded = changed(recipe, parallel__sharding="fsdp")
    cases = [(sharded, "training_loss", 2), (changed(sharded, checkpoint__keep=1), "on_step_end", 2)]
    assert on_ranks(2, fail_on_second_rank, cases) == [[UserError] * 2, [Crash] * 2]
    assert_resumes_exactly(recipe, reference_recipe, 2, tolerance=2e-4)


def fail_outside_hooks(recipe):
    """Rank 0 stands in for a rank that is blocked in a collective: it never reaches the rendezvous."""
    rendezvous.ARRIVAL_TIMEOUT = timedelta(seconds=0.1)
    trainer = build_faulty_trainer(recipe, "before_step", 1)
    trainer.faulty_ranks = [0, 1]
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        if trainer.mesh.rank == 0:
            patch.setattr("trainer.run.run.Run._save_after_error", lambda self: None)
        trainer.train()


def test_failed_ddp_rank_saves_alone(recipe, reference_recipe):
    on_ranks(2, fail_outside_hooks, changed(recipe, parallel__sharding="ddp"))
    assert_resumes_exactly(recipe, reference_recipe, 1, tolerance=2e-4)


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGHUP])
def test_scheduler_signal_saves_before_a_due_evaluation(recipe, reference_recipe, number):
    trainer = build_faulty_trainer(recipe, "on_step_end", 2)
    trainer.fault = lambda: os.kill(os.getpid(), number)
    previous_handler = signal.signal(number, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit) as raised:
            trainer.train()
        assert (raised.value.code, signal.getsignal(number)) == (128 + number, signal.SIG_DFL)
    finally:
        signal.signal(number, previous_handler)
    assert [step for step, _ in curve(recipe, "eval_loss")] == [0]
    assert_resumes_exactly(recipe, reference_recipe, 2)


def test_ignored_sighup_stays_ignored():
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    handlers = signals.Signals()
    try:
        handlers.catch()
        os.kill(os.getpid(), signal.SIGHUP)
        assert not handlers.received
    finally:
        handlers.release()
        signal.signal(signal.SIGHUP, previous_handler)


def test_sigterm_abandons_a_long_step(recipe, reference_recipe, monkeypatch):
    monkeypatch.setattr(signals, "INTERRUPT_DELAY_SECONDS", 0.01)
    trainer = build_faulty_trainer(recipe, "training_loss", 2)
    trainer.fault = lambda: os.kill(os.getpid(), signal.SIGTERM) or time.sleep(30)
    with pytest.raises(SystemExit, match="143"):
        trainer.train()
    assert_resumes_exactly(recipe, reference_recipe, 1)


def test_forked_child_has_default_signal_handling():
    handlers = signals.Signals()
    handlers.catch()
    try:
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[10])
        child.start()
        child.terminate()
        child.join()
    finally:
        handlers.release()
    assert child.exitcode == -signal.SIGTERM


class RandomReward(Trainer):
    failing_steps = range(0)

    def score(self, answer, record):
        if self.step in self.failing_steps:
            raise Crash
        return random.random() + float(torch.rand(()))


def test_random_reward_resumes_exactly_after_it_raised(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text("".join(json.dumps({"prompt": f"What is {index}"}) + "\n" for index in range(3)))
    settings = {"grpo__answers": 2, "generate__max_tokens": 2, "batch__samples_per_step": 1, "train__epochs": 1}
    recipe = make_recipe(tmp_path, task="grpo", data__path=str(path), **settings)
    recipe = changed(recipe, checkpoint__every=None)
    trainer = RandomReward(recipe)
    trainer.failing_steps = [3]
    with pytest.raises(Crash):
        trainer.train()
    assert steps_trained(recipe, RandomReward) == [3]
    reference_recipe = train(elsewhere(recipe), RandomReward).recipe
    assert curve(recipe, "reward") == curve(reference_recipe, "reward")
    assert_same_run(recipe, reference_recipe)
