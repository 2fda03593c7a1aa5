"""What the ranks add up in a step. It stays on the device until all of the step's work is queued."""

from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Totals:
    """Views of one tensor, which takes one collective and one copy to the host."""

    whole: Tensor
    loss: Tensor  # only to tell whether it is finite
    balance_loss: Tensor
    target_tokens: Tensor
    computed_tokens: Tensor
    padding_tokens: Tensor
    out_of_memory: Tensor  # ranks
    stale_graphs: Tensor  # ranks
    grad_norm: Tensor
    unchecked: Tensor  # [turns] ranks that ran newly compiled code
    losses: Tensor  # [samples] each one's summed token loss

    @classmethod
    def zeros(cls, turns: int, samples: int, device: torch.device) -> Self:
        return cls._of(torch.zeros(cls._scalars() + turns + samples, dtype=torch.float64, device=device), turns)

    @classmethod
    def _scalars(cls) -> int:
        return len(fields(cls)) - len(("whole", "unchecked", "losses"))

    @classmethod
    def _of(cls, whole: Tensor, turns: int) -> Self:
        scalars, unchecked, losses = whole.tensor_split([cls._scalars(), cls._scalars() + turns])
        return cls(whole, *scalars, unchecked, losses)  # type: ignore[call-arg]

    def on_host(self) -> Self:
        return self._of(self.whole.cpu(), len(self.unchecked))

    @property
    def void(self) -> Tensor:
        """Whether the gradient must not be used, and the step must run again."""
        return self.out_of_memory + self.stale_graphs + self.unchecked.sum() > 0
