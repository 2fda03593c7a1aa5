"""Exact fp32 master weights, held as the rounded weights that the model computes with and what rounding left over."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.parallel.gradients import local
from trainer.parallel.place import REMAINDER_DTYPES, first_index
from trainer.rounding import chunk_elements, indices, offsets_at, rounded_by


@dataclass(frozen=True)
class Split:
    """This rank's part of a master weight.

    On the bf16 grid the remainder is the master's low 16 bits, as int16. On the fp16 grid, whose subnormal numbers
    leave more bits over, it is the difference, in fp32.
    """

    weight: Tensor  # flat; its values lie on the grid, though its dtype may be fp32
    remainder: Tensor  # flat
    start: int  # the index of the first element in the whole parameter

    @classmethod
    def of(cls, parameter: Tensor, grid: torch.dtype) -> "Split":
        weight = local(parameter.detach()).view(-1)
        return cls(weight, torch.zeros_like(weight, dtype=REMAINDER_DTYPES[grid]), first_index(parameter))

    def part(self, span: slice) -> "Split":
        return Split(self.weight[span], self.remainder[span], self.start + span.start)

    def indices(self) -> Tensor:
        return indices(self.start, len(self.weight), self.weight.device)

    def master(self) -> Tensor:
        master = torch.empty_like(self.weight, dtype=torch.float32)
        for span in spans(self.weight):
            part = self.part(span)
            master[span] = joined(part.weight, part.remainder, offsets_at(part.indices()))
        return master

    def assign(self, master: Tensor) -> None:
        """From a flat tensor on any device."""
        for span in spans(self.weight):
            part = self.part(span)
            values = master[span].to(self.weight.device, torch.float32)
            weight, remainder = split(values, self.remainder.dtype, offsets_at(part.indices()))
            part.weight.copy_(weight)
            part.remainder.copy_(remainder)


def spans(flat: Tensor) -> list[slice]:
    size = chunk_elements(flat.device)
    return [slice(first, min(first + size, len(flat))) for first in range(0, len(flat), size)]


def split(master: Tensor, remainder_dtype: torch.dtype, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The rounded weight and the remainder."""
    if remainder_dtype == torch.int16:
        return rounded_by(master, torch.bfloat16, offsets), master.view(torch.int32).short()
    weight = rounded_by(master, torch.float16, offsets)
    return weight, master - weight


def joined(weight: Tensor, remainder: Tensor, offsets: Tensor) -> Tensor:
    if remainder.dtype != torch.int16:
        return weight + remainder
    low = remainder.int().bitwise_and_(0xFFFF)
    carry = (low + offsets).bitwise_and_(0x10000)
    carry.masked_fill_(weight == 0, 0)  # a weight that a user has zeroed would turn into NaN
    return low.sub_(carry).add_(weight.float().view(torch.int32)).view(torch.float32)
