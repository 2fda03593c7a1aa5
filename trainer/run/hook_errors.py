"""Raises an exception from one rank's hook on all ranks, so that all of them can save their shards."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.engine.objective import Objective
from trainer.errors import UserError
from trainer.parallel.mesh import Mesh


class HookErrors:
    """All ranks call all methods. On a single rank, exceptions propagate unchanged."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._has_wrapped_loss = False
        self._is_deferring = False
        self._deferred_error: BaseException | None = None

    @contextmanager
    def synchronize(self, hook_name: str) -> Iterator[None]:
        """Around a hook that runs between steps."""
        try:
            yield
        except BaseException:
            if self._mesh.size > 1:
                # Matches `mesh.any` below. It is not awaited: the other ranks may be blocked inside the hook.
                dist.all_reduce(torch.tensor(1, device=self._mesh.device), async_op=True)
            raise
        self._raise_if_any_rank_failed(hook_name, has_failed=False)

    def wrap_losses(self, objective: Objective) -> Objective:
        """Returns `objective` with losses that take part in `defer_loss_errors`."""
        if self._mesh.size == 1:
            return objective
        self._has_wrapped_loss = True
        return replace(
            objective,
            token_loss=self._wrap_loss(objective.token_loss, 1),
            sample_loss=objective.sample_loss and self._wrap_loss(objective.sample_loss, objective.group_size),
        )

    def _wrap_loss(self, compute_loss: Callable[..., Any], group_size: int) -> Callable[..., Any]:
        @wraps(compute_loss)
        def compute_loss_or_nan(inputs: Tensor, *arguments: Any, **extras: Any) -> Any:
            try:
                return compute_loss(inputs, *arguments, **extras)
            except (Exception, SystemExit) as error:
                if not self._is_deferring or isinstance(error, torch.OutOfMemoryError):  # the engine retries those
                    raise
                self._deferred_error = self._deferred_error or error
                return (inputs[:, 0] if inputs.ndim > 1 else inputs[::group_size]) * math.nan

        return compute_loss_or_nan

    @contextmanager
    def defer_loss_errors(self) -> Iterator[None]:
        """In the block, a loss that raises returns NaN, and its exception is raised at the end.

        Its rank thus completes every collective, and no rank updates its weights.
        """
        self._is_deferring = True
        self._deferred_error = None
        try:
            yield
        finally:
            self._is_deferring = False
        if self._has_wrapped_loss:
            self._raise_if_any_rank_failed("The loss", has_failed=self._deferred_error is not None)

    def _raise_if_any_rank_failed(self, hook_name: str, has_failed: bool) -> None:
        if self._mesh.any(has_failed):
            error, self._deferred_error = self._deferred_error, None
            raise error or UserError(f"{hook_name} raised an exception on another rank. See that rank's traceback.")
