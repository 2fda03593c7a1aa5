"""A faster forward pass for PEFT's LoRA layers. Their weights and their files stay PEFT's own.

PEFT casts each input to the adapter's dtype, then scales and adds at full width. Here the second low-rank product
adds straight into the frozen layer's output, and projections of one input share the first.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from trainer.model import probe
from trainer.model.network import Network
from trainer.model.patches import Patches
from trainer.model.qlora import QloraLinear
from trainer.rounding import HALF_DTYPES, add_unbiased

LoraLayer = Any  # `peft.tuners.lora.Linear` or its kin; importing PEFT takes a second


@dataclass
class _Siblings:
    """Adapted layers that get the same input, such as queries, keys and values. The first computes for all."""

    layers: list[LoraLayer]
    states: Tensor | None = None
    low_rank: list[Tensor] = field(default_factory=list)  # for each layer


def fuse_adapters(network: Network, patches: Patches) -> None:
    if not hasattr(network.model, "peft_config"):
        return
    adapted = [layer for layer in network.model.modules() if _is_plain_lora(layer)]
    for group in _groups(network, adapted):
        siblings = _Siblings(group)
        for index, layer in enumerate(group):
            patches.set(layer, "siblings", siblings)
            patches.set(layer, "sibling_index", index)
            patches.override(layer, _forward)


def _is_plain_lora(layer: LoraLayer) -> bool:
    if type(layer).__module__ not in ("peft.tuners.lora.layer", "peft.tuners.lora.bnb"):
        return False
    if not isinstance(getattr(layer, "base_layer", None), nn.Linear) or len(layer.lora_A) != 1:
        return False
    return not layer.lora_variant and not any(layer.lora_bias.values())


def _groups(network: Network, adapted: list[LoraLayer]) -> list[list[LoraLayer]]:
    """Found by watching a forward pass. Dropout gives each layer another input, so it stays alone."""
    parents = {child: parent for parent in network.model.modules() for child in parent.children()}
    calls: list[tuple[LoraLayer, Tensor]] = []
    with Patches() as hooks:
        for layer in adapted:
            hooks.hook(layer.register_forward_pre_hook(lambda layer, inputs: calls.append((layer, inputs[0]))))
        probe.run(network)
    groups: dict[tuple[nn.Module, int], list[LoraLayer]] = {}
    inputs = dict(calls)
    for layer, states in inputs.items():
        dropped = any(getattr(dropout, "p", 0) for dropout in layer.lora_dropout.values())
        scope = layer if dropped else parents[layer]
        groups.setdefault((scope, id(states)), []).append(layer)
    never_called = [[layer] for layer in adapted if layer not in inputs]
    return [*groups.values(), *never_called]


def _forward(layer: LoraLayer, states: Tensor) -> Tensor:
    if layer.disable_adapters or layer.merged or len(layer.lora_A) > 1:
        return type(layer).forward(layer, states)
    siblings = layer.siblings
    flat = states.reshape(-1, states.shape[-1])
    if layer.sibling_index == 0:
        siblings.states = states
        siblings.low_rank = _low_rank(siblings.layers, flat)
    if siblings.states is states:
        low_rank = siblings.low_rank[layer.sibling_index]
    else:
        (low_rank,) = _low_rank([layer], flat)
    if layer.sibling_index == len(siblings.layers) - 1:
        siblings.states = None
        siblings.low_rank = []

    (name,) = layer.lora_B.keys()
    return _adapted(layer.base_layer, flat, low_rank, layer.lora_B[name].weight).unflatten(0, states.shape[:-1])


def _adapted(base: nn.Linear, flat: Tensor, low_rank: Tensor, up: Tensor) -> Tensor:
    plain = type(base) is nn.Linear
    dtype = base.weight.dtype
    if plain and dtype in HALF_DTYPES and not hasattr(base, "fp8_weight"):
        # Added to a rounded output, a young adapter's would round away. A product adds in fp32 before it rounds.
        out = (low_rank.to(dtype) @ up.T.to(dtype)).addmm_(flat.to(dtype), base.weight.T)
        return out if base.bias is None else out.add_(base.bias)
    state = getattr(base.weight, "quant_state", None)
    if state is not None and low_rank.dtype in HALF_DTYPES:
        dtype = low_rank.dtype
        out = QloraLinear.apply(flat.to(dtype), low_rank, up.to(dtype), base.weight, state)
        return out if base.bias is None else out + base.bias.to(dtype)
    out = base(flat)
    low_rank, up = low_rank.to(out.dtype), up.to(out.dtype)
    if out.dtype in HALF_DTYPES:  # from fp8 or 8-bit weights, whose matmul cannot accumulate
        return add_unbiased(out, low_rank @ up.T)
    # A quantised layer's output may be a view, which autograd does not let us write to.
    return out.addmm_(low_rank, up.T) if plain else out.addmm(low_rank, up.T)


def _low_rank(layers: list[LoraLayer], flat: Tensor) -> list[Tensor]:
    """Each layer's scaled [tokens, rank] activations."""
    (name,) = layers[0].lora_A.keys()
    downs = [layer.lora_A[name].weight for layer in layers]
    flat = layers[0].lora_dropout[name](flat)
    if not torch.is_autocast_enabled(flat.device.type):
        flat = flat.to(downs[0].dtype)
    if len(downs) == 1:
        return [linear(flat, downs[0]) * layers[0].scaling[name]]
    parts = linear(flat, torch.cat(downs)).split([down.shape[0] for down in downs], dim=1)
    return [part * layer.scaling[name] for part, layer in zip(parts, layers, strict=True)]
