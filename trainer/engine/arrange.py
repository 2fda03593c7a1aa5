"""Carries a memory plan out on the layers."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from trainer.engine import elementwise
from trainer.engine.memory import TILES, Plan
from trainer.model.network import layers
from trainer.model.patches import Patches
from trainer.model.towers import vision_blocks

Function = Callable[..., Any]


def arrange(model: PreTrainedModel, plan: Plan, compiler: Callable[[Function], Function] | None = None) -> Patches:
    patches = Patches()
    for index, layer in enumerate(layers(model)):
        # A compiler is free to run all tiles at once, which would undo them.
        if compiler and not plan.tiled:
            patches.set(layer, "forward", compiler(layer.forward))
            if any(parameter.requires_grad for parameter in layer.parameters()):
                patches.wrap(layer, _require_input_grad)
        if index < plan.recomputed:
            patches.wrap(layer, partial(_recomputed, plan.offloaded))
        elif plan.lean and not compiler:
            patches.wrap(layer, elementwise.without_keeping)
        if plan.tiled and isinstance(mlp := getattr(layer, "mlp", None), nn.Module):
            patches.wrap(mlp, _tiled)
    for block in vision_blocks(model) if plan.recomputed else ():
        patches.wrap(block, partial(_recomputed, False))
    return patches


def _require_input_grad(forward: Function, *inputs: Any, **keywords: Any) -> Any:
    """Lets the first trained layer share the other layers' compiled code, for the cost of one unused gradient."""
    if inputs and torch.is_grad_enabled() and not inputs[0].requires_grad:
        inputs = (inputs[0].detach().requires_grad_(), *inputs[1:])
    return forward(*inputs, **keywords)


def _recomputed(offload: bool, forward: Function, *inputs: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs, **keywords)
    with torch.autograd.graph.save_on_cpu(pin_memory=torch.cuda.is_available()) if offload else nullcontext():
        return checkpoint(partial(forward, **keywords), *inputs, use_reentrant=False)


def _tiled(forward: Function, states: Tensor, *rest: Any, **keywords: Any) -> Tensor:
    if rest or keywords:  # they may be per token too
        return forward(states, *rest, **keywords)
    return torch.cat([checkpoint(forward, tile, use_reentrant=False) for tile in states.chunk(TILES, dim=-2)], dim=-2)
