"""Weights in the form that suits many short passes, for as long as they do not change."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainer import private
from trainer.model.linear_kernels import prefers_onednn
from trainer.model.network import Network, layers
from trainer.model.patches import Patches

WORTH_PACKING = 16  # passes
USUAL_ROWS = 32


@contextmanager
def ready_weights(network: Network, spare: float, passes: int) -> Iterator[float]:
    """Takes a second copy of the weights only if it fits in `spare` bytes. Yields the bytes that this took."""
    if network.sharded:
        with _gathered(network, spare) as taken:
            yield taken
        return
    packs = network.device.type == "cpu" and network.dtype == torch.float32 and prefers_onednn()
    linear = [module for module in network.model.modules() if type(module) is nn.Linear] if packs else []
    linear = [module for module in linear if module.weight.dtype == torch.float32]
    size = sum(module.weight.nbytes for module in linear)
    if passes < WORTH_PACKING or size > spare:
        yield 0
        return
    with Patches() as patches:
        for module in linear:
            patches.set(module, "packed_weight", private.onednn_packed(module.weight.detach(), USUAL_ROWS))
            patches.override(module, _packed_linear)
        yield size


def _packed_linear(module: Any, states: Tensor) -> Tensor:
    """oneDNN would otherwise rearrange the matrix for each product, which at few rows is a third of its time."""
    return private.onednn_linear(states, module.packed_weight, module.bias)


@contextmanager
def _gathered(network: Network, spare: float) -> Iterator[float]:
    """FSDP gathers each layer once, instead of for each token."""
    blocks: list[Any] = layers(network.stock)  # each an `FSDPModule`
    size = sum(weight.numel() for weight in nn.ModuleList(blocks).parameters()) * network.dtype.itemsize
    if size > spare:
        yield 0
        return
    for block in blocks:
        block.set_reshard_after_forward(False)
    try:
        yield size
    finally:
        for block in blocks:
            block.set_reshard_after_forward(True)
            block.reshard()
