"""Puts the grouped forward pass on a model's experts, once it has agreed with their own."""

from typing import Any

from torch import nn

from trainer.console import say
from trainer.model import probe
from trainer.model.experts.layer import agrees, expert_layers, forward, stack_names, unwrap
from trainer.model.network import Network
from trainer.model.patches import Patches


def group_experts(network: Network, patches: Patches) -> None:
    """Comes before any other forward pass, in which PEFT would copy the stacks. All ranks call this."""
    layers = [layer for layer in expert_layers(network.model) if _needs_patch(layer)]
    if not layers:
        return
    verdicts: dict[type, bool] = {}

    def checked(layer: nn.Module, *inputs: Any, **keywords: Any) -> Any:
        """Inside a forward pass, since FSDP has a layer's weights whole only there."""
        experts, _ = unwrap(layer)
        if type(experts) not in verdicts:
            verdicts[type(experts)] = agrees(experts, *inputs, **keywords)
        return type(experts).forward(experts, *inputs, **keywords)

    with Patches() as checks:
        for layer in layers:
            checks.override(layer, checked)
        probe.run(network)
    for layer in layers:
        if verdicts.get(type(unwrap(layer)[0])):
            patches.override(layer, forward)
    if not all(verdicts.values()):
        say("The experts run by their own code, since the grouped pass differs. Adapters on them take much memory.")


def _needs_patch(layer: nn.Module) -> bool:
    """Quantised experts have it already, and a user's adapter on anything but the stacks is left to PEFT."""
    experts, wrappers = unwrap(layer)
    on_stacks = all(wrapper.parameter_name in stack_names(experts) for wrapper in wrappers)
    return on_stacks and "forward" not in vars(layer)
