"""How ranks that share a row meet in attention, and the shard that this gives each of them.

The ranks form teams, as large as the key heads divide into. Within a team, an all-to-all trades a slice of the
tokens for a slice of the heads. If there are several teams, each keeps its queries and gathers the others' keys and
values, which works at any size. Convolutions and scans use plain collectives over all the ranks.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from trainer.batch import Batch, Segments, Targets
from trainer.data.batching.collate import one_row, segments
from trainer.parallel.mesh import Mesh, group_of

Group = dist.ProcessGroup
Operation = Callable[[Group, Tensor], Tensor]
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


@dataclass(frozen=True, eq=False)
class Exchange:
    """A shard's link to the rest of its row. Called, it wraps an attention kernel."""

    whole: Segments
    owned: np.ndarray  # [ranks, tokens] each rank's positions in the whole row
    rank: int
    everyone: Group
    team: Group | None
    across: Group | None  # the ranks with the same heads in the other teams

    @torch.compiler.disable
    def __call__(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        return _attend(self.team, self.across, kernel, q, k, v, sinks)

    @property
    def kernel_queries(self) -> np.ndarray:
        """The positions whose queries this rank's attention kernel gets: its team's."""
        members = self.team.size() if self.team else 1
        return self.owned.reshape(len(self.owned) // members, -1)[self.rank // members]

    def all_to_all(self, tensor: Tensor) -> Tensor:
        """[ranks, ...] in and out."""
        return _Collective.apply(tensor, _all_to_all, _all_to_all, self.everyone)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return _Collective.apply(tensor, _all_reduce, _all_reduce, self.everyone)


def team_size(sequence: int, key_heads: int) -> int:
    return math.gcd(sequence, key_heads)


def shard(batch: Batch, mesh: Mesh, key_heads: int, causal: bool) -> Batch:
    """This rank's positions of the row, with the targets that stand on them."""
    members = team_size(mesh.sequence, key_heads)
    teams = mesh.sequence // members
    batch = one_row(batch, -batch.input_ids.numel() % (mesh.sequence if teams == 1 else 2 * mesh.sequence))
    owned = torch.arange(batch.input_ids.numel())
    seen = batch.segments
    if teams > 1:
        # Late queries see more keys, so a team takes one early piece and one late.
        early, late = owned.view(2, teams, -1)
        owned = torch.cat([early, late.flip(0)], dim=1)
        seen = _own_queries(seen, owned, mesh.sequence_rank // members, causal)
    owned = owned.view(mesh.sequence, -1)
    mine = owned[mesh.sequence_rank]
    exchange = Exchange(
        whole=batch.segments,
        owned=owned.numpy(),
        rank=mesh.sequence_rank,
        everyone=group_of(mesh.sequence),
        team=group_of(members) if members > 1 else None,
        across=group_of(teams, members) if teams > 1 else None,
    )

    local = torch.full((owned.numel(),), -1).index_copy_(0, mine, torch.arange(len(mine)))
    old = batch.targets
    kept = local[old.positions] >= 0
    used = kept[old.uses]
    uses = kept.cumsum(0)[old.uses[used]] - 1
    extras = {name: values[kept] for name, values in old.extras.items()}
    return replace(
        batch.map_positions(lambda values, _: values[:, mine]),
        segments=replace(seen, exchange=exchange),
        targets=Targets(local[old.positions[kept]], old.tokens[kept], uses, old.samples[used], extras),
    )


def _own_queries(whole: Segments, owned: Tensor, team: int, causal: bool) -> Segments:
    arrival = owned.flatten().argsort()  # where each position lands when all teams' keys are gathered
    paths = (arrival if whole.gather is None else arrival[whole.gather]).split(list(whole.keys))
    bounds = whole.query_bounds.tolist()
    queries = []
    starts = []
    keys = []
    for piece in owned[team].chunk(2):
        for path, start, begin, end in zip(paths, whole.starts, bounds, bounds[1:], strict=False):
            first = max(begin, int(piece[0]))
            last = min(end, int(piece[-1]) + 1)
            if first < last:
                queries.append(last - first)
                starts.append(start + first - begin)
                keys.append(path[: start + last - begin] if causal else path)
    return segments(queries, list(map(len, keys)), torch.cat(keys), starts)


def _attend(
    team: Group | None, across: Group | None, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
) -> Tensor:
    """[tokens, heads, size] in and out. Queries, keys and values travel in one message."""
    if across is not None:
        # Gathering again in the backward pass keeps the whole row's keys in memory for one layer only.
        kernel = partial(checkpoint, _with_all_keys, across, kernel, use_reentrant=False)
    if team is None:
        return kernel(q, k, v, sinks)
    members = team.size()
    tokens = len(q)
    parts = [states.reshape(tokens, members, -1).transpose(0, 1) for states in (q, k, v)]
    row = _Collective.apply(torch.cat(parts, dim=2), _all_to_all, _all_to_all, team).flatten(0, 1)
    pieces = zip(row.split([part.shape[2] for part in parts], dim=1), (q, k, v), strict=True)
    q, k, v = (piece.unflatten(1, (-1, states.shape[2])) for piece, states in pieces)
    out = kernel(q, k, v, None if sinks is None else sinks.chunk(members)[team.rank()])
    out = _Collective.apply(out.unflatten(0, (members, tokens)), _all_to_all, _all_to_all, team)
    return out.transpose(0, 1).flatten(1, 2)


def _with_all_keys(group: Group, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
    row = _Collective.apply(torch.cat([k, v], dim=2), _all_gather, _reduce_scatter, group)
    return kernel(q, row[..., : k.shape[2]], row[..., k.shape[2] :], sinks)


def sum_shards(mesh: Mesh, tensor: Tensor) -> Tensor:
    """The differentiable sum over the ranks that share a row."""
    if mesh.sequence == 1:
        return tensor
    return _Collective.apply(tensor, _all_reduce, _all_reduce, group_of(mesh.sequence))


class _Collective(torch.autograd.Function):
    """A collective whose gradient is another one."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, there: Operation, back: Operation, group: Group) -> Tensor:
        context.back = partial(back, group)
        return there(group, tensor.contiguous())

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return context.back(grad.contiguous()), None, None, None


def _all_to_all(group: Group, tensor: Tensor) -> Tensor:
    out = torch.empty_like(tensor)
    dist.all_to_all_single(out, tensor, group=group)
    return out


def _all_gather(group: Group, tensor: Tensor) -> Tensor:
    out = tensor.new_empty(group.size(), *tensor.shape)
    dist.all_gather(list(out), tensor, group=group)
    return out.flatten(0, 1)


def _reduce_scatter(group: Group, tensor: Tensor) -> Tensor:
    # As an all-to-all it moves the same bytes, and the sum gets an fp32 accumulator.
    return _all_to_all(group, tensor.unflatten(0, (group.size(), -1))).sum(0, dtype=tensor.dtype)


def _all_reduce(group: Group, tensor: Tensor) -> Tensor:
    out = tensor.clone()
    dist.all_reduce(out, group=group)
    return out
