"""A forward pass for routed experts, with their LoRA adapters as grouped low-rank products.

PEFT adds the adapters' product to a copy of each stack, which the backward pass keeps and takes a full gradient of.
Here the stacks are only read. The weights, and so the files, stay PEFT's own.
"""

from collections.abc import Iterator
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from trainer import private
from trainer.model.experts.grouped import ALIGNMENT, grouped_linear
from trainer.model.experts.quantized import quantized_grouped_linear
from trainer.rounding import add_unbiased

TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}  # relative


class Routing(NamedTuple):
    """A row is one token at one of its experts. Rows are sorted by expert."""

    slots: Tensor  # [rows] each one's place in the router's flattened [tokens, top_k]
    rows: Tensor  # [tokens, top_k] the inverse
    experts: Tensor  # [rows]
    ends: Tensor  # [experts] where each one's rows end


def is_experts(module: nn.Module) -> bool:
    """Whether it follows transformers' interface for experts, whose flags describe the stacks."""
    return all(name in vars(module) for name in ("has_gate", "has_bias", "is_transposed"))


def stack_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def unwrap(layer: Any) -> tuple[Any, list[Any]]:
    """The module inside, and PEFT's wrappers around it: one for each adapted parameter."""
    wrappers = []
    while hasattr(layer, "parameter_name"):
        wrappers.append(layer)
        layer = layer.base_layer
    return layer, wrappers


def expert_layers(module: nn.Module) -> Iterator[nn.Module]:
    """The experts as their blocks call them: with their wrappers, if they have any."""
    if is_experts(unwrap(module)[0]):
        yield module
    else:
        for child in module.children():
            yield from expert_layers(child)


def forward(layer: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """[tokens, width], [tokens, top_k] and [tokens, top_k] to [tokens, width]."""
    experts, wrappers = unwrap(layer)
    return _mixture(experts, wrappers, hidden_states, top_k_index, top_k_weights)


@torch.no_grad()
def agrees(experts: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> bool:
    """Whether this pass gives what the module's own does, both without adapters."""
    expected = type(experts).forward(experts, hidden_states, top_k_index, top_k_weights).float()
    try:
        found = _mixture(experts, [], hidden_states, top_k_index, top_k_weights)
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, RuntimeError):  # experts with parts that this pass does not know
        return False
    tolerance = TOLERANCES[_compute_dtype(hidden_states)]
    return found.shape == expected.shape and bool((found - expected).norm() <= tolerance * expected.norm())


def _compute_dtype(states: Tensor) -> torch.dtype:
    device = states.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else states.dtype


def _mixture(experts: Any, wrappers: list[Any], states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    up, down = stack_names(experts)
    routing = _route(top_k_index, experts.down_proj.shape[0])
    rows = _Dispatch.apply(states.to(_compute_dtype(states)), routing.slots, routing.rows)
    rows = _activate(experts, *_project(experts, up, wrappers, rows, routing))
    weights = top_k_weights.flatten().index_select(0, routing.slots)[:, None]
    normalized = getattr(experts, "has_post_expert_norm", False)
    if experts.has_bias or normalized:
        terms = _project(experts, down, wrappers, rows, routing)
        if normalized:
            terms = [private.apply_post_expert_norm(experts, reduce(add_unbiased, terms), routing.experts)]
        terms = [term * weights.to(term.dtype) for term in terms]
    else:  # these rows are narrower than the output's, so the backward pass keeps less
        terms = _project(experts, down, wrappers, rows * weights.to(rows.dtype), routing)
    return reduce(add_unbiased, (_Combine.apply(term, routing.slots, routing.rows) for term in terms)).to(states.dtype)


def _activate(experts: Any, base_output: Tensor, *adapter_outputs: Tensor) -> Tensor:
    """A small adapter output would round away beside the rounded base output, so the values come from an fp32 sum."""
    activate = partial(private.apply_gate, experts) if experts.has_gate else experts.act_fn
    rows = activate(sum(adapter_outputs, base_output))
    if not adapter_outputs or base_output.dtype == torch.float32:
        return rows
    with torch.no_grad():  # the backward pass keeps only the half-precision tensors
        correction = activate(sum(adapter_outputs, base_output.float())).to(rows.dtype) - rows
    return rows + correction


def _route(top_k_index: Tensor, count: int) -> Routing:
    experts, slots = top_k_index.flatten().sort(stable=True)
    rows = torch.empty_like(slots).scatter_(0, slots, torch.arange(slots.shape[0], device=slots.device))
    # `bincount` would wait for the host, to learn the size of its result.
    counts = torch.zeros(count, dtype=torch.int32, device=slots.device)
    counts.index_add_(0, experts, torch.ones_like(experts, dtype=torch.int32))
    return Routing(slots, rows.view_as(top_k_index), experts, counts.cumsum(0, dtype=torch.int32))


def _project(experts: Any, name: str, wrappers: list[Any], rows: Tensor, routing: Routing) -> list[Tensor]:
    """Returns the terms of the projection: the frozen stack's output, and each adapter's."""
    rows = rows.to(_compute_dtype(rows))
    stack = getattr(experts, name)
    if stack.is_floating_point():
        stack = stack.mT if experts.is_transposed else stack
        out = grouped_linear(rows, stack.to(rows.dtype), routing.ends)
    else:
        scales = getattr(experts, f"{name}_scales")
        out = quantized_grouped_linear(rows, stack, scales, routing.ends, experts.bits, False)
    if experts.has_bias:
        # In fp32, since the backward pass adds up the rows of each expert in this dtype.
        out = out + getattr(experts, f"{name}_bias").float().index_select(0, routing.experts).to(out.dtype)
    terms = [out]
    for wrapper in wrappers:
        if wrapper.parameter_name == name and not wrapper.disable_adapters and not wrapper.merged:
            for adapter in wrapper.active_adapters:
                if adapter in wrapper.lora_A:
                    terms.append(_low_rank(wrapper, adapter, rows, routing.ends))
    return terms


def _low_rank(wrapper: Any, adapter: str, rows: Tensor, ends: Tensor) -> Tensor:
    """PEFT keeps all experts' factors in two matrices: [experts * rank, inputs] and [outputs, rank * experts]."""
    rank = wrapper.r[adapter]
    down = wrapper.lora_A[adapter].weight.to(rows.dtype).unflatten(0, (-1, rank))  # [experts, rank, inputs]
    up = wrapper.lora_B[adapter].weight.to(rows.dtype).view(-1, wrapper.num_experts)
    up = up.T.contiguous().unflatten(1, (-1, rank))  # [experts, outputs, rank]
    if spare := -rank % ALIGNMENT:
        down = pad(down, (0, 0, 0, spare))
        up = pad(up, (0, spare))
    low_rank = grouped_linear(wrapper.lora_dropout[adapter](rows), down, ends)
    return grouped_linear(low_rank * wrapper.scaling[adapter], up, ends)


def _to_rows(states: Tensor, slots: Tensor, rows: Tensor) -> Tensor:
    return states.index_select(0, slots // rows.shape[1])


def _to_tokens(values: Tensor, rows: Tensor) -> Tensor:
    return values.index_select(0, rows.flatten()).unflatten(0, rows.shape).sum(1, dtype=values.dtype)


class _Dispatch(torch.autograd.Function):
    """Copies each token to its rows. Autograd's own backward pass would add with atomics, in no fixed order."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, slots: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return _to_rows(states, slots, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return _to_tokens(grad, *ctx.saved_tensors), None, None


class _Combine(torch.autograd.Function):
    """Adds up each token's rows."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, slots: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(slots, rows)
        return _to_tokens(values, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return _to_rows(grad, *ctx.saved_tensors), None, None
