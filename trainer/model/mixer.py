"""Redirects the operations that mix tokens: attention, convolutions and scans.

The rest of a layer treats each token separately, so it depends on the token count alone. A `Mixer` replaces the
remaining operations: CUDA graphs run them between graph segments, and generation runs them against its cache.
The redirection is an opaque operator, so a layer around it compiles without a graph break.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer.model.attention.rule import Rule


@dataclass(frozen=True)
class ConvolutionOptions:
    activation: str | None
    dilation: int


@dataclass(frozen=True)
class ScanOptions:
    normalize: bool


# The tensors of each operation, with optional ones last:
#   Rule: q, k, v, sinks     ConvolutionOptions: states, weight, bias     ScanOptions: q, k, v, beta, decay, rate
Operation = Rule | ConvolutionOptions | ScanOptions


class Mixer:
    def forward(self, operation: Operation, tensors: Sequence[Tensor]) -> tuple[Tensor, int]:
        """Returns the contiguous output, and a call index for `backward`."""
        raise NotImplementedError

    def backward(self, call_index: int, grad: Tensor, needs_grad: Sequence[bool]) -> list[Tensor]:
        """Returns a contiguous gradient for each tensor of that call whose `needs_grad` is true."""
        raise NotImplementedError


_active_mixer: Mixer | None = None
_redirected = False  # compiled layers guard on this flag, so another mixer compiles nothing


@contextmanager
def redirect_to(mixer: Mixer) -> Iterator[None]:
    global _active_mixer, _redirected
    _active_mixer, _redirected = mixer, True
    try:
        yield
    finally:
        _active_mixer, _redirected = None, False


def is_redirected() -> bool:
    return _redirected


def get_output_shape(operation: Operation, tensors: Sequence[Tensor]) -> tuple[int, ...]:
    if isinstance(operation, Rule):
        return (*tensors[0].shape[:2], tensors[2].shape[2])
    return tuple(tensors[2 if isinstance(operation, ScanOptions) else 0].shape)


def run_mixer(operation: Operation, tensors: list[Tensor]) -> Tensor:
    """Runs `operation` on the active mixer. The output has the dtype of the first tensor."""
    shape = list(get_output_shape(operation, tensors))
    if isinstance(operation, Rule):
        options = (operation.causal, operation.scale, operation.dropout, operation.window, operation.softcap)
        return _attend(tensors, shape, *options)[0]
    if isinstance(operation, ScanOptions):
        return _scan(tensors, shape, operation.normalize)[0]
    return _convolve(tensors, shape, operation.activation, operation.dilation)[0]


def _run_forward(operation: Operation, tensors: list[Tensor]) -> tuple[Tensor, Tensor]:
    assert _active_mixer
    output, call_index = _active_mixer.forward(operation, tensors)
    return output, torch.tensor(call_index, device="cpu")


@torch.library.custom_op("packtune_mixer::attend", mutates_args=())
def _attend(
    tensors: list[Tensor],
    shape: list[int],
    causal: bool,
    scale: float | None,
    dropout: float,
    window: int | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    return _run_forward(Rule(causal, scale, dropout, window, softcap), tensors)


@torch.library.custom_op("packtune_mixer::convolve", mutates_args=())
def _convolve(tensors: list[Tensor], shape: list[int], activation: str | None, dilation: int) -> tuple[Tensor, Tensor]:
    return _run_forward(ConvolutionOptions(activation, dilation), tensors)


@torch.library.custom_op("packtune_mixer::scan", mutates_args=())
def _scan(tensors: list[Tensor], shape: list[int], normalize: bool) -> tuple[Tensor, Tensor]:
    return _run_forward(ScanOptions(normalize), tensors)


@torch.library.custom_op("packtune_mixer::backward", mutates_args=())
def _run_backward(grad: Tensor, call_index: Tensor, needs_grad: list[bool], templates: list[Tensor]) -> list[Tensor]:
    """`templates` are [0, *shape] tensors, which give the compiler each result's shape and dtype in no memory."""
    assert _active_mixer
    return _active_mixer.backward(call_index.tolist(), grad, needs_grad)  # type: ignore[arg-type]


def _infer_forward(tensors: list[Tensor], shape: list[int], *_: Any) -> tuple[Tensor, Tensor]:
    return tensors[0].new_empty(shape), torch.empty((), dtype=torch.long, device="cpu")


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.needs_grad = [tensor.requires_grad for tensor in inputs[0]]
    ctx.layouts = [(tensor.shape, tensor.dtype) for tensor in inputs[0] if tensor.requires_grad]
    ctx.option_count = len(inputs) - 1
    ctx.save_for_backward(output[1])


def _compute_gradients(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Any, ...]:
    templates = [grad.new_empty((0, *shape), dtype=dtype) for shape, dtype in ctx.layouts]
    grads = iter(_run_backward(grad, ctx.saved_tensors[0], ctx.needs_grad, templates))
    return [next(grads) if needed else None for needed in ctx.needs_grad], *[None] * ctx.option_count


_run_backward.register_fake(lambda *inputs: [template.new_empty(template.shape[1:]) for template in inputs[-1]])
for _operator in (_attend, _convolve, _scan):
    _operator.register_fake(_infer_forward)
    _operator.register_autograd(_compute_gradients, setup_context=_save_context)
