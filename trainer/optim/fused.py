"""The functions of `plain` as Triton kernels for the bf16 grid: one launch and one pass over memory for each tensor.

bf16 values are read and written as their bits, so the kernels also run on cards that lack the dtype.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainer import rounding
from trainer.optim.masters import Split
from trainer.optim.plain import Settings, Slot

BLOCK = tl.constexpr(1024)
INDEX_MASK = tl.constexpr(rounding.INDEX_MASK)
FIRST_MULTIPLIER = tl.constexpr(rounding.FIRST_MULTIPLIER)
SECOND_MULTIPLIER = tl.constexpr(rounding.SECOND_MULTIPLIER)
THIRD_MULTIPLIER = tl.constexpr(rounding.THIRD_MULTIPLIER)
LARGEST_BITS = tl.constexpr(0x7F7F0000)  # of a finite bf16 number, as fp32
INFINITE_BITS = tl.constexpr(0x7F800000)
NAN_BITS = tl.constexpr(0x7FC00000)


def unround(splits: Sequence[Split]) -> None:
    for split in splits:
        _launch(unround_kernel, split, split.weight.view(torch.int32))


def reround(splits: Sequence[Split]) -> None:
    for split in splits:
        _launch(reround_kernel, split, split.weight.view(torch.int32))


def adamw(splits: Sequence[Split], slots: Sequence[Slot], settings: Settings) -> None:
    step = settings.steps_done.double() + 1  # in fp32, 1 - 0.999 has four digits
    step_size = (settings.lr / (1 - settings.beta1**step)).float()
    correction = (1 - settings.beta2**step).rsqrt().float()
    for split, slot in zip(splits, slots, strict=True):
        _launch(
            adamw_kernel,
            split,
            split.weight.view(torch.int16),
            slot.grad.view(torch.int16),
            slot.exp_avg,
            slot.exp_avg_sq,
            settings.grad_scale,
            settings.found_inf,
            step_size,
            correction,
            1.0 - settings.beta1,
            1.0 - settings.beta2,
            1.0 - settings.lr * settings.weight_decay,
            settings.eps,
        )


def _launch(kernel: triton.JITFunction, split: Split, *arguments: Tensor | float) -> None:
    if count := len(split.weight):  # a shard may be empty
        blocks = triton.cdiv(count, BLOCK.value)
        kernel[(blocks,)](count, split.start & rounding.INDEX_MASK, split.remainder, *arguments)


@triton.jit
def _positions() -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _offsets(indices: tl.tensor) -> tl.tensor:
    mixed = ((indices & INDEX_MASK).to(tl.int32) + 1) * FIRST_MULTIPLIER
    mixed = (mixed ^ (mixed >> 15)) * SECOND_MULTIPLIER
    mixed = (mixed ^ (mixed >> 15)) * THIRD_MULTIPLIER
    return (mixed >> 16) & 0xFFFF


@triton.jit
def _joined(weight_bits: tl.tensor, remainder: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    low = remainder.to(tl.int32) & 0xFFFF
    carry = tl.where((weight_bits & 0x7FFFFFFF) == 0, 0, (low + offsets) & 0x10000)
    return weight_bits + low - carry


@triton.jit
def _rounded(bits: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    magnitude = bits & 0x7FFFFFFF
    cut = (bits + tl.where(magnitude <= LARGEST_BITS, offsets, 0x8000)) & -0x10000
    return tl.where(magnitude > INFINITE_BITS, NAN_BITS, cut)


@triton.jit(do_not_specialize=["start"])
def unround_kernel(count: tl.tensor, start: tl.tensor, remainder_ptr: tl.tensor, weight_ptr: tl.tensor) -> None:
    at = _positions()
    mask = at < count
    bits = _joined(tl.load(weight_ptr + at, mask), tl.load(remainder_ptr + at, mask), _offsets(start + at))
    tl.store(weight_ptr + at, bits, mask)


@triton.jit(do_not_specialize=["start"])
def reround_kernel(count: tl.tensor, start: tl.tensor, remainder_ptr: tl.tensor, weight_ptr: tl.tensor) -> None:
    at = _positions()
    mask = at < count
    bits = tl.load(weight_ptr + at, mask)
    tl.store(weight_ptr + at, _rounded(bits, _offsets(start + at)), mask)
    tl.store(remainder_ptr + at, bits.to(tl.int16), mask)


@triton.jit
def _load_bf16_bits(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask).to(tl.int32) << 16


@triton.jit(do_not_specialize=["start"])
def adamw_kernel(
    count: tl.tensor,
    start: tl.tensor,
    remainder_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    exp_avg_ptr: tl.tensor,
    exp_avg_sq_ptr: tl.tensor,
    grad_scale_ptr: tl.tensor,
    found_inf_ptr: tl.tensor,
    step_size_ptr: tl.tensor,
    correction_ptr: tl.tensor,
    one_minus_beta1: tl.tensor,
    one_minus_beta2: tl.tensor,
    decay: tl.tensor,
    eps: tl.tensor,
) -> None:
    if tl.load(found_inf_ptr) == 0:
        at = _positions()
        mask = at < count
        grad = _load_bf16_bits(grad_ptr + at, mask).to(tl.float32, bitcast=True) / tl.load(grad_scale_ptr)
        exp_avg = tl.load(exp_avg_ptr + at, mask)
        exp_avg += one_minus_beta1 * (grad - exp_avg)
        tl.store(exp_avg_ptr + at, exp_avg, mask)
        exp_avg_sq = tl.load(exp_avg_sq_ptr + at, mask)
        exp_avg_sq += one_minus_beta2 * (grad * grad - exp_avg_sq)
        tl.store(exp_avg_sq_ptr + at, exp_avg_sq, mask)

        offsets = _offsets(start + at)
        bits = _joined(_load_bf16_bits(weight_ptr + at, mask), tl.load(remainder_ptr + at, mask), offsets)
        change = tl.load(step_size_ptr) * exp_avg / (tl.sqrt(exp_avg_sq) * tl.load(correction_ptr) + eps)
        bits = (bits.to(tl.float32, bitcast=True) * decay - change).to(tl.int32, bitcast=True)
        tl.store(weight_ptr + at, (_rounded(bits, offsets) >> 16).to(tl.int16), mask)
        tl.store(remainder_ptr + at, bits.to(tl.int16), mask)
