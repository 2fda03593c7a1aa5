"""A 4-bit linear layer and its adapter as one sum, which is rounded once."""

from typing import Any

import torch
from torch import Tensor

QuantState = Any  # `bitsandbytes.functional.QuantState`


def _dequantize(
    packed: Tensor, scales: Tensor, block_size: int, code: str, shape: list[int], dtype: torch.dtype
) -> Tensor:
    return torch.ops.bitsandbytes.dequantize_4bit(packed, scales, block_size, code, shape, dtype)


# A separate operator, so that the compiler does not keep the forward pass's dequantized weight in its place.
_dequantize_again = torch.library.custom_op("packtune::dequantize_again", _dequantize, mutates_args=())
_dequantize_again.register_fake(lambda packed, *options: packed.new_empty(options[-2], dtype=options[-1]))


def _get_options(state: QuantState) -> tuple[Tensor, int, str, list[int], torch.dtype]:
    scales = state.absmax
    if nested := state.state2:  # the scales are quantized too
        scales = torch.ops.bitsandbytes.dequantize_blockwise(
            scales, nested.absmax, nested.code, nested.blocksize, torch.float32
        )
        scales = scales + state.offset
    return scales, state.blocksize, state.quant_type, list(state.shape), state.dtype


class QloraLinear(torch.autograd.Function):
    """Computes `low_rank @ up.T + states @ weight.T`. The weight is dequantized in each pass, and never kept."""

    @staticmethod
    def forward(
        context: Any, states: Tensor, low_rank: Tensor, up: Tensor, packed: Tensor, state: QuantState
    ) -> Tensor:
        context.save_for_backward(low_rank, up, packed)
        context.state = state
        return (low_rank @ up.T).addmm_(states, _dequantize(packed, *_get_options(state)).to(states.dtype).T)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        low_rank, up, packed = context.saved_tensors
        grad_states = None
        if context.needs_input_grad[0]:
            grad_states = grad @ _dequantize_again(packed, *_get_options(context.state)).to(grad.dtype)
        return grad_states, grad @ up, grad.T @ low_rank, None, None
