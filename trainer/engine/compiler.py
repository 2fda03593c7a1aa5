"""`torch.compile` for any shape, which the engine can switch off and can tell has made new code."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from trainer import private
from trainer.errors import first_line

Function = Callable[..., Any]
RECOMPILES = 24  # window or not, shared prefixes or not, and so on; past this, eager
COMPILE_SECONDS = 15  # for each distinct layer, and for the loss, with an empty cache
SAVED_FRACTION = 0.3  # of an eager step's time


def is_compilation_profitable(layers: Sequence[nn.Module], step_seconds: Sequence[float], steps_left: int) -> bool:
    """Weighs the time saved in `steps_left` steps against the time to compile.

    `step_seconds` are those of the first eager steps. The first one's excess is spent on graphs and checks, which
    compiled code needs again.
    """
    usual_seconds = median(step_seconds[1:])
    function_count = 1 + len({tuple(map(type, layer.modules())) for layer in layers})
    cost = COMPILE_SECONDS * function_count + step_seconds[0] - usual_seconds
    return SAVED_FRACTION * usual_seconds * steps_left > cost


class Compiler:
    """Code that fails to compile runs eagerly, so that ranks never fall out of step. `problem` then says why."""

    def __init__(self) -> None:
        self.compilations = 0
        self.problem: str | None = None
        self._active = False
        private.allow_recompiles(RECOMPILES)

    def __call__(self, function: Function) -> Function:
        """Compiled inside `active`, and as it is elsewhere: in evaluation, prefill and users' hooks."""
        compiled = torch.compile(function, backend=self._backend, dynamic=True)

        def either(*inputs: Any, **keywords: Any) -> Any:
            return (compiled if self._active else function)(*inputs, **keywords)

        return either

    @contextmanager
    def active(self, active: bool = True) -> Iterator[None]:
        self._active = active
        try:
            yield
        finally:
            self._active = False

    def _backend(self, graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Function:
        compiled: Function = graph.forward
        try:
            if not self.problem:
                compiled = private.compile_with_inductor(graph, inputs)
        except Exception as error:
            if private.is_dynamo_signal(error):
                raise
            self.problem = f"failed ({first_line(error)})"
        self.compilations += 1
        return compiled
