"""Keeps pictures' features for as long as they are good: through a step and, for a frozen tower, across epochs."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.batch import Picture, on_device
from trainer.model.patches import Patches
from trainer.model.vision.pixels import Pixels
from trainer.model.vision.tower import Tables, Tower

# Placeholders whose pictures share a call of the tower. A CPU gains nothing by it, and alone a picture has the same
# bits whatever was cached, so a resumed run stays identical.
TOGETHER = {"cuda": 4096, "cpu": 0}


@dataclass(frozen=True)
class _Held:
    tables: Tables  # on the device
    inputs: dict[str, Tensor] | None = None  # on the host, for a trained tower's backward pass


class Features:
    """A trained tower's features are leaves. After their last use it runs again, one picture at a time, and goes
    straight back. So its activations never stand beside the language model's, whatever the number of pictures.
    """

    def __init__(self, tower: Tower, pixels: Pixels) -> None:
        self._tower = tower
        self._pixels = pixels
        self._uses: Counter[str] = Counter()  # by digest, the passes still to come
        self._held: dict[str, _Held] = {}
        # An epoch meets each picture once, so a full cache that made room for new ones would never be hit.
        self._cache: dict[str, Tables] = {}
        self._room = 0.0

    def start_caching(self, cache_bytes: float) -> None:
        self._room = 0.0 if self._tower.trains else cache_bytes

    def is_cached(self, picture: Picture) -> bool:
        return picture.digest in self._cache

    def expect(self, pictures: Iterable[Picture]) -> None:
        """Each picture once for each pass that will `release` it. The weights may have changed."""
        self._uses = Counter(picture.digest for picture in pictures)
        self._held = {}

    def __call__(self, pictures: Sequence[Picture]) -> Tables:
        """Those of the pictures, end to end."""
        found = {picture.digest: self._known(picture) for picture in pictures}
        for group, inputs in self._groups([picture for picture in pictures if found[picture.digest] is None]):
            with torch.no_grad():
                encoded = self._tower(group, inputs)
            for picture, own_inputs, tables in zip(group, inputs, encoded, strict=True):
                found[picture.digest] = self._keep(picture, own_inputs, tables)
        held = {digest: entry for digest, entry in found.items() if entry}
        self._held |= {digest: entry for digest, entry in held.items() if self._uses[digest] > 0}
        return [torch.cat(tables) for tables in zip(*(entry.tables for entry in held.values()), strict=True)]

    def release(self, pictures: Sequence[Picture]) -> None:
        """After a pass. Adds a trained tower's gradient for the pictures that no later pass reads."""
        for picture in pictures:
            self._uses[picture.digest] -= 1
            held = None if self._uses[picture.digest] else self._held.pop(picture.digest, None)
            if held and held.inputs and held.tables[0].grad is not None:
                (tables,) = self._tower([picture], [held.inputs])
                for_backward = [
                    (table, leaf.grad) for table, leaf in zip(tables, held.tables, strict=True) if table.requires_grad
                ]
                torch.autograd.backward(*zip(*for_backward, strict=True))  # type: ignore[arg-type]

    @contextmanager
    def other_weights(self) -> Iterator[None]:
        """Around a pass with other values in the trained weights."""
        with Patches() as patches:
            if self._tower.trains:
                patches.set(self, "_held", {})
            yield

    def _known(self, picture: Picture) -> _Held | None:
        if picture.digest in self._held or picture.digest not in self._cache:
            return self._held.get(picture.digest)
        return _Held([on_device(table, self._tower.device) for table in self._cache[picture.digest]])

    def _keep(self, picture: Picture, inputs: dict[str, Tensor], tables: Tables) -> _Held:
        if self._tower.trains:
            return _Held([table.detach().requires_grad_() for table in tables], inputs)
        size = sum(table.nbytes for table in tables)
        if size <= self._room:
            self._cache[picture.digest] = [table.to("cpu", copy=True) for table in tables]
            self._room -= size
        return _Held(tables)

    def _groups(self, pictures: list[Picture]) -> Iterator[tuple[list[Picture], list[dict[str, Tensor]]]]:
        """Pictures whose inputs can be joined, with those inputs."""
        waiting: dict[tuple[torch.Size, ...], tuple[list[Picture], list[dict[str, Tensor]]]] = {}
        for picture in pictures:
            inputs = self._pixels.take([[picture]])
            shapes = tuple(tensor.shape[1:] for tensor in inputs.values())
            group, of_group = waiting.setdefault(shapes, ([], []))
            group.append(picture)
            of_group.append(inputs)
            most = TOGETHER[self._tower.device.type] if self._tower.knows_form else 0
            if sum(member.tokens for members, _ in waiting.values() for member in members) >= most:
                yield from waiting.values()
                waiting = {}
        yield from waiting.values()
