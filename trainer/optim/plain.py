"""Work on split master weights in plain torch. Large tensors are cut and small ones joined, into chunks of one size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw as torch_adamw

from trainer.optim.masters import Split, joined, spans, split
from trainer.rounding import chunk_elements, offsets_at

CHUNK_BYTES = 26  # of temporaries, for each element of a chunk


@dataclass(frozen=True)
class Settings:
    """Of one AdamW step for one group."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    steps_done: Tensor
    grad_scale: Tensor  # gradients are divided by it
    found_inf: Tensor  # 1 to change nothing, else 0


class Slot(NamedTuple):
    """What AdamW reads of a parameter beside its weight. All are flat."""

    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


@dataclass(frozen=True)
class _Chunk:
    parts: list[Split]
    places: list[tuple[int, slice]]  # for each part, the split that it is of, and where

    def offsets(self) -> Tensor:
        return offsets_at(torch.cat([part.indices() for part in self.parts]))

    def weights(self) -> Tensor:
        return torch.cat([part.weight for part in self.parts])

    def masters(self, offsets: Tensor) -> Tensor:
        return joined(self.weights(), torch.cat([part.remainder for part in self.parts]), offsets)

    def assign(self, masters: Tensor, offsets: Tensor) -> None:
        weights, remainders = split(masters, self.parts[0].remainder.dtype, offsets)
        self.scatter(weights, [part.weight for part in self.parts])
        self.scatter(remainders, [part.remainder for part in self.parts])

    def cut(self, values: Tensor) -> list[Tensor]:
        return list(values.split([len(part.weight) for part in self.parts]))

    def scatter(self, values: Tensor, targets: list[Tensor]) -> None:
        sizes = [len(target) for target in targets]
        torch.split_with_sizes_copy(values.to(targets[0].dtype), sizes, out=targets)


def _chunks(splits: Sequence[Split]) -> Iterator[_Chunk]:
    """The splits must agree in their dtypes."""
    chunk = _Chunk([], [])
    size = 0
    for number, whole in enumerate(splits):
        for span in spans(whole.weight):
            length = span.stop - span.start
            if size + length > chunk_elements(whole.weight.device):
                yield chunk
                chunk = _Chunk([], [])
                size = 0
            chunk.parts.append(whole.part(span))
            chunk.places.append((number, span))
            size += length
    if size:
        yield chunk


def unround(splits: Sequence[Split]) -> None:
    """Overwrites fp32 weights with their masters."""
    for chunk in _chunks(splits):
        chunk.scatter(chunk.masters(chunk.offsets()), [part.weight for part in chunk.parts])


def reround(splits: Sequence[Split]) -> None:
    """Splits the masters that fp32 weights hold."""
    for chunk in _chunks(splits):
        chunk.assign(chunk.weights(), chunk.offsets())


def adamw(splits: Sequence[Split], slots: Sequence[Slot], settings: Settings) -> None:
    for chunk in _chunks(splits):
        parts = [Slot(*(tensor[span] for tensor in slots[number])) for number, span in chunk.places]
        _adamw_chunk(chunk, parts, settings)


def _adamw_chunk(chunk: _Chunk, slots: list[Slot], settings: Settings) -> None:
    offsets = chunk.offsets()
    masters = chunk.masters(offsets)
    grads = chunk.cut(torch.cat([slot.grad for slot in slots]).float())
    slots = [slot._replace(grad=grad) for slot, grad in zip(slots, grads, strict=True)]
    fp32_adamw(chunk.cut(masters), slots, settings)
    del grads, slots
    chunk.assign(masters, offsets)


def fp32_adamw(weights: list[Tensor], slots: Sequence[Slot], settings: Settings) -> None:
    torch_adamw(
        params=weights,
        grads=[slot.grad for slot in slots],
        exp_avgs=[slot.exp_avg for slot in slots],
        exp_avg_sqs=[slot.exp_avg_sq for slot in slots],
        max_exp_avg_sqs=[],
        state_steps=list(settings.steps_done.repeat(len(slots))),  # copies, since torch counts on in them
        fused=True,
        grad_scale=settings.grad_scale,
        found_inf=settings.found_inf,
        amsgrad=False,
        beta1=settings.beta1,
        beta2=settings.beta2,
        lr=settings.lr,
        weight_decay=settings.weight_decay,
        eps=settings.eps,
        maximize=False,
    )
