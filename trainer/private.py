"""The private names of torch, transformers and Accelerate that the trainer uses, where no public one serves."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from accelerate.state import AcceleratorState
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel, core_model_loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

# The public `varlen_attn` wraps the flash pair, but without dropout and, before torch 2.12, without grouped heads.
flash_attention_forward = torch.ops.aten._flash_attention_forward
flash_attention_backward = torch.ops.aten._flash_attention_backward
# Only nested tensors reach these with segment bounds, and they cannot align a mask bottom-right.
efficient_attention_forward = torch.ops.aten._efficient_attention_forward
efficient_attention_backward = torch.ops.aten._efficient_attention_backward

tree_flatten = torch.utils._pytree.tree_flatten
tree_unflatten = torch.utils._pytree.tree_unflatten
foreach_mul_ = torch._foreach_mul_
scaled_mm = torch._scaled_mm  # its public form takes no CPU tensors


def onednn_linear(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The public operator would copy both operands into oneDNN's own layout."""
    return torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")


def onednn_packed(weight: Tensor, rows: int) -> Tensor:
    """A copy in the layout that `onednn_linear` reads fastest, at about this many rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


def attention_of(config: PretrainedConfig) -> str:
    return config._attn_implementation


def set_attention(config: PretrainedConfig, name: str) -> None:
    """`set_attn_implementation` reads the model's source each time, and refuses some models that work."""
    config._attn_implementation = name


def apply_gate(experts: Any, gate_and_up: Tensor) -> Tensor:
    """Transformers' interface for experts leaves these two steps to each model, under private names."""
    return experts._apply_gate(gate_and_up)


def apply_post_expert_norm(experts: Any, rows: Tensor, expert_ids: Tensor) -> Tensor:
    return experts._apply_post_expert_norm(rows, expert_ids)


def forget_accelerator() -> None:
    """Accelerate settles the ranks once for each process, and a forked rank inherits its parent's answer."""
    AcceleratorState._reset_state(reset_partial_state=True)


def is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    """`state_dict` would tell, but it runs the hooks of FSDP and bitsandbytes."""
    return buffer not in module._non_persistent_buffers_set


def saved_by(node: torch.autograd.graph.Node, name: str) -> Any:
    """An input that an operator has kept for its backward pass."""
    return getattr(node, f"_saved_{name}")


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def was_changed_in_place(tensor: Tensor) -> bool:
    return tensor._version > 0


def scales_on_device(optimizer: torch.optim.Optimizer) -> bool:
    """Whether `step` honours the tensors `grad_scale` and `found_inf`, as torch's fused optimizers do."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def compile_with_inductor(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Callable[..., Any]:
    """Compiles the backward pass too, so that it cannot fail later. Random numbers are drawn as in eager mode."""
    with (
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        torch._inductor.config.patch(fallback_random=True),
    ):
        return torch._dynamo.lookup_backend("inductor")(graph, inputs)


def is_dynamo_signal(error: Exception) -> bool:
    """Dynamo steers itself with exceptions, which a backend must let through."""
    return isinstance(error, torch._dynamo.exc.RestartAnalysis | torch._dynamo.exc.SkipFrame)


def allow_recompiles(count: int) -> None:
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, count)


def leave_graph_pool(device: torch.device, pool: Any) -> None:
    """A capture that fails never tells the allocator, which would go on serving the stream from the pool."""
    with suppress(RuntimeError):  # it had been told
        torch._C._cuda_endAllocateToPool(device.index, pool)


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def alias_memory(tensor: Tensor) -> Tensor:
    """Returns a tensor at the same address that does not own the memory, so a graph's pool can reuse it."""
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.detach().new_empty(0).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def get_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    tables = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    return [hook for table in tables if table for hook in table.values()]


def get_own_parameters(module: torch.nn.Module) -> Iterable[torch.nn.Parameter]:
    """As `parameters(recurse=False)`, which is too slow to call on every module in every step."""
    return (parameter for parameter in module._parameters.values() if parameter is not None)


def adopt_weight_names(model: PreTrainedModel, keys: Iterable[str]) -> tuple[dict[str, str], set[str]]:
    """The weight that each key of a file loads into, and the keys that are fused, split or transposed on the way.

    Afterwards `revert_weight_conversion` lays weights out as that file does. `from_pretrained` would read the file.
    """
    conversions = get_model_conversion_mapping(model)
    renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
    state = model.state_dict()
    names = {}
    converted = set()
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        names[key] = key if key in state and name not in state else name
        if pattern is not None and name in state:
            converted.add(key)
    model._weight_conversions = [entry for entry in conversions if entry.was_used()]
    return names, converted


def revert_weight_conversion(model: PreTrainedModel, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """`save_pretrained` does this only for all weights at once."""
    return core_model_loading.revert_weight_conversion(model, weights)


def stays_fp32(model: PreTrainedModel, weight: str) -> bool:
    return any(part in weight for part in model._keep_in_fp32_modules_strict or ())


def has_own_code(model: PreTrainedModel) -> bool:
    """Whether `save_pretrained` would copy the files that define its class."""
    return model._auto_class is not None
