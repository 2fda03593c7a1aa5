"""Faster matrix products for linear layers: oneDNN on AMD processors, and fp8 for frozen weights."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer import private
from trainer.model.network import layers
from trainer.model.patches import Patches
from trainer.recipe import require

SMALLEST_PRODUCT = 2**22  # multiplications; below this a call to oneDNN costs more than it saves
TILE = 2048
FP8 = torch.float8_e4m3fn

# oneDNN and torch each keep the kernels of the last 1,024 shapes. Packed rows seldom repeat a length, and each length
# leaves megabytes behind. Both read these once, at their first product.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
os.environ.setdefault("LRU_CACHE_CAPACITY", "32")


def prefers_onednn() -> bool:
    """Torch sends fp32 products to MKL, which runs at half of oneDNN's speed on AMD's AVX-512 cores."""
    cpu = torch.cpu.get_capabilities()
    usable = torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    return usable and "AMD" in cpu.get("cpu_name", "") and bool(cpu.get("avx512_f"))


def tune_cpu(model: nn.Module, patches: Patches) -> None:
    for module in model.modules() if prefers_onednn() else ():
        if type(module) is nn.Linear:
            patches.override(module, _onednn_linear)


def _onednn_linear(module: nn.Linear, states: Tensor) -> Tensor:
    fp32 = states.is_cpu and states.dtype == module.weight.dtype == torch.float32
    if torch.compiler.is_compiling() or not fp32 or states.numel() * module.out_features < SMALLEST_PRODUCT:
        return nn.Linear.forward(module, states)
    return _OneDnnLinear.apply(states, module.weight, module.bias)


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left @ right.T. `right` may be transposed in memory for free; `left` would be copied."""
    return private.onednn_linear(left, right, bias)


def _tiled(shape: tuple[int, ...], dim: int, tile: Callable[[slice], Tensor]) -> Tensor:
    """The head's products go by tiles into one array from NumPy, which asks for huge pages.

    Whole, each would also make a second array of that size, and touching new pages takes as long as the product.
    """
    if shape[dim] <= 2 * TILE:
        return tile(slice(None))
    result = torch.from_numpy(np.empty(shape, np.float32))
    for start, part in zip(range(0, shape[dim], TILE), result.split(TILE, dim), strict=True):
        part.copy_(tile(slice(start, start + TILE)))
    return result


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(states if weight.requires_grad else None, weight)

        def tile(rows: slice) -> Tensor:
            return _product(states, weight[rows], None if bias is None else bias[rows])

        return _tiled((*states.shape[:-1], len(weight)), -1, tile).detach()

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        states, weight = context.saved_tensors
        needs_states, needs_weight, needs_bias = context.needs_input_grad
        flat = grad.reshape(-1, len(weight))
        if needs_weight:
            states = states.reshape(len(flat), -1).to_mkldnn()

        def tile(rows: slice) -> Tensor:
            return torch.mkldnn_linear_backward_weights(flat[:, rows].to_mkldnn(), states, weight[rows], False)[0]

        grad_states = _product(grad, weight.T) if needs_states else None
        grad_weight = _tiled(weight.shape, 0, tile) if needs_weight else None
        grad_bias = flat.sum(0) if needs_bias else None
        return grad_states, grad_weight, grad_bias


def use_fp8(model: nn.Module, patches: Patches) -> int:
    """Quantises each layer's frozen weights once. Activations and gradients are scaled as they come.

    Returns the bytes of the quantised copies.
    """
    device = next(model.parameters()).device
    capable = device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)
    require(capable, "model.precision fp8 needs an Ada, Hopper or newer GPU; use bf16.")
    added = 0
    for module in nn.ModuleList(layers(model)).modules():
        frozen = type(module) is nn.Linear and not any(p.requires_grad for p in module.parameters())
        if isinstance(module, nn.Linear) and frozen and module.in_features % 16 == module.out_features % 16 == 0:
            weight, scale = _quantized(module.weight.detach())
            patches.set(module, "fp8_weight", weight)
            patches.set(module, "fp8_scale", scale)
            patches.override(module, _fp8_linear)
            added += weight.nbytes
    return added


def _quantized(values: Tensor) -> tuple[Tensor, Tensor]:
    scale = values.abs().max().float().clamp(min=1e-12) / torch.finfo(FP8).max
    return (values.float() / scale).to(FP8), scale


def _fp8_product(left: Tensor, right: Tensor, right_scale: Tensor) -> Tensor:
    """left @ right.T. The kernel needs both row-major."""
    flat, scale = _quantized(left.reshape(-1, left.shape[-1]).contiguous())
    return private.scaled_mm(flat, right.contiguous().T, scale, right_scale, out_dtype=torch.bfloat16)


def _fp8_linear(module: Any, states: Tensor) -> Tensor:
    out = _Fp8Linear.apply(states.flatten(0, -2), module.fp8_weight, module.fp8_scale).unflatten(0, states.shape[:-1])
    return out if module.bias is None else out + module.bias


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        context.save_for_backward(weight, scale)
        return _fp8_product(states, weight, scale)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        weight, scale = context.saved_tensors
        return _fp8_product(grad, weight.T, scale), None, None
