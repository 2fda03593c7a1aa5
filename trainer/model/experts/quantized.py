"""Stacks of frozen expert weights in 4 or 8 bits. Transformers quantises only linear layers."""

from typing import Any

import torch
from torch import Tensor

from trainer.model.experts.grouped import product

BLOCK = 64  # weights that share a scale
PART = 2**29  # weights in one call to bitsandbytes, whose kernels count in 32 bits


def quantize(weights: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """[experts, outputs, inputs] to bytes, [experts, outputs, inputs * bits / 8], and a scale for each block."""
    from bitsandbytes.functional import quantize_4bit

    device = torch.accelerator.current_accelerator(check_available=True) or weights.device
    codes = []
    scales = []
    for part in weights.flatten().split(PART):
        blocks = part.to(device).view(-1, BLOCK)
        if bits == 4:
            packed, state = quantize_4bit(blocks, blocksize=BLOCK, quant_type="nf4")
            scale = state.absmax
        else:
            scale = blocks.abs().amax(1).float().clamp(min=1e-30) / 127
            packed = (blocks / scale[:, None]).round().to(torch.int8)
        codes.append(packed.flatten().to(weights.device))
        scales.append(scale.to(weights.device))
    return torch.cat(codes).view(*weights.shape[:2], -1), torch.cat(scales)


def dequantize(codes: Tensor, scales: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    if bits == 8:
        weights = torch.empty_like(codes, dtype=dtype)
        torch.mul(codes.view(-1, BLOCK), scales[:, None], out=weights.view(-1, BLOCK))
        return weights
    parts = []
    for packed, scale in zip(codes.view(-1, 1).split(PART // 2), scales.split(PART // BLOCK), strict=True):
        state = QuantState(scale, (len(scale), BLOCK), blocksize=BLOCK, quant_type="nf4", dtype=dtype)
        parts.append(dequantize_4bit(packed, state))
    weights = torch.cat(parts) if len(parts) > 1 else parts[0]
    return weights.view(*codes.shape[:2], -1)


@torch.library.custom_op("packtune::quantized_grouped_linear", mutates_args=())
def quantized_grouped_linear(
    rows: Tensor, codes: Tensor, scales: Tensor, ends: Tensor, bits: int, transposed: bool
) -> Tensor:
    """Both passes dequantise inside the operator, so not even a compiler can keep a whole stack between them."""
    weights = dequantize(codes, scales, bits, rows.dtype)
    return product(rows, weights.mT if transposed else weights, ends)


@quantized_grouped_linear.register_fake
def _(rows: Tensor, codes: Tensor, scales: Tensor, ends: Tensor, bits: int, transposed: bool) -> Tensor:
    return rows.new_empty(rows.shape[0], codes.shape[2] * 8 // bits if transposed else codes.shape[1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, codes, scales, ends, ctx.bits, ctx.transposed = inputs
    ctx.save_for_backward(codes, scales, ends)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows_grad = quantized_grouped_linear(grad, *ctx.saved_tensors, ctx.bits, not ctx.transposed)
    return rows_grad, None, None, None, None, None


quantized_grouped_linear.register_autograd(_backward, setup_context=_save)
