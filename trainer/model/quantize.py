"""Frozen weights in 4 or 8 bits, through bitsandbytes."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.quantizers.base import get_keys_to_not_convert

from trainer.console import say
from trainer.model.experts import layer as experts_layer
from trainer.model.experts.quantized import BLOCK, quantize
from trainer.model.patches import Patches
from trainer.model.towers import towers
from trainer.recipe import require

NOTABLE_SHARE = 0.1  # routers and convolutions stay under it


def need_bitsandbytes(setting: str) -> None:
    require(find_spec("bitsandbytes"), f"{setting} needs bitsandbytes: install packtune with its [quantize] extra.")


def bitsandbytes_config(frame: PreTrainedModel, bits: str, dtype: torch.dtype) -> BitsAndBytesConfig:
    """For the language model's linear layers. `frame` is the model without its weights."""
    need_bitsandbytes("model.quantize")
    skipped = [*get_keys_to_not_convert(frame), *towers(frame)]
    if bits == "8bit":
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=skipped)
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype, llm_int8_skip_modules=skipped
    )


def keep_differentiable(model: nn.Module) -> None:
    """On a CPU with bf16 units, a 4-bit layer in evaluation mode repacks its weight, and gradients are then wrong."""
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
            state = getattr(layer.weight, "quant_state", None)
            if state and getattr(state, "packing_format_for_cpu", False):  # a ready model that has run already
                layer.state_dict()  # unpacks the weight, but leaves its scales transposed and in bf16
                if not state.nested:
                    state.absmax = state.absmax.T.flatten().float()


def move_quantized_layers(model: nn.Module, device: torch.device) -> None:
    """Their scales are no parameters or buffers, so only the layers' own `to` takes them along."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and not layer.weight.is_floating_point():
            layer.to(device)


def quantize_experts(stock: PreTrainedModel, setting: str) -> None:
    """For good, as bitsandbytes replaces linear layers: neither transformers nor PEFT can run these stacks."""
    if hasattr(stock, "experts_quantized"):
        return
    need_bitsandbytes("model.quantize")
    bits = {"4bit": 4, "8bit": 8}[setting]
    permanent = Patches()
    for layer in experts_layer.expert_layers(stock):
        experts, _ = experts_layer.unwrap(layer)
        if not _can_quantize(experts):
            continue
        for name in experts_layer.stack_names(experts):
            stack = getattr(experts, name).detach()
            codes, scales = quantize(stack.mT if experts.is_transposed else stack, bits)
            experts.register_parameter(name, nn.Parameter(codes, requires_grad=False))
            experts.register_buffer(f"{name}_scales", scales, persistent=False)
        permanent.set(experts, "bits", bits)
        permanent.override(layer, experts_layer.forward)
    permanent.set(stock, "experts_quantized", True)
    _say_what_is_left_out(stock)


def _can_quantize(experts: Any) -> bool:
    stacks = [getattr(experts, name) for name in experts_layer.stack_names(experts)]
    for stack in stacks:
        _, rows, columns = stack.shape
        if not stack.is_floating_point() or rows % 2 or columns % 2 or stack.numel() % BLOCK:
            return False
    down = experts.down_proj.mT if experts.is_transposed else experts.down_proj  # [experts, width, inner]
    states = torch.randn(2, down.shape[1], generator=torch.Generator().manual_seed(0)).to(down)
    first_experts = torch.tensor([[0], [1]], device=down.device)
    return experts_layer.agrees(experts, states, first_experts, states.new_ones(2, 1))


def _say_what_is_left_out(stock: PreTrainedModel) -> None:
    """Of the language model's frozen matrices. Embeddings and the head are never quantised."""
    skipped = set(nn.ModuleList([*towers(stock).values(), stock.get_output_embeddings()]).modules())
    matrices = {
        weight
        for module in stock.modules()
        if module not in skipped and not isinstance(module, nn.Embedding)
        for weight in module.parameters(recurse=False)
        if weight.ndim > 1 and not weight.requires_grad
    }
    left_out = sum(weight.nbytes for weight in matrices if weight.is_floating_point())
    share = left_out / max(sum(weight.nbytes for weight in matrices), 1)
    if share > NOTABLE_SHARE:
        size = f"{left_out / 2**20:,.1f} MiB"
        say(f"model.quantize leaves out {size} of the layers' weights, which is {share:.0%} of their memory.")
