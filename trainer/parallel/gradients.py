"""A step's gradient: cleared, summed over all ranks once, measured and scaled."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from trainer import private
from trainer.model.network import layers
from trainer.model.patches import Patches
from trainer.parallel.mesh import Mesh

ROW = 1024  # norms are taken by rows: one fp32 sum over millions of values loses digits
BUCKET_BYTES = 2**25  # a smaller message would not fill the link


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@dataclass(frozen=True)
class _Bucket:
    """Gradients that lie side by side, and are summed over the ranks in one collective."""

    buffer: Tensor  # [rows, ROW]
    views: dict[nn.Parameter, Tensor]

    @classmethod
    def of(cls, parameters: list[nn.Parameter], device: torch.device) -> "_Bucket":
        rows = [-(-parameter.numel() // ROW) for parameter in parameters]
        buffer = torch.zeros(sum(rows), ROW, dtype=parameters[0].dtype, device=device)
        views = {}
        for parameter, piece in zip(parameters, buffer.split(rows), strict=True):
            views[parameter] = piece.view(-1)[: parameter.numel()].view(parameter.shape)
        return cls(buffer, views)


class Gradients:
    """Holds gradients as views of a few buffers: few collectives, and fixed addresses for CUDA graphs.

    Targets are weighted by the whole step before any backward pass, so ranks add up and nothing is averaged.
    `others` are trained parameters outside the model.
    """

    def __init__(self, model: nn.Module, mesh: Mesh, others: Iterable[nn.Parameter] = ()) -> None:
        self.mesh = mesh
        # In the order in which a backward pass finishes them.
        in_layers = reversed(list(nn.ModuleList(layers(model)).parameters()))
        self.parameters = [p for p in dict.fromkeys([*in_layers, *model.parameters(), *others]) if p.requires_grad]
        self.sharded = any(isinstance(parameter, DTensor) for parameter in self.parameters)
        self._buckets = [_Bucket.of(members, mesh.device) for members in self._bucketed()]
        self._reductions: list[dist.Work] = []  # of the first buckets

    def _bucketed(self) -> Iterator[list[nn.Parameter]]:
        waiting: dict[torch.dtype, list[nn.Parameter]] = {}
        for parameter in self.parameters:
            if isinstance(parameter, DTensor):  # FSDP reduces it
                continue
            members = waiting.setdefault(parameter.dtype, [])
            members.append(parameter)
            if sum(member.nbytes for member in members) >= BUCKET_BYTES:
                yield waiting.pop(parameter.dtype)
        yield from waiting.values()

    def clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None
        for bucket in self._buckets:
            bucket.buffer.zero_()
            for parameter, view in bucket.views.items():
                parameter.grad = view

    @contextmanager
    def reducing(self) -> Iterator[None]:
        """Around a step's last backward pass: sends off each bucket as soon as that has finished it.

        Ranks start the buckets in one order, so each may get as far as it can, and leave the rest to `reduce`.
        """
        unfinished = [set(bucket.views) for bucket in self._buckets]
        waits_for = {parameter: members for members in unfinished for parameter in members}

        def finished(parameter: nn.Parameter) -> None:
            waits_for[parameter].discard(parameter)
            while len(self._reductions) < len(unfinished) and not unfinished[len(self._reductions)]:
                self._reduce_next()

        with Patches() as hooks:
            if self.mesh.size > 1 and not self.sharded and self.mesh.sequence == 1:  # others use the link already
                for parameter in waits_for:
                    hooks.hook(parameter.register_post_accumulate_grad_hook(finished))
            yield

    def _reduce_next(self) -> None:
        buffer = self._buckets[len(self._reductions)].buffer
        if self.sharded:
            buffer.div_(self.mesh.size)  # the loss was scaled up for FSDP, which averages
        self._reductions.append(dist.all_reduce(buffer, async_op=True))

    def reduce(self) -> None:
        for parameter in self.parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        for bucket in self._buckets:
            for parameter, view in bucket.views.items():
                if parameter.grad is not view:  # a user's loop has called zero_grad
                    parameter.grad = view.copy_(parameter.grad)  # type: ignore[arg-type]
        while self.mesh.size > 1 and len(self._reductions) < len(self._buckets):
            self._reduce_next()
        for reduction in self._reductions:
            reduction.wait()
        self._reductions = []

    def norm(self) -> Tensor:
        squares = self._squares([bucket.buffer for bucket in self._buckets])
        if self.sharded:
            squares += self.mesh.all_reduce_sum(self._squares(self._shards()))
        return squares.sqrt()

    def _squares(self, parts: list[Tensor]) -> Tensor:
        rows = [torch.linalg.vector_norm(part, dim=-1, dtype=torch.float32).flatten() for part in parts]
        return torch.cat([torch.zeros(1, device=self.mesh.device), *rows]).double().square().sum()

    def scale(self, factor: float) -> None:
        if factor != 1:
            private.foreach_mul_([bucket.buffer for bucket in self._buckets] + self._shards(), factor)

    def _shards(self) -> list[Tensor]:
        return [p.grad.to_local() for p in self.parameters if isinstance(p.grad, DTensor)]
