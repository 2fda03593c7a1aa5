"""The types that cross module borders: a sample, a step, and a micro-batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from trainer.errors import UserError

IGNORED = -100


@dataclass(frozen=True)
class Picture:
    """A picture in a sample. Its pixels stay where the data has them."""

    digest: str  # of its file's bytes
    start: int  # the sample's first placeholder for it
    end: int  # past its last one; some processors put other tokens between them
    tokens: int  # its placeholders
    grid: tuple[int, ...]  # of its patches, for a model whose positions follow that
    path: str  # empty if the data itself holds the bytes
    read: Callable[[], bytes] = field(compare=False, repr=False)


@dataclass(frozen=True)
class Sample:
    """One tokenized sequence. Lists are accepted and held as arrays.

    `labels` is as long as `input_ids` and unshifted: a token to predict stands at its own position, and every
    other position holds -100. For classification, the first label is the class and the rest are -100.

    `extras` travel with the sample by name. An array holds a number for each token, aligned like `labels`.
    Any other value belongs to the whole sample. A loss reads a tuple of numbers as a row, padded with -100.
    """

    input_ids: np.ndarray
    labels: np.ndarray
    extras: Mapping[str, Any] = field(default_factory=dict)
    source: str = ""  # "file:line"
    pictures: tuple[Picture, ...] = ()

    def __post_init__(self) -> None:
        extras = {name: np.asarray(value) if isinstance(value, list) else value for name, value in self.extras.items()}
        object.__setattr__(self, "input_ids", np.asarray(self.input_ids))
        object.__setattr__(self, "labels", np.asarray(self.labels))
        object.__setattr__(self, "extras", extras)

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def weight(self) -> float:
        """How many copies of itself the sample counts as."""
        return float(self.extras.get("weight", 1.0))

    @property
    def token_extras(self) -> dict[str, np.ndarray]:
        return {name: value for name, value in self.extras.items() if isinstance(value, np.ndarray)}

    def numbers(self, name: str) -> np.ndarray:
        """An extra as a number (a tuple: a row) for each token, whether it was given so or for the whole sample."""
        extra = self.weight if name == "weight" else self.extras.get(name)
        values = np.asarray((IGNORED,) if isinstance(extra, tuple) and not extra else extra)
        if values.dtype.kind not in "biuf":
            found = f"it is {self.extras[name]!r}" if name in self.extras else "the sample has none"
            place = f"{self.source}: " if self.source else ""
            raise UserError(f"{place}the loss reads {name}, and {found}. Have render return it, as numbers.")
        return np.broadcast_to(values, (len(self), len(values)) if isinstance(extra, tuple) else len(self))

    def take(self, where: slice | np.ndarray) -> Sample:
        """Some of the tokens, with their labels and extras. A cut that would go through a picture falls before it."""
        pictures = self.pictures
        if pictures:
            if not isinstance(where, slice) or where.start or where.step:
                raise ValueError("Of a sample with pictures, only the beginning can be taken.")
            end = where.indices(len(self))[1]
            pictures = tuple(picture for picture in self.pictures if picture.end <= end)
            where = slice(min([end, *(picture.start for picture in self.pictures[len(pictures) :])]))
        taken = {name: values[where] for name, values in self.token_extras.items()}
        return Sample(self.input_ids[where], self.labels[where], {**self.extras, **taken}, self.source, pictures)


def distinct_ids(input_ids: np.ndarray, pictures: Sequence[Picture]) -> np.ndarray:
    """For comparing texts: the ids, with each picture's digest in place of its first placeholder."""
    if not pictures:
        return input_ids
    ids = input_ids.astype(np.int64)
    for picture in pictures:
        ids[picture.start] = -int(picture.digest[:15], 16)
    return ids


@dataclass(frozen=True)
class Step:
    """The samples of one optimizer step, over all ranks."""

    samples: Sequence[Sample]
    weights: np.ndarray  # [samples] the weight in the loss of each of a sample's targets
    metrics: Mapping[str, float] = field(default_factory=dict)  # of how the samples were made

    @cached_property
    def copies(self) -> np.ndarray:
        return np.array([sample.weight for sample in self.samples])


def on_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy that the host does not wait for."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Rows(Protocol):
    """A tensor, or something that computes just the rows that it is asked for."""

    def __getitem__(self, rows: Any, /) -> Tensor: ...


@dataclass(frozen=True)
class Tensors:
    """A bundle whose tensors move together."""

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed: dict[str, Any] = {}
        for entry in fields(self):
            value = getattr(self, entry.name)
            if isinstance(value, Tensor):
                changed[entry.name] = change(value)
            elif isinstance(value, Tensors):
                changed[entry.name] = value.map(change)
            elif isinstance(value, dict):
                changed[entry.name] = {name: change(tensor) for name, tensor in value.items()}
        return replace(self, **changed)

    def to(self, device: torch.device) -> Self:
        return self.map(lambda tensor: on_device(tensor, device))


@dataclass(frozen=True)
class Segments(Tensors):
    """Who attends to whom, over the rows laid end to end. Padding forms segments of its own.

    A segment is a run of queries and the keys that they may see. The two are the same tokens, unless a prefix is
    shared or the row is sharded: then `gather` lists each segment's keys.
    """

    queries: tuple[int, ...]
    keys: tuple[int, ...]
    starts: tuple[int, ...]  # where a segment's first query stands among its keys
    query_bounds: Tensor  # [segments + 1] int32
    key_bounds: Tensor  # [segments + 1] int32
    longest_query: int  # upper bounds, for the flash kernel's grid
    longest_key: int
    aligned: bool  # every segment's queries are the last of its keys
    long: bool  # whole segments, some long enough to be worth a kernel call of their own
    gather: Tensor | None = None  # [sum(keys)]
    outputs: Tensor | None = None  # the positions whose final hidden states are read; None for all
    exchange: Callable[..., Tensor] | None = None  # wraps attention when the row is sharded
    two_way: TwoWay | None = None
    keeps_keys: bool = False  # the memory plan has room to keep the gathered keys for the backward pass


@dataclass(frozen=True)
class TwoWay(Tensors):
    """The queries of pictures, in a model where those also see the rest of their picture."""

    queries: Tensor  # among those that the attention kernel gets
    segments: Segments  # one for each picture, whose keys run to that picture's end
    windows: tuple[int | None, ...]  # of the layers that attend so
    longest_picture: int


@dataclass(frozen=True)
class PictureInputs(Tensors):
    """What the model needs, beside the ids, for rows with pictures."""

    pictures: tuple[Picture, ...]  # whose features the rows read, each once
    feature_rows: Tensor  # [placeholders] into those features laid end to end
    keywords: dict[str, Tensor]  # the token types, and positions of several axes
    by_row: tuple[tuple[Picture, ...], ...] = ()  # in place of `pictures`, for a model that is given their pixels


@dataclass(frozen=True)
class Targets(Tensors):
    """What to predict. Samples that share a prefix use the same target, so uses are listed apart."""

    positions: Tensor  # [targets] into the rows laid end to end
    tokens: Tensor  # [targets]
    uses: Tensor  # [uses] the target of each use
    samples: Tensor  # [uses] the sample of each use
    extras: Mapping[str, Rows]  # [targets] those that the loss reads

    def __len__(self) -> int:
        return len(self.positions)

    def weigh(self, sample_weights: Tensor) -> Tensor:
        """[samples] weights to [targets] weights."""
        return sample_weights.new_zeros(len(self)).index_add_(0, self.uses, sample_weights[self.samples])

    def total(self, values: Tensor, samples: int) -> Tensor:
        """[targets, k] values to [samples, k] sums."""
        sums = values.double().new_zeros(samples, values.shape[1])
        return sums.index_add_(0, self.samples, values[self.uses].double())


@dataclass(frozen=True)
class Batch(Tensors):
    """A micro-batch: what one device, or one group of sequence ranks, runs at once."""

    input_ids: Tensor  # [rows, length]
    position_ids: Tensor  # [rows, length]
    extras: dict[str, Tensor]  # [rows, length] the samples' numbers for each token; 0 where there is none
    owners: Tensor  # [rows, length] the sample at each position; -1 is padding
    segments: Segments
    targets: Targets
    weights: Tensor  # [samples] the weight in the loss of each of a sample's targets
    samples: Sequence[Sample] = ()  # that it was made of
    picture_inputs: PictureInputs | None = None

    @property
    def has_pictures(self) -> bool:
        return any(sample.pictures for sample in self.samples)

    def map_positions(self, change: Callable[[Tensor, int], Tensor]) -> Batch:
        """Changes each [rows, length] tensor. `change` also gets the value that padding has in it."""
        return replace(
            self,
            input_ids=change(self.input_ids, 0),
            position_ids=change(self.position_ids, 0),
            extras={name: change(values, 0) for name, values in self.extras.items()},
            owners=change(self.owners, -1),
        )

    @property
    def attention_mask(self) -> Tensor:
        return (self.owners >= 0).long()

    @property
    def labels(self) -> Tensor:
        """Unshifted labels, as a transformers language model takes them."""
        if self.segments.gather is not None:
            raise ValueError("With shared prefixes a position can have several targets; read `targets` instead.")
        labels = self.input_ids.new_full((self.input_ids.numel(),), IGNORED)
        labels[self.targets.positions + 1] = self.targets.tokens
        return labels.view_as(self.input_ids)
