"""Puts a model on its device in the right dtypes: whole on each rank, or in FSDP shards."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from trainer.model.network import layers, unwrapped
from trainer.model.towers import idle_parameters, vision_parameters
from trainer.parallel.mesh import Mesh
from trainer.rounding import HALF_DTYPES

REMAINDER_DTYPES = {torch.bfloat16: torch.int16, torch.float16: torch.float32}  # what rounding to each leaves over
SAMPLED_VALUES = 1000


@dataclass(frozen=True)
class Storage:
    """How a loaded model's parameters will be kept. Trained ones need fp32's digits, or small updates round away."""

    compute: torch.dtype
    native: bool  # the model was loaded in the compute dtype
    split_master: bool  # trained bf16 weights stay bf16, since our AdamW holds their low halves
    fp32_grid: torch.dtype | None  # the half-precision dtype that the model's fp32 weights were cast up from
    idle: frozenset[nn.Parameter]  # of towers that never run; they stay on the host as they are
    whole: frozenset[nn.Parameter]  # of towers that run; FSDP leaves them alone, since ranks meet different pictures

    def __call__(self, parameter: nn.Parameter) -> torch.dtype:
        if not parameter.is_floating_point() or parameter in self.idle:
            return parameter.dtype
        if not parameter.requires_grad:
            return parameter.dtype if self.native else self.compute
        if self.split_master and parameter.dtype == self.compute == torch.bfloat16:
            return torch.bfloat16
        return torch.float32

    def grid(self, parameter: nn.Parameter) -> torch.dtype | None:
        """The dtype that a trained weight is rounded to by `trainer.rounding`, if a plain cast would hide its updates.

        A bf16 weight stays on the bf16 grid under fp16 too, since that is what an export writes.
        """
        source = self.fp32_grid if parameter.dtype == torch.float32 else parameter.dtype
        if not parameter.requires_grad or source not in HALF_DTYPES or self.compute not in HALF_DTYPES:
            return None
        return torch.bfloat16 if torch.bfloat16 in (source, self.compute) else torch.float16

    def fp32_grids(self, model: nn.Module) -> dict[str, torch.dtype]:
        """The grids of the parameters that will be kept in fp32. By name, since FSDP makes new parameters."""
        grids = {name: self.grid(p) for name, p in model.named_parameters() if self(p) == torch.float32}
        return {name: grid for name, grid in grids.items() if grid}


def storage(
    model: PreTrainedModel, compute: torch.dtype, split_master: bool, sees: bool = False, sharded: bool = False
) -> Storage:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if sharded and len({parameter.dtype for parameter in trained}) > 1:  # FSDP wants one dtype
        split_master = False
    may_be_upcast = compute in HALF_DTYPES and not hasattr(model, "peft_config")
    fp32_grid = _upcast_from(max(trained, key=Tensor.numel)) if trained and may_be_upcast else None
    stock = unwrapped(model)
    whole = frozenset(vision_parameters(stock).values() if sees else ())
    idle = frozenset(idle_parameters(stock) - whole)
    return Storage(compute, stock.dtype == compute, split_master, fp32_grid, idle, whole)


def _upcast_from(parameter: nn.Parameter) -> torch.dtype | None:
    if parameter.dtype != torch.float32 or isinstance(parameter, DTensor):
        return None
    values = parameter.detach().flatten()[:: math.ceil(parameter.numel() / SAMPLED_VALUES)]
    values = values[values != 0]
    # Most of them is enough: the rows of added tokens are new.
    return next((dtype for dtype in HALF_DTYPES if (values.to(dtype) == values).float().mean() > 0.5), None)


def first_index(parameter: Tensor) -> int:
    """Where this rank's elements start in the whole flattened parameter. FSDP cuts rows, as `torch.chunk` does."""
    if not isinstance(parameter, DTensor):
        return 0
    rows = math.ceil(parameter.shape[0] / parameter.device_mesh.size())
    return parameter.device_mesh.get_local_rank() * rows * parameter.shape[1:].numel()


def resident_bytes(model: nn.Module, dtype: Storage, compute: torch.dtype, moment_bits: int, shards: int) -> float:
    """Weights, gradients and optimizer state on one of `shards` ranks."""
    placed = [parameter for parameter in model.parameters() if parameter not in dtype.idle]
    total = 0.0
    for parameter in placed:
        size = dtype(parameter).itemsize
        if parameter.requires_grad:
            size += dtype(parameter).itemsize  # the gradient
            size += 2 * moment_bits // 8
        if grid := dtype.grid(parameter):
            size += REMAINDER_DTYPES[grid].itemsize
        total += size * parameter.numel() * (shards if parameter in dtype.whole else 1)
    if shards == 1:
        return total
    blocks = [sum(parameter.numel() for parameter in layer.parameters()) for layer in layers(model)]
    outside = sum(parameter.numel() for parameter in placed if parameter not in dtype.whole) - sum(blocks)
    # FSDP has the embeddings and two layers whole at any time, with their gradients.
    return total / shards + (outside + 2 * max(blocks, default=0)) * 2 * compute.itemsize


def replicate(model: nn.Module, mesh: Mesh, dtype: Storage, copy: bool = False) -> None:
    """Parameters that are shards already stay as they are."""
    for parameter in model.parameters():
        if parameter in dtype.idle:
            parameter.data = parameter.data.cpu()
        elif not isinstance(parameter, DTensor):
            parameter.data = parameter.data.to(mesh.device, dtype(parameter), copy=copy).contiguous()
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(mesh.device))


def broadcast(model: nn.Module, mesh: Mesh) -> None:
    """Gives all ranks the first one's weights: new ones may have been drawn differently."""
    if mesh.size == 1:
        return
    idle = idle_parameters(unwrapped(model)) if hasattr(model, "base_model") else set()  # a layer has no towers
    for parameter in model.parameters():
        if not isinstance(parameter, DTensor) and parameter not in idle:
            dist.broadcast(parameter.data, 0)


def shard(model: PreTrainedModel, mesh: Mesh, dtype: Storage, compute: torch.dtype) -> None:
    """Layer by layer: loaded weights are views of their files, so a rank holds its shards and one whole layer."""
    stock = unwrapped(model)
    ranks = init_device_mesh(mesh.device.type, (mesh.size,))
    policy = MixedPrecisionPolicy(compute, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in (*layers(stock), stock):
        replicate(module, mesh, dtype, copy=True)  # writing to a view of the file would pin its pages for good
        broadcast(module, mesh)
        fully_shard(module, mesh=ranks, mp_policy=policy, ignored_params={*dtype.idle, *dtype.whole})
    stock.run = MethodType(_run, stock)
    register_fsdp_forward_method(stock, "run")


def _run(_: nn.Module, work: Callable[[], Any]) -> Any:
    return work()
