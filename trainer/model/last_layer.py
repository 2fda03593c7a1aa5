"""After the last attention or scan no position informs another, so only those that are read need the rest."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer.batch import IGNORED, Batch
from trainer.model import probe
from trainer.model.network import Network, layers
from trainer.model.patches import Patches


@dataclass
class _Rows:
    """Hands the positions from the layer, which gets the segments, to its parts, which do not."""

    kept: Tensor | None = None


def with_outputs(batch: Batch) -> Batch:
    """Marks the positions whose final hidden states are read."""
    first_positions = torch.arange(min(batch.input_ids.numel(), 2))  # under two would compile anew
    positions = torch.cat([first_positions, batch.targets.positions]).unique()
    return replace(batch, segments=replace(batch.segments, outputs=positions))


def trim(network: Network, patches: Patches) -> bool:
    """Makes the last layer honour `with_outputs`, if the model then still gives its own logits."""
    if not network.packed or network.balance or network.head.reads_every_position(network.config):
        return False
    layer = layers(network.stock)[-1]
    parts = _after_attention(network, layer)
    texts = probe.samples(network)
    for text in texts:
        text.labels[1:-2] = IGNORED
    with Patches() as trial:
        _patch(layer, parts, trial)
        if not parts or not probe.agrees(network, with_outputs(probe.collated(network, texts))):
            return False
    _patch(layer, parts, patches)
    return True


def _after_attention(network: Network, layer: nn.Module) -> list[nn.Module]:
    """The outermost modules with a matrix that start after the layer's positions last meet, and map rows to rows."""
    started: list[nn.Module] = []
    rowwise: set[nn.Module] = set()

    def note(module: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> None:
        single = len(inputs) == 1 and not keywords and isinstance(inputs[0], Tensor) and isinstance(output, Tensor)
        if single and output.ndim > 1 and inputs[0].shape[:-1] == output.shape[:-1] and output.shape[-2] == tokens:
            rowwise.add(module)

    tokens = probe.collated(network).input_ids.numel()
    with Patches() as hooks:
        for module in layer.modules():
            hooks.hook(module.register_forward_pre_hook(lambda module, _: started.append(module)))
            hooks.hook(module.register_forward_hook(note, with_kwargs=True))
        probe.run(network, lambda _: started.clear())
    parts: list[nn.Module] = []
    for module in started:
        inside = any(module in part.modules() for part in parts)
        if module in rowwise and not inside and any(parameter.ndim > 1 for parameter in module.parameters()):
            parts.append(module)
    return parts


def _patch(layer: nn.Module, parts: list[nn.Module], patches: Patches) -> None:
    rows = _Rows()
    patches.wrap(layer, partial(_layer, rows))
    for part in parts:
        patches.wrap(part, partial(_part, rows))


def _layer(rows: _Rows, forward: Callable[..., Any], *inputs: Any, **keywords: Any) -> Any:
    rows.kept = keywords["segments"].outputs if "segments" in keywords else None
    return forward(*inputs, **keywords)


def _part(rows: _Rows, forward: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
    if rows.kept is None:
        return forward(states)
    out = forward(states.index_select(-2, rows.kept))
    return out.new_zeros(*states.shape[:-1], out.shape[-1]).index_copy_(-2, rows.kept, out)
