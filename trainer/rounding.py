"""The one rule by which fp32 weights become half precision: in training, in exports and in merges.

A pretrained weight lies on the half-precision grid, and a short run moves it by less than half a step of that grid,
so rounding to nearest would put it back. Here each element has a fixed offset, uniform over one step, which is added
before the low bits are cut. Rounding is then unbiased, as stochastic rounding is, but it repeats and needs no state.
"""

from typing import Any

import torch
from torch import Tensor

HALF_DTYPES = (torch.bfloat16, torch.float16)
INDEX_MASK = 2**30 - 1  # indices wrap around, to stay in int32
# Any large odd numbers would do, but other ones would round the same checkpoint to other weights.
FIRST_MULTIPLIER = -0x61C8864F
SECOND_MULTIPLIER = 0x7FEB352D
THIRD_MULTIPLIER = -0x7B935975
VALUE_MULTIPLIER = 40503  # 2**16 over the golden ratio, which spreads neighbouring values evenly


def chunk_elements(device: torch.device) -> int:
    """How many elements to work on at a time: a CPU wants them in its cache, and a GPU wants few launches."""
    return 2**18 if device.type == "cpu" else 2**25


def rounded(master: Tensor, dtype: torch.dtype, start: int = 0) -> Tensor:
    """`master` in `dtype`. A value that `dtype` holds stays as it is, and any other becomes one of its neighbours.

    `start` is the index of `master`'s first element in the whole flattened parameter, so that shards round as the
    whole does. Past the largest finite value, the result is that of a plain cast.
    """
    if dtype not in HALF_DTYPES or master.dtype == dtype:
        return master.to(dtype)
    flat = master.detach().reshape(-1)
    result = torch.empty_like(flat, dtype=dtype)
    size = chunk_elements(master.device)
    for first in range(0, len(flat), size):
        chunk = flat[first : first + size].float()
        offsets = offsets_at(indices(start + first, len(chunk), master.device))
        result[first : first + size] = rounded_by(chunk, dtype, offsets)
    return result.view(master.shape)


def indices(start: int, count: int, device: torch.device) -> Tensor:
    start &= INDEX_MASK
    return torch.arange(start, start + count, dtype=torch.int32, device=device)


def offsets_at(indices: Tensor) -> Tensor:
    """Overwrites int32 indices with their 16-bit hashes, in units of 2**-16 of a step."""
    mixed = indices.bitwise_and_(INDEX_MASK).add_(1).mul_(FIRST_MULTIPLIER)
    mixed ^= mixed >> 15
    mixed *= SECOND_MULTIPLIER
    mixed ^= mixed >> 15  # with one round only, the elements of a column would lean the same way
    return mixed.mul_(THIRD_MULTIPLIER).bitwise_right_shift_(16).bitwise_and_(0xFFFF)


def rounded_by(master: Tensor, dtype: torch.dtype, offsets: Tensor) -> Tensor:
    """The rule itself, for fp32 values and their offsets."""
    limits = torch.finfo(dtype)
    in_range = master.abs() <= limits.max  # a carry could turn the others into anything, even a NaN into zero
    if dtype == torch.bfloat16:
        cut = _cut(master, offsets, 16)
    else:
        # fp16's subnormal numbers are spaced like its smallest normal ones, so they are rounded among those.
        magnitude = master.abs()
        lift = torch.where(magnitude < limits.smallest_normal, limits.smallest_normal, 0.0)
        cut = _cut(magnitude.add_(lift), offsets >> 3, 13).sub_(lift).copysign_(master)
    return torch.where(in_range, cut, master, out=cut).to(dtype)


def _cut(values: Tensor, offsets: Tensor, bits: int) -> Tensor:
    return (values.view(torch.int32) + offsets).bitwise_and_(-(2**bits)).view(torch.float32)


def add_unbiased(base_output: Tensor, adapter_output: Tensor) -> Tensor:
    """Adds two [tokens, width] outputs. In half precision, rounding to nearest would erase a small `adapter_output`."""
    if base_output.dtype not in HALF_DTYPES:
        return base_output + adapter_output
    return _UnbiasedSum.apply(base_output, adapter_output)


class _UnbiasedSum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, base_output: Tensor, adapter_output: Tensor) -> Tensor:
        # From the column and the base output's bits, so that offsets vary by token and not by layout.
        offsets = base_output.view(torch.int16).int().mul_(VALUE_MULTIPLIER)
        offsets = offsets.add_(offsets_at(indices(0, offsets.shape[1], offsets.device))).bitwise_and_(0xFFFF)
        return rounded_by(base_output.float() + adapter_output, base_output.dtype, offsets)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return grad, grad
