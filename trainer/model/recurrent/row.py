"""Which token follows which in a row, and what that asks of a convolution or a scan. Arithmetic on lengths."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from trainer.batch import Segments, on_device

NOTHING = -1  # stands before a sample's first token


class Shards(Protocol):
    """The ranks that share a row. `Segments.exchange` is one."""

    whole: Segments
    owned: np.ndarray  # [ranks, tokens] each rank's positions in the whole row
    rank: int

    def all_to_all(self, tensor: Tensor) -> Tensor: ...

    def all_reduce(self, tensor: Tensor) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class Level:
    """The runs of tokens at one depth of the prefix tree, laid end to end. No run has a branch inside it."""

    lengths: tuple[int, ...]
    host_bounds: Tensor  # [runs + 1]
    bounds: Tensor  # the same on the device
    parents: Tensor | None  # [runs] the run of the level above that each one continues
    hands_on: bool  # a level below needs the final states


@dataclass(frozen=True)
class Tree:
    levels: tuple[Level, ...]
    order: Tensor | None  # [tokens] takes the ranks' tokens, end to end, to the levels'; None if they are the same
    inverse: Tensor | None
    final_runs: Tensor | None  # among all levels' runs end to end, the one that ends at each of `Row.final_positions`


@dataclass(frozen=True)
class Seams:
    """The positions whose window is not the tokens just before them on this rank, and the tokens that they need."""

    positions: Tensor  # [seams]
    windows: Tensor  # [seams, width] into a table of tokens, which is the same on all ranks
    table_size: int
    slots: Tensor  # [held] the table's rows that this rank fills
    held: Tensor  # [held] and with which of its positions


class _Stretch(NamedTuple):
    depth: int  # the tokens before it in its sample
    position: int


def predecessors(segments: Segments) -> np.ndarray:
    """[tokens] the position of the token before each one in its sample.

    Segments come in depth-first order, so each one branches off the path that leads to the one before it.
    """
    previous = np.arange(sum(segments.queries)) - 1
    path: list[_Stretch] = []
    for depth, position in zip(segments.starts, accumulate(segments.queries, initial=0), strict=False):
        while path and path[-1].depth >= depth:
            path.pop()
        previous[position] = path[-1].position + depth - path[-1].depth - 1 if path else NOTHING
        path.append(_Stretch(depth, position))
    return previous


class Row:
    """Works each plan out when the first layer asks for it."""

    def __init__(self, segments: Segments, device: torch.device, final_positions: np.ndarray | None = None) -> None:
        """`final_positions` are those after which a scan's state is needed."""
        self.final_positions = final_positions
        self.shards = cast(Shards | None, segments.exchange)
        self.device = device
        self.tokens = self.shards.owned.shape[1] if self.shards else sum(segments.queries)  # on this rank
        self._whole = self.shards.whole if self.shards else segments
        self._seams: dict[tuple[int, int], Seams] = {}

    @cached_property
    def _previous(self) -> np.ndarray:
        return predecessors(self._whole)

    @cached_property
    def _owned(self) -> np.ndarray:
        return self.shards.owned if self.shards else np.arange(len(self._previous))[None]

    @cached_property
    def tree(self) -> Tree:
        previous = self._previous
        tokens = len(previous)
        jumps = np.flatnonzero(previous != np.arange(tokens) - 1)
        cuts = np.unique(np.concatenate([[0, tokens], jumps, previous[jumps] + 1]))
        if self.final_positions is not None:
            cuts = np.union1d(cuts, self.final_positions + 1)
        lengths = np.diff(cuts)
        parents = np.searchsorted(cuts, previous[cuts[:-1]], side="right") - 1
        depths = np.zeros_like(lengths)
        for run in np.flatnonzero(parents != NOTHING):
            depths[run] = depths[parents[run]] + 1

        levels = []
        for depth in range(depths.max() + 1):
            runs = np.flatnonzero(depths == depth)
            above = np.searchsorted(np.flatnonzero(depths == depth - 1), parents[runs])
            bounds = torch.tensor([0, *lengths[runs]]).cumsum(0)
            level = Level(
                lengths=tuple(lengths[runs].tolist()),
                host_bounds=bounds,
                bounds=on_device(bounds, self.device),
                parents=self._indices(above) if depth else None,
                hands_on=bool(depth < depths.max()) or self.final_positions is not None,
            )
            levels.append(level)
        arrival = self._owned.flatten().argsort()
        order = arrival[depths.repeat(lengths).argsort(kind="stable")]
        final_runs = None
        if self.final_positions is not None:
            final_runs = self._indices(
                depths.argsort(kind="stable").argsort()[cuts.searchsorted(self.final_positions + 1) - 1]
            )
        if np.array_equal(order, np.arange(tokens)):
            return Tree(tuple(levels), None, None, final_runs)
        return Tree(tuple(levels), self._indices(order), self._indices(order.argsort()), final_runs)

    def seams(self, width: int, dilation: int) -> Seams:
        if (width, dilation) not in self._seams:
            self._seams[width, dilation] = self._find_seams(width, dilation)
        return self._seams[width, dilation]

    def _find_seams(self, width: int, dilation: int) -> Seams:
        reach = (width - 1) * dilation
        previous = np.append(self._previous, NOTHING)  # so that nothing comes before NOTHING
        ancestors = [self._owned]
        for _ in range(reach):
            ancestors.insert(0, previous[ancestors[0]])
        wanted = np.stack(ancestors[::dilation], axis=-1)  # [ranks, tokens, width]
        padded = np.pad(self._owned, ((0, 0), (reach, 0)), constant_values=NOTHING)
        adjacent = np.lib.stride_tricks.sliding_window_view(padded, reach + 1, axis=1)[..., ::dilation]
        differs = (wanted != adjacent).any(-1)

        table = np.union1d(wanted[differs], [NOTHING])
        rank = self.shards.rank if self.shards else 0
        _, slots, held = np.intersect1d(table, self._owned[rank], return_indices=True)
        return Seams(
            positions=self._indices(np.flatnonzero(differs[rank])),
            windows=self._indices(np.searchsorted(table, wanted[rank, differs[rank]])),
            table_size=len(table),
            slots=self._indices(slots),
            held=self._indices(held),
        )

    def _indices(self, values: np.ndarray | Sequence[int]) -> Tensor:
        return on_device(torch.as_tensor(values, dtype=torch.long), self.device)
