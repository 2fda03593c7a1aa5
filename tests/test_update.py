"""From gradient to weights: schedule, clipping, precision and steps that must not land."""

import copy
import math

import exact
import pytest
import tiny
import torch
from exact import build, records

from trainer import OptimConfig, Trainer, UserError
from trainer.optim.update import rate


@pytest.mark.parametrize(
    ("schedule", "warmup", "rates"),
    [
        ("linear", 2, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("constant", 0.5, [1 / 3, 2 / 3, 1, 1, 1, 1]),
        ("cosine", 0, [1, 0.75, 0.25]),
    ],
)
def test_schedules(schedule, warmup, rates):
    config = OptimConfig(schedule=schedule, warmup=warmup)
    assert [rate(config, step + 1, len(rates)) for step in range(len(rates))] == pytest.approx(rates)


def test_a_run_equals_a_plain_loop(tmp_path):
    model, data = build(), records()
    settings = {"optim__lr": 1e-3, "optim__max_grad_norm": 0.5, "optim__weight_decay": 0.3, "optim__warmup": 0}
    trainer = exact.ready(tmp_path, model, data, train__epochs=2, batch__samples_per_step=4, **settings)
    groups = [{"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": 0.3 * (n - 1)} for n in (1, 2)]
    optimizer = torch.optim.AdamW(groups, 1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=4)
    for step in range(1, 5):
        optimizer.zero_grad()
        torch.cat([exact.losses(model, data[n]) for n in trainer.order.indices(step)]).mean().backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        schedule.step()
        assert trainer.train_step()["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict(), atol=2e-5, rtol=0)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.06), ("fp16", 0.01)])
def test_half_precision_gradients(tmp_path, precision, tolerance, lora):
    model, data = build(lora=lora), records()
    trainer = exact.ready(tmp_path, model, data, model__precision=precision)
    if precision == "fp16":
        trainer.update.loss_scale = 2.0**26  # overflows, so the step runs again at smaller scales
    exact.assert_matches(
        (trainer.train_step(), exact.gradients(trainer.model)), exact.reference(model, data), tolerance
    )
    assert trainer.update.loss_scale < 2.0**26 and trainer.engine.network.packed


def test_fp8_stays_close(tmp_path):
    model, data = build(lora=True), records()
    found = exact.step(tmp_path, model, data, model__precision="fp8", model__lora__rank=4)
    exact.assert_matches(found, exact.reference(model, data), 0.35)
    assert found[0]["loss"] != exact.step(tmp_path, model, data, model__precision="bf16")[0]["loss"]


def everything(trainer):
    masters = [split.master() for split in trainer.update.splits.values()]
    return copy.deepcopy((trainer.model.state_dict(), trainer.optimizer.state_dict()["state"], masters))


class Poisoned(Trainer):
    bad = (2,)

    def token_loss(self, logits, targets):
        return super().token_loss(logits, targets) * (math.nan if self.step in self.bad else 1)


def test_an_infinite_loss_in_fp16_runs_once_and_leaves_the_scale(tmp_path):
    calls = []

    class Infinite(Trainer):
        def token_loss(self, logits, targets):
            calls.append(self.step)
            return super().token_loss(logits, targets) * (math.inf if self.step == 2 else 1)

    model, data = build(), records()
    trainer = exact.ready(tmp_path, model, data, Infinite, model__precision="fp16", train__max_steps=3)
    trainer.train_step()
    scale = trainer.update.loss_scale
    assert trainer.train_step()["loss"] == math.inf
    assert trainer.update.loss_scale == scale > 1000
    exact.assert_matches((trainer.train_step(), exact.gradients(trainer.model)), exact.reference(model, data), 0.01)
    assert calls.count(2) == calls.count(3)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_non_finite_step_never_reaches_the_weights(tmp_path, precision):
    settings = {"optim__lr": 1e-2, "train__max_steps": 20, "model__precision": precision}
    trainer = exact.ready(tmp_path, build().bfloat16(), records(), Poisoned, **settings)
    trainer.train_step()
    before = everything(trainer)
    assert math.isnan(trainer.train_step()["loss"])
    torch.testing.assert_close(everything(trainer), before, atol=0, rtol=0)
    assert math.isfinite(trainer.train_step()["loss"])
    trainer.bad = range(99)
    with pytest.raises(UserError, match="10 such steps in a row"):
        for _ in range(10):
            trainer.train_step()


def test_fused_sgd_can_skip_its_first_step(tmp_path):
    class Sgd(Poisoned):
        bad = (1,)

        def build_optimizer(self):
            return torch.optim.SGD(self.model.parameters(), 0.0, momentum=0.9, fused=True)

    trainer = exact.ready(tmp_path, build(), records(), Sgd, train__max_steps=3)
    trainer.train_step()
    trainer.train_step()
    for weight in trainer.model.parameters():
        assert torch.equal(trainer.optimizer.state[weight]["momentum_buffer"], weight.grad)


@pytest.mark.parametrize(
    "settings", [{"model__quantize": "4bit"}, {"model__quantize": "8bit"}, {"optim__bits": 8}], ids=str
)
def test_quantised_training_learns(tmp_path, settings):
    pytest.importorskip("bitsandbytes")
    name, data = tiny.save(tmp_path / "model", hidden_size=64, intermediate_size=128), records()
    common = {"model__name": name, "model__lora__rank": 32, "optim__lr": 1e-2, "train__max_steps": 8}
    trainer = Trainer(exact.recipe(tmp_path, data, **common, **settings))
    trainer.set_up()
    losses = [trainer.train_step()["loss"] for _ in range(8)]
    assert losses[0] == pytest.approx(exact.reference(build(hidden_size=64, intermediate_size=128), data)[0], rel=0.02)
    assert losses[-1] < 0.7 * losses[0] and trainer.engine.network.packed
    held = [*trainer.model.parameters(), *(t for state in trainer.optimizer.state.values() for t in state.values())]
    assert any(getattr(tensor, "dtype", None) in (torch.uint8, torch.int8) for tensor in held)
