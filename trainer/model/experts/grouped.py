"""A linear layer for each group of rows, as one operator that compiles in any dtype.

Rows are sorted by expert, and `ends` holds the row at which each expert's group ends. Torch's grouped product does
the work where it can. On Hopper and Blackwell in bf16 that is one kernel, which never waits for the host.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, linear, pad

from trainer import private
from trainer.model.linear_kernels import prefers_onednn

ALIGNMENT = 8  # elements; `grouped_mm` wants each row of a matrix to start on 16 bytes
SMALLEST_ONEDNN_MATRIX = 2**16  # elements
ONEDNN_ROWS = 16  # it generates code for each number of rows, so groups are padded to a multiple of this


def product(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """[rows, inputs] and [experts, outputs, inputs] to [rows, outputs]. `weights` may be transposed in memory."""
    rows = rows.contiguous()
    _, outputs, inputs = weights.shape
    onednn = rows.is_cpu and rows.dtype == torch.float32 and outputs * inputs >= SMALLEST_ONEDNN_MATRIX
    onednn = onednn and prefers_onednn()
    if not onednn and _aligned(outputs, inputs):
        return grouped_mm(rows, weights.mT, offs=ends)
    result = rows.new_empty(len(rows), outputs)
    for weight, group in zip(weights, _groups(ends), strict=True):
        count = group.stop - group.start
        if count and onednn:
            padded = pad(rows[group], (0, 0, 0, -count % ONEDNN_ROWS))
            result[group] = private.onednn_linear(padded, weight, None)[:count]
        elif count:
            result[group] = linear(rows[group], weight)
    return result


def _aligned(*sizes: int) -> bool:
    return all(size % ALIGNMENT == 0 for size in sizes)


def _groups(ends: Tensor) -> list[slice]:
    stops = ends.tolist()
    return [slice(start, stop) for start, stop in zip([0, *stops], stops, strict=False)]


@torch.library.custom_op("packtune::grouped_linear", mutates_args=())
def grouped_linear(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    return product(rows, weights, ends)


@grouped_linear.register_fake
def _(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], weights.shape[1])


@torch.library.custom_op("packtune::grouped_linear_weight_grad", mutates_args=())
def _weight_grad(grad: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    grad = grad.contiguous()
    rows = rows.contiguous()
    if not _aligned(grad.shape[1], rows.shape[1]):
        return torch.stack([grad[group].T @ rows[group] for group in _groups(ends)])
    result = grouped_mm(grad.T, rows, offs=ends)
    if result.is_cuda:  # the kernel need not write the result of an empty group
        empty = ends.diff(prepend=ends.new_zeros(1)) == 0
        result.masked_fill_(empty[:, None, None], 0)
    return result


@_weight_grad.register_fake
def _(grad: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    return rows.new_empty(ends.shape[0], grad.shape[1], rows.shape[1])


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor], output: Tensor) -> None:
    rows, weights, ends = inputs
    ctx.save_for_backward(rows if weights.requires_grad else None, weights, ends)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    rows, weights, ends = ctx.saved_tensors
    rows_need_grad, weights_need_grad, _ = ctx.needs_input_grad
    rows_grad = grouped_linear(grad, weights.mT, ends) if rows_need_grad else None
    weights_grad = _weight_grad(grad, rows, ends) if weights_need_grad else None
    return rows_grad, weights_grad, None


grouped_linear.register_autograd(_backward, setup_context=_save)
