"""From a step's gradient to new weights: schedule, clipping, loss scaling and the optimizer."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import ModuleType

import torch
from torch import Tensor

from trainer import private
from trainer.console import say
from trainer.optim.adamw import SplitAdamW
from trainer.optim.kernels import kernels_on
from trainer.optim.masters import Split
from trainer.optim.several import members
from trainer.parallel.gradients import Gradients
from trainer.recipe import OptimConfig, require

MOST_SKIPPED = 10
FIRST_SCALE = 2.0**16
GROWTH_STEPS = 200
MIN_TRANSITION_STEPS = 10


def rate(config: OptimConfig, step: int, steps: int, extensions: Sequence[Sequence[int]] = ()) -> float:
    """The share of the peak rate at a step counted from 1. No step is wasted on a rate of zero.

    Args:
        extensions: For each time that the run grew, the step that it had reached and its step count until then. After
            the last one, the rate moves gradually from its value at that step to the longer run's schedule.
    """
    warmup = math.ceil(round(config.warmup * steps, 6) if config.warmup < 1 else config.warmup)
    if step <= warmup:
        factor = step / warmup
    else:
        done = (step - warmup - 1) / (steps - warmup)
        factor = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.schedule]
    if not extensions:
        return factor
    start_step, previous_steps = extensions[-1]
    transition_steps = min(max(warmup, MIN_TRANSITION_STEPS), steps - start_step)
    previous_weight = max(1 - (step - start_step) / transition_steps, 0)
    return factor + previous_weight * (rate(config, start_step, previous_steps, extensions[:-1]) - factor)


class Update:
    """For each step: `begin`, then `apply` and `overflowed` until that is false, then `end`.

    `grids` names the fp32 parameters whose values are kept on a half-precision grid, and that grid.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        gradients: Gradients,
        config: OptimConfig,
        steps: int,
        fp16: bool,
        grids: Mapping[Tensor, torch.dtype],
        extensions: Sequence[Sequence[int]] = (),
    ) -> None:
        self.optimizer = optimizer
        self.gradients = gradients
        self.config = config
        self.steps = steps
        self.extensions = extensions
        self.fp16 = fp16
        self.is_applying = False  # stays true after an exception in the optimizer, which leaves partial updates
        self._step = 0
        self._applied_norm: Tensor | None = None
        self.peaks = [group["lr"] for group in optimizer.param_groups]
        self.loss_scale = FIRST_SCALE if fp16 else 1.0  # keeps small fp16 gradients from vanishing
        self.skipped = 0  # steps in a row
        self._scale_before = self.loss_scale
        self.splits: dict[Tensor, Split] = dict(optimizer.splits) if isinstance(optimizer, SplitAdamW) else {}
        self._rounded: dict[ModuleType, list[Split]] = {}
        for parameter, grid in grids.items():
            self.splits[parameter] = Split.of(parameter, grid)
            kernels = kernels_on(grid, parameter.device)
            self._rounded.setdefault(kernels, []).append(self.splits[parameter])
        for kernels, splits in self._rounded.items():
            kernels.reround(splits)  # fp16 weights are not yet on the bf16 grid

    def begin(self, step: int) -> float:
        """Sets the learning rates, and returns the first group's."""
        self._scale_before = self.loss_scale
        self._step = step
        self._applied_norm = None
        for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=True):
            group["lr"] = peak * rate(self.config, step, self.steps, self.extensions)
        return float(self.optimizer.param_groups[0]["lr"])

    def apply(self, scaled_norm: Tensor) -> None:
        """Changes nothing unless the norm is finite. With fused optimizers, the host does not wait to learn that."""
        limit = self.config.max_grad_norm or math.inf
        divisor = ((scaled_norm / self.loss_scale + 1e-6) / limit).clamp(min=1) * self.loss_scale
        optimizers = members(self.optimizer)
        self.is_applying = True
        if all(map(_can_skip_on_device, optimizers)):
            with self._exact_weights():
                for optimizer in optimizers:
                    _step_on_device(optimizer, divisor.float(), (~scaled_norm.isfinite()).float())
        elif scaled_norm.isfinite():
            self.gradients.scale(1 / float(divisor))
            with self._exact_weights():
                self.optimizer.step()
        self._applied_norm = scaled_norm
        self.is_applying = False

    def has_applied(self, step: int) -> bool:
        """Whether `step` is the latest step, and has changed the weights."""
        return step == self._step and self._applied_norm is not None and bool(self._applied_norm.isfinite())

    @contextmanager
    def _exact_weights(self) -> Iterator[None]:
        """fp32 parameters hold their master weights only while an optimizer works on them."""
        for kernels, splits in self._rounded.items():
            kernels.unround(splits)
        try:
            yield
        finally:
            for kernels, splits in self._rounded.items():
                kernels.reround(splits)

    def overflowed(self, loss: float, scaled_norm: float) -> bool:
        """Whether to run the step again, with a smaller loss scale. No scale cures a loss that is not finite."""
        if math.isfinite(scaled_norm) or not math.isfinite(loss) or self.loss_scale <= 1:
            return False
        self.loss_scale /= 2
        return True

    def end(self, step: int, loss: float, scaled_norm: float) -> float:
        """Returns the norm of the unscaled gradient."""
        norm = scaled_norm / self.loss_scale
        if math.isfinite(loss + norm):
            self.skipped = 0
        else:
            self.skipped += 1
            self.loss_scale = self._scale_before  # it was not the cause
            say(f"Step {step} has a non-finite loss or gradient, and leaves the weights as they were.")
            cure = "Use model.precision bf16 or fp32, check a loss of your own, or lower optim.lr in a new output_dir."
            require(self.skipped < min(MOST_SKIPPED, max(self.steps, 2)), f"{self.skipped} such steps in a row. {cure}")
        if self.fp16 and step % GROWTH_STEPS == 0:
            self.loss_scale *= 2
        return norm


def _can_skip_on_device(optimizer: torch.optim.Optimizer) -> bool:
    # Fused SGD leaves its momentum uninitialised if it skips its first step, so only Adam is trusted with that one.
    begun = isinstance(optimizer, torch.optim.Adam | SplitAdamW) or bool(getattr(optimizer, "state", None))
    return begun and private.scales_on_device(optimizer)


def _step_on_device(optimizer: torch.optim.Optimizer, grad_scale: Tensor, found_inf: Tensor) -> None:
    optimizer.grad_scale = grad_scale  # type: ignore[attr-defined]
    optimizer.found_inf = found_inf  # type: ignore[attr-defined]
    try:
        optimizer.step()
    finally:
        del optimizer.grad_scale, optimizer.found_inf  # type: ignore[attr-defined]
