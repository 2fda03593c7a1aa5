"""Whatever `build_optimizer` returns follows the schedule, and resumes exactly."""

from pathlib import Path

import pytest
import tiny
import torch
import torch.distributed as dist
from ranks import on_ranks
from runs import changed, crash, elsewhere, make_recipe, train

from trainer import Trainer, UserError
from trainer.checkpoint.format import newest_whole


def muon_and_adamw(model):
    hidden = [weight for name, weight in model.named_parameters() if "proj" in name]
    others = [weight for name, weight in model.named_parameters() if "proj" not in name]
    return [torch.optim.Muon(hidden, 2e-2), torch.optim.AdamW(others, 1e-2)]


class Wrapper:
    """As people write them: it lists its optimizers' groups once, and has state of its own."""

    def __init__(self, optimizers):
        self.optimizers = optimizers
        self.param_groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self.count = 0

    def step(self):
        self.count += 1
        for optimizer in self.optimizers[: 1 + self.count % 3]:
            optimizer.step()

    def state_dict(self):
        return {"count": self.count, "inner": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state):
        self.count = state["count"]
        for optimizer, own in zip(self.optimizers, state["inner"], strict=True):
            optimizer.load_state_dict(own)


class Divided(torch.optim.Optimizer):
    """Each rank keeps the momentum of some weights only, as distributed Muon does."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for index, weight in enumerate(group["params"]):
            if index % 2 == dist.get_rank():
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                weight -= group["lr"] * momentum.lerp_(weight.grad, 0.3)
            dist.broadcast(weight.data, index % 2)


def with_optimizer(build):
    return type("Own", (Trainer,), {"build_optimizer": lambda self: build(self.model)})


Listed = with_optimizer(muon_and_adamw)
Wrapped = with_optimizer(lambda model: Wrapper(muon_and_adamw(model)))


def check_resume(recipe, kind):
    unbroken = train(elsewhere(recipe), kind)
    crash(recipe, 4, kind)
    resumed = train(recipe, kind)
    found, wanted = (newest_whole(Path(run.recipe.output_dir, "checkpoints")) for run in (resumed, unbroken))
    torch.testing.assert_close(found.pieces, wanted.pieces, rtol=0, atol=0)


def bf16_recipe(folder, **settings):
    tiny.model().bfloat16().save_pretrained(folder / "model")
    tiny.tokenizer().save_pretrained(folder / "model")
    return make_recipe(folder, str(folder / "model"), **{"model__precision": "bf16"} | settings)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (Listed, {}),
        (Wrapped, {}),
        (Trainer, {}),
        (Trainer, {"optim__bits": 8}),
        (Trainer, {"model__precision": "fp16"}),
    ],
)
def test_it_resumes_exactly(tmp_path, kind, settings):
    if "optim__bits" in settings:
        pytest.importorskip("bitsandbytes")
    check_resume(bf16_recipe(tmp_path, **settings), kind)


def resume_on_two_ranks(recipe):
    cases = [(Trainer, "fsdp"), (Wrapped, "fsdp"), (with_optimizer(lambda model: Divided(model.parameters())), "ddp")]
    for number, (kind, sharding) in enumerate(cases):
        folder = f"{recipe.output_dir}/{number}/run"
        check_resume(changed(recipe, output_dir=folder, parallel__sharding=sharding), kind)


def test_it_resumes_exactly_on_two_ranks(tmp_path):
    on_ranks(2, resume_on_two_ranks, bf16_recipe(tmp_path))


def test_several_optimizers_equal_a_plain_loop(tmp_path):
    trainer = Listed(make_recipe(tmp_path, optim__warmup=0, optim__max_grad_norm=0))
    trainer.set_up()
    model = tiny.model()
    optimizers = muon_and_adamw(model)
    schedules = [torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=6) for optimizer in optimizers]
    for _ in range(3):
        trainer.train_step()
        for weight, ours in zip(model.parameters(), trainer.model.parameters(), strict=True):
            weight.grad = ours.grad.clone()
        for stepper in (*optimizers, *schedules):
            stepper.step()
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())


def with_scheduler(model):
    optimizer = torch.optim.SGD(model.parameters())
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda model: [], "empty list"),
        (lambda model: None, "NoneType"),
        (with_scheduler, "StepLR.*optim.schedule"),
        (lambda model: [torch.optim.SGD(model.parameters()) for _ in range(2)], "update it twice"),
    ],
)
def test_a_mistake_is_named(tmp_path, build, message):
    with pytest.raises(UserError, match=message):
        with_optimizer(build)(make_recipe(tmp_path)).train()
