"""Lays samples into the rows of one micro-batch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from trainer.batch import IGNORED, Batch, Sample, Segments, Targets
from trainer.data.batching import prefixes
from trainer.recipe import Mode, require

LONG_SEGMENT = 8192


@dataclass(frozen=True)
class _Placed:
    """Where a sample lies among the rows laid end to end."""

    index: int
    path: np.ndarray  # the position of each of its tokens
    shared: int  # how many of them an earlier sample has put there


@dataclass(frozen=True)
class Collator:
    """Call it with samples, or dicts of `input_ids` and unshifted `labels`, to get a `Batch`.

    `pack` and `blocks` make one row of all the samples; the padding modes make a row of each.
    """

    mode: Mode = "pack"
    max_length: int | None = None
    pad_token_id: int = 0
    pad_to_multiple_of: int | None = None
    share_prefixes: bool = False
    shift: bool = True  # a position predicts the next label; for classification, its own
    target_extras: tuple[str, ...] = ()  # the extras to list beside the targets

    def __post_init__(self) -> None:
        require(self.mode in get_args(Mode), f"mode is {self.mode!r}; choose from {', '.join(get_args(Mode))}.")
        require(self.max_length or self.mode != "pad_to_max", "Mode pad_to_max needs a max_length.")

    @property
    def packs(self) -> bool:
        return self.mode in ("pack", "blocks")

    def row_length(self, tokens: int) -> int:
        """The length of a row that holds `tokens` tokens."""
        length = max(tokens, 1)
        if self.mode == "pad_to_max" and self.max_length:
            length = max(length, self.max_length)
        return length + -length % (self.pad_to_multiple_of or 1)

    def shared_tokens(self, samples: Sequence[Sample]) -> tuple[list[int], list[int]]:
        """The order in which samples are laid out, and the tokens that each shares with the one before it."""
        if self.packs and self.share_prefixes:
            order, shared = prefixes.walk(samples)
            if prefixes.pays(sum(shared), samples):
                return order, shared
        return list(range(len(samples))), [0] * len(samples)

    def count_positions(self, samples: Sequence[Sample]) -> int:
        """Returns the positions in the batch of `samples`, padding included."""
        return math.prod(self._compute_shape(samples, self.shared_tokens(samples)[1]))

    def _compute_shape(self, samples: Sequence[Sample], shared: Sequence[int]) -> tuple[int, int]:
        if self.packs or not samples:
            return 1, self.row_length(sum(map(len, samples)) - sum(shared))
        return len(samples), self.row_length(max(map(len, samples)))

    def __call__(
        self, items: Sequence[Sample | Mapping[str, Any]], weights: Sequence[float] | np.ndarray | None = None
    ) -> Batch:
        """`weights` gives each sample's targets their weight in the loss. By default the loss is their mean."""
        samples = [self._truncated(item) for item in items]
        order, shared = self.shared_tokens(samples)
        shape = self._compute_shape(samples, shared)

        placed = []
        paths = []  # for each segment, the positions of its keys
        queries = []
        path = np.empty(0, np.int64)
        end = 0
        for index, common in zip(order, shared, strict=True):
            own = np.arange(end, end + len(samples[index]) - common)
            path = np.concatenate([path[:common], own])
            placed.append(_Placed(index, path, common))
            end += len(own)
            padding = np.arange(end, end if self.packs else end + -end % shape[1])
            end += len(padding)
            paths += [path, padding]
            queries += [len(own), len(padding)]
        paths.append(np.arange(end, math.prod(shape)))
        queries.append(len(paths[-1]))
        paths = [path for path, count in zip(paths, queries, strict=True) if count]
        gather = torch.from_numpy(np.concatenate(paths)) if any(shared) else None

        def laid_out(values: Sequence[np.ndarray | None], fill: int = 0, dtype: type = np.int64) -> Tensor:
            """From an array for each sample."""
            row: np.ndarray = np.full(math.prod(shape), fill, dtype)
            for place in placed:
                if (own := values[place.index]) is not None:
                    row[place.path[place.shared :]] = own[place.shared :]
            return torch.from_numpy(row).view(shape)

        extras = {}
        token_extras = [sample.token_extras for sample in samples]
        for name in dict.fromkeys(name for own in token_extras for name in own):
            arrays = [own.get(name) for own in token_extras]
            extras[name] = laid_out(arrays, dtype=_common_dtype(arrays))
        targets = self._targets(samples, placed, merge=any(shared))
        if weights is None:
            counts = torch.bincount(targets.samples, minlength=len(samples)).numpy()
            copies = np.array([sample.weight for sample in samples])
            weights = copies / (counts @ copies or 1)
        return Batch(
            input_ids=laid_out([sample.input_ids for sample in samples], self.pad_token_id),
            position_ids=laid_out([np.arange(len(sample)) for sample in samples]),
            extras=extras,
            owners=laid_out([np.full(len(sample), index) for index, sample in enumerate(samples)], -1),
            segments=segments([count for count in queries if count], list(map(len, paths)), gather),
            targets=targets,
            weights=torch.tensor(weights, dtype=torch.float32),
            samples=samples,
        )

    def _truncated(self, item: Sample | Mapping[str, Any]) -> Sample:
        if not isinstance(item, Sample):
            extras = {name: value for name, value in item.items() if _is_extra(name, value, len(item["input_ids"]))}
            item = Sample(item["input_ids"], item.get("labels", item["input_ids"]), extras)
        require(0 < len(item) == len(item.labels), "A sample needs input_ids, and labels of the same length.")
        return item.take(slice(self.max_length)) if self.max_length and len(item) > self.max_length else item

    def _targets(self, samples: Sequence[Sample], placed: Sequence[_Placed], merge: bool) -> Targets:
        """With `merge`, uses that agree in position, token and extras become one target."""
        nothing = np.empty(0, np.int64)
        positions = [nothing]
        tokens = [nothing]
        users = [nothing]
        extras: dict[str, list[np.ndarray]] = {name: [] for name in self.target_extras}
        shift = 1 if self.shift else 0
        for place in placed:
            sample = samples[place.index]
            trained = np.flatnonzero(sample.labels[shift:] != IGNORED)
            positions.append(place.path[trained])
            tokens.append(sample.labels[trained + shift])
            users.append(np.full_like(trained, place.index))
            for name, values in extras.items():
                values.append(sample.numbers(name)[trained + shift])

        columns = [np.concatenate(positions), np.concatenate(tokens)]
        columns += [_joined(values) for values in extras.values()]
        uses = np.arange(len(columns[0]))
        if merge:
            keys = columns[0] << 32 | columns[1]
            for column in columns[2:]:
                ranks = np.unique(column, axis=0, return_inverse=True)[1]
                keys = np.unique(keys, return_inverse=True)[1] << 32 | ranks
            _, first, uses = np.unique(keys, return_index=True, return_inverse=True)
            columns = [column[first] for column in columns]
        return Targets(
            positions=torch.from_numpy(columns[0]),
            tokens=torch.from_numpy(columns[1]),
            uses=torch.from_numpy(uses),
            samples=torch.from_numpy(np.concatenate(users)),
            extras=dict(zip(extras, map(torch.from_numpy, columns[2:]), strict=True)),
        )


def _is_extra(name: str, value: Any, tokens: int) -> bool:
    """Whether a dict's entry is a number, or one for each token. A data set's row may hold anything else too."""
    if isinstance(value, list | np.ndarray):
        return name not in ("input_ids", "labels") and len(value) == tokens and isinstance(value[0], Real)
    return isinstance(value, Real)


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    """The samples' values for their targets, end to end. Rows are padded to the longest."""
    if not parts:
        return np.empty(0, np.int64)
    if parts[0].ndim == 2:
        width = max(part.shape[1] for part in parts)
        parts = [np.pad(part, [(0, 0), (0, width - part.shape[1])], constant_values=IGNORED) for part in parts]
    return np.concatenate(parts).astype(_common_dtype(parts))


def _common_dtype(arrays: Sequence[np.ndarray | None]) -> type:
    kinds = {array.dtype.kind for array in arrays if array is not None}
    if kinds == {"b"}:
        return np.bool_
    return np.float32 if "f" in kinds else np.int64


def segments(
    queries: Sequence[int], keys: Sequence[int], gather: Tensor | None, starts: Sequence[int] | None = None
) -> Segments:
    """By default a segment's queries are the last of its keys."""
    last = tuple(key - query for query, key in zip(queries, keys, strict=True))
    starts = last if starts is None else tuple(starts)
    query_bounds, key_bounds = (torch.tensor([0, *sizes]).cumsum(0).int() for sizes in (queries, keys))
    return Segments(
        queries=tuple(queries),
        keys=tuple(keys),
        starts=starts,
        query_bounds=query_bounds,
        key_bounds=key_bounds,
        longest_query=max(*queries, 2),  # at 1 the flash kernel takes its path for decoding
        longest_key=max(*keys, 2),
        aligned=starts == last,
        long=gather is None and max(queries) >= LONG_SEGMENT,
        gather=gather,
    )


def one_row(batch: Batch, padding: int = 0) -> Batch:
    """The rows laid end to end, then a segment of `padding` more positions."""
    old = batch.segments
    gather = None if old.gather is None else pad(old.gather, (0, padding), value=batch.input_ids.numel())
    return replace(
        batch.map_positions(lambda values, fill: pad(values.view(1, -1), (0, padding), value=fill)),
        segments=segments([*old.queries, padding], [*old.keys, padding], gather) if padding else old,
    )
