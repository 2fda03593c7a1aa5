"""`verify`: one real step in the run's own layout, against each sample alone through the stock model."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

from trainer.batch import Sample, Step
from trainer.commands import stock_step
from trainer.commands.stock_step import Result, StockStep
from trainer.engine.check import SMALLEST_GROUP, awakened, group_of
from trainer.loop import Trainer
from trainer.parallel.mesh import Mesh

# Relative errors. How far rounding moves a half-precision gradient depends on the model, so that is measured.
LOSS_TOLERANCES = {torch.float32: 2e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
LEAST_TOLERANCES = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
NOISE_FACTOR = 2.5
MOST_TOLERANCE = 0.5  # a leak or a lost shard gives up to 1, however noisy the model
PRODUCT_TOLERANCE = 0.06  # of one 8-bit product; fp8's rounding of both factors gives 0.04


@dataclass(frozen=True)
class Row:
    name: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def verify(trainer: Trainer) -> bool:
    """Prints the errors, and says whether all are within their tolerances."""
    # The balance loss depends on the layout by nature, so the comparison leaves it out.
    trainer.recipe = replace(trainer.recipe, model=replace(trainer.recipe.model, balance_loss=0.0))
    trainer.set_up(steps=1)
    trainer.on_train_start(range(1, 2))
    engine = trainer.engine
    mesh = trainer.mesh
    dtype = engine.network.dtype
    step = trainer.draw(1)
    if trainer.recipe.model.compile == "auto" and mesh.device.type == "cuda":
        engine.enable_compilation()  # as a long run would
    trainer.model.eval()  # dropout masks depend on the layout

    rows = []
    with awakened(trainer.model):
        with engine:
            found = _in_layout(trainer, step)
            # 8-bit products are as far from exact ones as a fault is, so they are judged apart from the layout.
            if coarse := stock_step.coarse_layers(trainer.model):
                rows.append(Row("worst 8-bit product", _worst_product(coarse, dtype), PRODUCT_TOLERANCE))
                as_trained = found
                with stock_step.exact_products(coarse):
                    engine.follow(engine.plan)  # CUDA graphs would replay the other products
                    found = _in_layout(trainer, step)
                rows.append(Row("gradient with 8-bit products", _whole_error(as_trained, found, mesh), MOST_TOLERANCE))
        reference = StockStep(engine, step, trainer.update.loss_scale, found.sample_losses)
        expected = reference.run()
        tolerance = LEAST_TOLERANCES[dtype]
        if dtype != torch.float32:
            noise = max(_gradient_errors(reference.run(jittered=True), expected, mesh).values())
            tolerance = min(max(tolerance, NOISE_FACTOR * noise), MOST_TOLERANCE)

    loss_error = abs(found.loss - expected.loss) / max(abs(expected.loss), 1e-30)
    rows.append(Row("loss", loss_error, LOSS_TOLERANCES[dtype]))
    if found.sample_losses is not None and expected.sample_losses is not None:
        error = _relative_error(found.sample_losses, expected.sample_losses)
        rows.append(Row("log-probabilities", error, LOSS_TOLERANCES[dtype]))
    rows += [Row(group, error, tolerance) for group, error in _gradient_errors(found, expected, mesh).items()]
    passed = not mesh.any(not all(row.passed for row in rows))
    if mesh.rank == 0:
        table = Table("", "relative error", "tolerance", "", box=None)
        for row in rows:
            table.add_row(row.name, f"{row.error:.1e}", f"{row.tolerance:.1e}", "ok" if row.passed else "FAILED")
        output = Console(markup=False, highlight=False, width=120)
        output.print(f"Loss {found.loss:.6f} in this layout, {expected.loss:.6f} with each sample alone.", table)
        output.print("Verified." if passed else "Not verified.")
    return passed


def _in_layout(trainer: Trainer, step: Step) -> Result:
    engine = trainer.engine
    objective = engine.objective
    sample_losses = None

    def noting(log_probs: Tensor, samples: Sequence[Sample]) -> Any:
        nonlocal sample_losses
        assert objective.sample_loss
        sample_losses = -log_probs.detach()  # the last call is for the whole step's metrics
        return objective.sample_loss(log_probs, samples)

    if objective.sample_loss:
        engine.objective = replace(objective, sample_loss=noting)
    outcome = engine.forward_backward(step, trainer.update.loss_scale)
    while trainer.update.overflowed(outcome.metrics["loss"], outcome.grad_norm):
        outcome = engine.forward_backward(step, trainer.update.loss_scale)
    engine.objective = objective
    return Result.of(trainer.model, outcome.metrics["loss"], sample_losses, trainer.update.loss_scale)


def _worst_product(layers: list[nn.Linear], dtype: torch.dtype) -> float:
    """Each layer's output and input gradient on random states, against plain products."""
    generator = torch.Generator().manual_seed(0)
    errors = []
    for layer in layers:
        device = layer.weight.device
        states = torch.randn(32, layer.in_features, generator=generator).to(device, dtype).requires_grad_()
        grad = torch.randn(32, layer.out_features, generator=generator).to(device, dtype)
        found = layer(states)
        with stock_step.exact_products([layer]):
            expected = layer(states)
        (found_grad,) = torch.autograd.grad(found, states, grad)
        (expected_grad,) = torch.autograd.grad(expected, states, grad)
        errors += [_relative_error(found, expected), _relative_error(found_grad, expected_grad)]
    return torch.tensor(errors).max().item()  # unlike Python's, this maximum keeps a NaN


def _relative_error(found: Tensor, expected: Tensor) -> float:
    return ((found.double() - expected).norm() / expected.double().norm().clamp(min=1e-30)).item()


def _norms(found: Result, expected: Result, mesh: Mesh) -> tuple[dict[str, float], dict[str, float]]:
    """For each group of parameters, over all ranks: the norms of the difference, and of the expected gradient."""
    squares: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64, device=mesh.device))
    for name, gradient in expected.gradients.items():
        wanted = gradient.float() / expected.loss_scale
        difference = found.gradients[name].float() / found.loss_scale - wanted
        pair = torch.stack([difference.square().sum(), wanted.square().sum()])
        squares[group_of(name)] += pair.to(mesh.device)
    differences = {}
    sizes = {}
    for group, pair in squares.items():
        differences[group], sizes[group] = mesh.all_reduce_sum(pair).sqrt().tolist()
    return differences, sizes


def _gradient_errors(found: Result, expected: Result, mesh: Mesh) -> dict[str, float]:
    differences, sizes = _norms(found, expected, mesh)
    floor = max(SMALLEST_GROUP * max(sizes.values()), 1e-30)
    return {group: differences[group] / max(size, floor) for group, size in sizes.items()}


def _whole_error(found: Result, expected: Result, mesh: Mesh) -> float:
    differences, sizes = _norms(found, expected, mesh)
    return math.hypot(*differences.values()) / max(math.hypot(*sizes.values()), 1e-30)
