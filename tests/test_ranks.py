"""How ranks join, stop and leave."""

import os
import subprocess
import sys
from pathlib import Path

import exact
import numpy as np
import pytest
import tiny
import torch
from accelerate import Accelerator
from ranks import on_ranks

from trainer import Trainer, private
from trainer.parallel.mesh import connect


def trainer_for(folder, kind=Trainer, **settings):
    folder.mkdir(exist_ok=True)
    return kind(exact.recipe(folder, exact.records(), train__max_steps=4, **settings), exact.build(), tiny.tokenizer())


class StopsAtOnce(Trainer):
    def on_train_start(self, steps):
        if self.mesh.rank == 1:
            self.stop()


class ReturnsNumPy(Trainer):
    def on_step_end(self, metrics):
        return np.float64(self.step * self.mesh.rank) >= 2


def last_steps(folder):
    steps = []
    for kind in (StopsAtOnce, ReturnsNumPy):
        trainer = trainer_for(folder / kind.__name__, kind)
        trainer.train()
        steps.append(trainer.step)
    return steps


def test_one_rank_stops_all(tmp_path):
    assert on_ranks(2, last_steps, tmp_path) == [[0, 2], [0, 2]]


def after_an_accelerator(folder, options):
    del os.environ["ACCELERATE_USE_CPU"]
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    theirs = Accelerator(**options)
    trainer = trainer_for(folder)
    trainer.set_up()
    return trainer.mesh.rank, theirs.process_index, trainer.train_step()["loss"]


@pytest.mark.parametrize("options", [{}, {"cpu": True, "mixed_precision": "bf16"}], ids=str)
def test_beside_a_users_own_accelerator(tmp_path, options):
    loss = pytest.approx(exact.reference(exact.build(), exact.records())[0], rel=1e-5)
    assert on_ranks(2, after_an_accelerator, tmp_path, options) == [(0, 0, loss), (1, 1, loss)]


def test_a_driver_that_is_too_old_is_named(monkeypatch, capsys):
    def too_old():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11080).")

    monkeypatch.delenv("ACCELERATE_USE_CPU")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", too_old)
    for cards in (0, 1):
        monkeypatch.setattr(torch.cuda, "device_count", lambda cards=cards: cards)
        private.forget_accelerator()
        assert connect().device.type == "cpu"
        assert ("too old" in capsys.readouterr().err) == bool(cards)


def test_finished_ranks_exit_with_zero_and_a_failing_one_does_not_hang():
    done = subprocess.run([sys.executable, Path(__file__).with_name("exits.py"), "3"], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["finished [0, 0]"] * 3 + ["failed 1"], done.stderr


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp8"])
def test_the_accelerator_leaves_precision_and_compiling_to_the_engine(monkeypatch, precision):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", precision)
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "INDUCTOR")
    private.forget_accelerator()
    accelerator = connect()
    assert accelerator.mixed_precision == "no" and accelerator.state.dynamo_plugin.backend == "NO"
    assert os.environ["ACCELERATE_MIXED_PRECISION"] == precision
