"""Chooses between `fused` and `plain`. The fused kernels must first give the plain results on this very device."""

from dataclasses import replace
from functools import cache
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from trainer.console import say
from trainer.errors import first_line
from trainer.optim import plain
from trainer.optim.masters import Split
from trainer.optim.plain import Settings, Slot
from trainer.parallel.mesh import mesh_of
from trainer.rounding import rounded

# Triton compiles one variant for sizes that divide by 16, and one for the others.
CHECKED_SIZES = (4096, 2500)


def kernels_on(grid: torch.dtype, device: torch.device) -> ModuleType:
    return kernels_for(device) if grid == torch.bfloat16 else plain


@cache
def kernels_for(device: torch.device) -> ModuleType:
    """All ranks choose alike: the two differ in the last bit, and replicas would drift apart."""
    if device.type != "cuda":
        return plain
    if problem := next(filter(None, mesh_of(device).all_gather(fused_problem(device))), None):
        say(f"The fused optimizer kernel {problem}, so training goes on with a slower one.")
        return plain
    return import_module("trainer.optim.fused")


def fused_problem(device: torch.device) -> str | None:
    try:
        fused = import_module("trainer.optim.fused")  # some platforms have no Triton
        for size in CHECKED_SIZES:
            if not _rounds_right(fused, size, device):
                return "rounded wrongly"
            found = _after_steps(fused, size, device)
            expected = _after_steps(plain, size, device)
            if not all(torch.allclose(a, b, rtol=1e-4, atol=1e-7) for a, b in zip(found, expected, strict=True)):
                return "gave wrong weights"
    except Exception as error:  # Triton and the C compiler that it calls raise all kinds
        return f"failed ({first_line(error)})"
    return None


def _random(size: int, seed: int, device: torch.device) -> Tensor:
    return (0.05 * torch.randn(size, generator=torch.Generator().manual_seed(seed))).to(device)


def _rounds_right(kernels: ModuleType, size: int, device: torch.device) -> bool:
    master = _random(size, 0, device)
    split = replace(Split.of(master.clone(), torch.bfloat16), start=2**31 - size // 2)
    kernels.reround([split])
    if not torch.equal(split.weight, rounded(master, torch.bfloat16, split.start).float()):
        return False
    kernels.unround([split])
    return torch.equal(split.weight, master)


def _after_steps(kernels: ModuleType, size: int, device: torch.device) -> list[Tensor]:
    """The masters and moments after two steps and a skipped one. A wrongly rounded weight joins to a wrong master."""
    split = replace(Split.of(_random(size, 0, device).bfloat16(), torch.bfloat16), start=size)
    exp_avg = torch.zeros(size, device=device)
    exp_avg_sq = torch.zeros(size, device=device)
    for step, skipped in enumerate((False, False, True)):
        settings = Settings(
            lr=1e-2,
            beta1=0.8,
            beta2=0.9,
            eps=1e-3,
            weight_decay=0.5,
            steps_done=torch.tensor(float(step), device=device),
            grad_scale=torch.tensor(0.3, device=device),
            found_inf=torch.tensor(float(skipped), device=device),
        )
        kernels.adamw([split], [Slot(_random(size, step + 1, device).bfloat16(), exp_avg, exp_avg_sq)], settings)
    return [split.master(), exp_avg, exp_avg_sq]
