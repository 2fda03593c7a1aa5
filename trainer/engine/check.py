"""Compares two ways of running a micro-batch, gradients included, without holding a second gradient."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn

from trainer.errors import first_line
from trainer.model.network import Network
from trainer.parallel.gradients import ROW, Gradients, local

Pass = Callable[[], Tensor]  # adds a micro-batch's gradient to the parameters, and returns its output
Sketches = dict[str, Tensor]
OUTPUT = "the output"

# Relative error. Two right ways differ by their rounding (0.07 for SmolLM2 in bf16), and a fault by about 1.
TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.04, torch.bfloat16: 0.25}
STEPPED_TOLERANCE = 0.5  # where rounding tips a choice: of an expert, or of an fp8 or 8-bit number
SMALLEST_GROUP = 1e-2  # some gradients are zero by nature, such as a key bias's, and are judged by the others' size


class Inconclusive(Exception):
    """The trusted way gave nothing to compare with: it overflowed, or ran out of memory."""


def tolerance(network: Network) -> float:
    stepped = network.routes or any(hasattr(m, "fp8_weight") or hasattr(m, "SCB") for m in network.model.modules())
    return STEPPED_TOLERANCE if stepped and network.dtype != torch.float32 else TOLERANCES[network.dtype]


def mismatch(network: Network, gradients: Gradients, trusted: Pass, candidate: Pass) -> str | None:
    """What is wrong with the candidate, if anything. The parameters' gradients are overwritten."""
    with awakened(network.model):
        try:
            expected = compute_sketches(network, gradients, trusted)
        except torch.OutOfMemoryError as error:
            raise Inconclusive from error
        try:
            actual = compute_sketches(network, gradients, candidate)
        except RuntimeError as error:
            return f"failed ({first_line(error)})"
    return compare(network, actual, expected)


def compare(network: Network, actual: Sketches, expected: Sketches) -> str | None:
    """Returns an error message if `actual` differs from `expected` by more than the network's tolerance."""
    if not torch.cat(list(expected.values())).isfinite().all():
        raise Inconclusive("the reference is not finite")
    floor = SMALLEST_GROUP * max(
        (sketch.norm().item() for name, sketch in expected.items() if name != OUTPUT), default=0
    )
    errors = {name: _error(actual[name], sketch, 0 if name == OUTPUT else floor) for name, sketch in expected.items()}
    worst = max(errors, key=errors.__getitem__)
    return None if errors[worst] <= tolerance(network) else f"changed {worst} by {errors[worst]:.0%}"


def _error(found: Tensor, expected: Tensor, floor: float) -> float:
    error = (found - expected).norm().item() / max(expected.norm().item(), floor, 1e-30)
    return math.inf if math.isnan(error) else error


def group_of(name: str) -> str:
    """A parameter's name without its layer's number, or PEFT's additions."""
    return re.sub(r"^base_model\.model\.|\.default", "", re.sub(r"\.\d+\.", ".*.", name))


@contextmanager
def awakened(model: nn.Module) -> Iterator[None]:
    """Gives trained matrices of zeros small values. A new adapter's zero half leaves the other without a gradient."""
    matrices = [local(p.detach()) for p in model.parameters() if p.requires_grad and p.ndim > 1]
    awake = torch.stack([matrix.any() for matrix in matrices]).tolist() if matrices else []
    asleep = [matrix for matrix, has_values in zip(matrices, awake, strict=True) if not has_values]
    generator = torch.Generator().manual_seed(0)
    for matrix in asleep:
        matrix.copy_(1e-3 * torch.randn(matrix.shape, generator=generator))
    try:
        yield
    finally:
        for matrix in asleep:
            matrix.zero_()


def fork_rng(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def compute_sketches(network: Network, gradients: Gradients, run: Pass) -> Sketches:
    """Returns the output, and a distance-preserving random projection of each parameter group's gradient."""
    gradients.clear()
    with fork_rng(network.device):  # both ways draw the same dropout masks
        groups = {OUTPUT: [run().float().flatten()]}
    trained = {name: local(p.grad) for name, p in network.model.named_parameters() if p.grad is not None}
    most = max((grad.numel() for grad in trained.values()), default=0) // ROW
    signs = torch.randint(2, (most,), generator=torch.Generator().manual_seed(0)).to(network.device) * 2 - 1
    for name, grad in trained.items():
        rows = grad.numel() // ROW
        whole, rest = grad.flatten().split([rows * ROW, grad.numel() % ROW])
        projected = signs[:rows].to(grad.dtype) @ whole.view(rows, ROW)
        groups.setdefault(f"the gradient of {group_of(name)}", []).extend([projected.float(), rest.float()])
    return {name: torch.cat(parts) for name, parts in groups.items()}
