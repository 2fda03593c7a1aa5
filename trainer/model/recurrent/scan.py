"""A linear recurrence over a row: one kernel call for each depth of the prefix tree, which hands its states on.

Each head keeps a [key size, value size] state. At each token the state decays, and takes in `beta * k vᵀ`; the
output is `qᵀ state`. The delta rule first subtracts from `v` what the state already gives for `k`.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from trainer.model.recurrent.row import Level, Row, Shards


@dataclass(frozen=True)
class ScanCall:
    """What a layer asks of a scan."""

    delta: bool
    channel_decay: bool
    normalize: bool
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype

    @property
    def output_bytes(self) -> int:
        return self.heads * self.value_size * self.dtype.itemsize


@dataclass(frozen=True)
class Scan:
    """Gated delta net has a decay for each head, and Kimi delta attention one for each key channel.

    Mamba-2 has no delta rule, and calls q, k, v, beta and rate C, B, x, dt and A.
    """

    q: Tensor  # [tokens, key heads, key size]; a key head serves neighbouring heads
    k: Tensor
    v: Tensor  # [tokens, heads, value size]
    beta: Tensor  # [tokens, heads]
    decay: Tensor  # [tokens, heads] or [tokens, heads, key size], in fp32: its logarithm
    rate: Tensor | None = None  # [heads] Mamba-2's, whose decay is `rate * beta`
    normalize: bool = False  # q and k are first scaled to unit length

    @property
    def delta(self) -> bool:
        return self.rate is None

    @property
    def scale(self) -> float:
        """Of the output."""
        return self.k.shape[2] ** -0.5 if self.delta else 1.0

    @property
    def streams(self) -> tuple[Tensor, ...]:
        return self.q, self.k, self.v, self.beta, self.decay

    @property
    def call(self) -> ScanCall:
        return ScanCall(
            delta=self.delta,
            channel_decay=self.decay.ndim == 3,
            normalize=self.normalize,
            heads=self.v.shape[1],
            key_heads=self.k.shape[1],
            key_size=self.k.shape[2],
            value_size=self.v.shape[2],
            dtype=self.v.dtype,
        )

    def with_streams(self, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, decay: Tensor) -> "Scan":
        return replace(self, q=q, k=k, v=v, beta=beta, decay=decay)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Scan":
        return self.with_streams(*map(change, self.streams))

    def with_key_heads(self, count: int) -> "Scan":
        repeats = count // self.k.shape[1]
        if repeats == 1:
            return self
        return replace(self, q=self.q.repeat_interleave(repeats, dim=1), k=self.k.repeat_interleave(repeats, dim=1))


# Takes each run's first state, or None for zeros. Gives [tokens, heads, value size] and, if the level hands them on,
# the final states: [runs, heads, key size, value size] in fp32.
ScanKernel = Callable[[Scan, Level, Tensor | None], tuple[Tensor, Tensor | None]]


def scan_row(row: Row, kernel: ScanKernel, scan: Scan) -> Tensor:
    """[tokens, heads, value size]. Ranks that share the row trade a slice of its tokens for a slice of the heads."""
    shards = row.shards
    if shards is None:
        return _scan_tree(row, kernel, scan)[0]
    out, _ = _scan_tree(row, kernel, _own_heads(shards, scan))
    out = shards.all_to_all(out.unflatten(0, shards.owned.shape))
    return out.transpose(0, 1).flatten(1, 2)[:, : scan.v.shape[1]]


def scan_with_final_states(row: Row, kernel: ScanKernel, scan: Scan) -> tuple[Tensor, Tensor]:
    """Also returns the state after each of the row's `final_positions`."""
    out, states = _scan_tree(row, kernel, scan)
    assert row.tree.final_runs is not None
    return out, torch.cat(states).index_select(0, row.tree.final_runs)


def _scan_tree(row: Row, kernel: ScanKernel, scan: Scan) -> tuple[Tensor, list[Tensor]]:
    """Returns the output, and the final states of each level that hands them on."""
    tree = row.tree
    if (order := tree.order) is not None:
        scan = scan.map(lambda stream: stream.index_select(0, order))
    parts: Iterable[tuple[Tensor, ...]] = [scan.streams]
    if len(tree.levels) > 1:  # one split, since the gradient of each slice would be as large as the whole row
        sizes = [sum(level.lengths) for level in tree.levels]
        parts = zip(*(stream.split(sizes) for stream in scan.streams), strict=True)
    outs = []
    final_states: list[Tensor] = []
    for level, streams in zip(tree.levels, parts, strict=True):
        initial_states = None if level.parents is None else final_states[-1].index_select(0, level.parents)
        out, states = kernel(scan.with_streams(*streams), level, initial_states)
        outs.append(out)
        final_states += [] if states is None else [states]
    out = torch.cat(outs) if len(outs) > 1 else outs[0]
    return out if tree.inverse is None else out.index_select(0, tree.inverse), final_states


def _own_heads(shards: Shards, scan: Scan) -> Scan:
    """All the ranks' tokens, for this rank's heads. Where the heads do not divide, heads of zeros fill up."""
    ranks = len(shards.owned)
    heads = scan.v.shape[1]
    spare = -heads % ranks
    scan = scan.with_key_heads(heads if spare else math.lcm(scan.k.shape[1], ranks))

    def trade(stream: Tensor) -> Tensor:
        if spare:
            stream = torch.cat([stream, stream.new_zeros(len(stream), spare, *stream.shape[2:])], dim=1)
        return shards.all_to_all(stream.unflatten(1, (ranks, -1)).transpose(0, 1)).flatten(0, 1)

    rate = None if scan.rate is None else pad(scan.rate, (0, spare)).chunk(ranks)[shards.rank]
    return replace(scan.map(trade), rate=rate)
