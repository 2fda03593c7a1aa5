"""Merges an adapter in fp32, one module at a time. In half precision, the sum would round most of it away."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainer.checkpoint.tensors import saved_buffers
from trainer.checkpoint.weights import Weight
from trainer.errors import UserError, first_line
from trainer.model.network import unwrapped


def dequantize_base(base: PreTrainedModel, name: str | None) -> PreTrainedModel:
    if not any(parameter.element_size() == 1 for parameter in base.parameters()):
        return base
    try:
        return base.dequantize()
    except (NotImplementedError, ValueError) as error:
        problem = f"{name} is stored quantised, and transformers cannot undo that ({first_line(error)})"
        raise UserError(f"{problem}. Drop --merge, and load the adapter onto it.") from error


def merged_weights(model: PreTrainedModel, trained: set[str]) -> Iterator[Weight]:
    """Leaves the PEFT model as it is. `trained` names the weights outside its adapters that have changed."""
    stock = unwrapped(model)
    tied = dict(stock.all_tied_weights_keys)
    originals: dict[str, Tensor] = {}
    copies = []
    for weight in _weights(stock, "", trained):
        if weight.name in tied:
            copies.append(weight)
            continue
        if weight.name in tied.values():
            originals[weight.name] = weight.tensor
        yield weight
    # An adapter on only one of two tied weights parts them.
    for weight in copies:
        original = originals.get(tied[weight.name])
        if original is None or not torch.equal(weight.tensor, original):
            yield weight


def _weights(module: nn.Module, prefix: str, trained: set[str]) -> Iterator[Weight]:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
        merged = _merged(module)
        for name, parameter in merged.named_parameters():
            yield Weight(prefix + name, parameter.detach(), trained=True)
        for name, buffer in saved_buffers(merged).items():
            yield Weight(prefix + name, buffer, trained=False, is_buffer=True)
        return
    for name, parameter in module.named_parameters(recurse=False):
        yield Weight(prefix + name, parameter.detach(), trained=prefix + name in trained)
    for name, buffer in saved_buffers(module).items():
        if "." not in name:
            yield Weight(prefix + name, buffer, trained=False, is_buffer=True)
    for name, child in module.named_children():
        yield from _weights(child, f"{prefix}{name}.", trained)


@torch.no_grad()
def _merged(module: nn.Module) -> nn.Module:
    """By PEFT's own arithmetic, on a copy."""
    adapted: Any = copy.deepcopy(module).float()
    if hasattr(adapted, "unload_and_optionally_merge_module"):
        return adapted.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    adapted.merge()
    return adapted.get_base_layer()
