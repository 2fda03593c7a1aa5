"""Recomputes element-wise results in the backward pass, where the tensors that they came from are kept anyway.

Gated MLPs and norms keep nearly half of a layer's activations in this form. On a CPU, making them again costs
little beside the matrix products.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, saved_tensors_hooks
from torch.nn.functional import gelu, silu

from trainer.private import base_of, saved_by, was_changed_in_place

Remake = Callable[[], Tensor]
MOST_PARTS = 4  # each view that is saved makes the whole again, and a scan saves one for each chunk

# By the name of an operator's autograd node, which has saved these inputs.
FORMULAS: dict[str, Callable[[Node], Tensor]] = {
    "MulBackward0": lambda node: saved_by(node, "self") * saved_by(node, "other"),
    "SiluBackward0": lambda node: silu(saved_by(node, "self")),
    "GeluBackward0": lambda node: gelu(saved_by(node, "self"), approximate=saved_by(node, "approximate")),
}


def producer(tensor: Tensor) -> Node | None:
    """The node that can make this tensor again, or the one that it is a view of."""
    whole = base_of(tensor)
    node = whole.grad_fn
    if node is None or node.name() not in FORMULAS or was_changed_in_place(whole) or not whole.is_contiguous():
        return None
    if MOST_PARTS * tensor.numel() < whole.numel():
        return None
    # A product saves both factors only if both need a gradient.
    return node if all(source is not None for source, _ in node.next_functions) else None


def without_keeping(forward: Callable[..., Any], *inputs: Any, **keywords: Any) -> Any:
    with saved_tensors_hooks(_pack, _unpack):
        return forward(*inputs, **keywords)


def _pack(tensor: Tensor) -> Tensor | Remake:
    node = producer(tensor)
    if node is None:
        return tensor.detach()
    return partial(_remade, node, tensor.shape, tensor.stride(), int(tensor.storage_offset()))


def _unpack(packed: Tensor | Remake) -> Tensor:
    return packed if isinstance(packed, Tensor) else packed()


@torch.no_grad()
def _remade(node: Node, shape: torch.Size, stride: tuple[int, ...], offset: int) -> Tensor:
    """A node's backward pass comes after those of its result's users, so it still holds its inputs."""
    return FORMULAS[node.name()](node).contiguous().as_strided(shape, stride, offset)
