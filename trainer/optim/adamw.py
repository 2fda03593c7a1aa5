"""The default optimizers, and AdamW for bf16 weights that loses no update."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from trainer.model.quantize import need_bitsandbytes
from trainer.optim import plain
from trainer.optim.kernels import kernels_for, kernels_on
from trainer.optim.masters import Split
from trainer.optim.plain import Settings, Slot
from trainer.parallel.gradients import local
from trainer.recipe import OptimConfig
from trainer.rounding import chunk_elements

EPS = 1e-8


def default_optimizer(
    model: nn.Module, config: OptimConfig, units: Mapping[str, float] | None = None
) -> torch.optim.Optimizer:
    """A parameter named in `units` takes the steps that it would take if it were stored divided by its unit."""
    named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    units = {name: unit for name, unit in (units or {}).items() if name in named and unit != 1}
    trained = [parameter for name, parameter in named.items() if name not in units]
    groups: list[dict[str, Any]] = []
    for sharded in (True, False):  # under FSDP towers stay whole, and one fused call cannot take both kinds
        alike = [parameter for parameter in trained if isinstance(parameter, DTensor) == sharded]
        groups.append({"params": [p for p in alike if p.ndim > 1], "weight_decay": config.weight_decay})
        groups.append({"params": [p for p in alike if p.ndim <= 1], "weight_decay": 0.0})
    groups = [group for group in groups if group["params"]]
    assert config.lr is not None  # the task has set its default
    for name, unit in units.items():
        decay = config.weight_decay / unit if named[name].ndim > 1 else 0.0
        groups.append({"params": [named[name]], "lr": config.lr * unit, "eps": EPS / unit, "weight_decay": decay})
    settings: dict[str, Any] = {"lr": config.lr, "betas": config.betas}
    if config.bits == 8:
        need_bitsandbytes("optim.bits 8")
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(groups, **settings)
    if any(parameter.dtype == torch.bfloat16 for parameter in named.values()):
        return SplitAdamW(groups, **settings)
    return torch.optim.AdamW(groups, fused=True, **settings)


def temporary_bytes(optimizer: torch.optim.Optimizer, grids: Mapping[Tensor, torch.dtype] | None = None) -> int:
    """The most that a step needs beside the optimizer's state. `grids` are those of `Update`."""
    grids = dict(grids or {})
    if isinstance(optimizer, SplitAdamW):
        grids |= dict.fromkeys(optimizer.splits, torch.bfloat16)
    chunked = [local(p.detach()) for p, grid in grids.items() if kernels_on(grid, p.device) is plain]
    needs = [0]
    if chunked:
        elements = sum(weight.numel() for weight in chunked)
        needs.append(plain.CHUNK_BYTES * min(elements, chunk_elements(chunked[0].device)))
    for group in optimizer.param_groups:
        # Torch's `foreach` form, its default on a GPU, makes a temporary for every weight of a group at once.
        if "foreach" in group and not group.get("fused"):
            needs.append(sum(local(parameter.detach()).nbytes for parameter in group["params"]))
    return max(needs)


class SplitAdamW(torch.optim.Optimizer):
    """AdamW in fp32, on weights that the model holds in bf16.

    A bf16 number is the high half of an fp32 one. The low half is kept here, so the exact master weight costs two
    bytes more and no copy is ever cast. As torch's fused optimizers do, `step` divides the gradients by the device
    tensor `grad_scale`, does nothing if `found_inf` is 1, and never makes the host wait.
    """

    _step_supports_amp_scaling = True

    def __init__(self, groups: list[dict[str, Any]], lr: float, betas: tuple[float, float]) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": EPS, "weight_decay": 0.0, "fused": True})
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        self.device = parameters[0].device
        self.kernels = kernels_for(self.device)
        self.splits = {p: Split.of(p, torch.bfloat16) for p in parameters if p.dtype == torch.bfloat16}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        grad_scale = getattr(self, "grad_scale", torch.ones((), device=self.device))
        found_inf = getattr(self, "found_inf", torch.zeros((), device=self.device))
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            settings = Settings(
                lr=group["lr"],
                beta1=beta1,
                beta2=beta2,
                eps=group["eps"],
                weight_decay=group["weight_decay"],
                steps_done=self._steps_done(group["params"]),
                grad_scale=grad_scale,
                found_inf=found_inf,
            )
            halves = [parameter for parameter in group["params"] if parameter in self.splits]
            self.kernels.adamw([self.splits[p] for p in halves], [self._slot(p) for p in halves], settings)
            if others := [parameter for parameter in group["params"] if parameter not in self.splits]:
                plain.fp32_adamw([_flat(p) for p in others], [self._slot(p) for p in others], settings)
            settings.steps_done.add_(1 - found_inf)

    def _steps_done(self, parameters: list[Tensor]) -> Tensor:
        """One count for a whole group, which each parameter's state names as torch's AdamW does."""
        count = self.state[parameters[0]].get("step", torch.zeros((), device=self.device))
        for parameter in parameters:
            self.state[parameter]["step"] = count
        return count

    def _slot(self, parameter: Tensor) -> Slot:
        state = self.state[parameter]
        if "exp_avg" not in state:
            state["exp_avg"] = torch.zeros_like(parameter, dtype=torch.float32)
            state["exp_avg_sq"] = torch.zeros_like(parameter, dtype=torch.float32)
        assert parameter.grad is not None
        return Slot(_flat(parameter.grad), _flat(state["exp_avg"]), _flat(state["exp_avg_sq"]))


def _flat(tensor: Tensor) -> Tensor:
    return local(tensor).view(-1)
