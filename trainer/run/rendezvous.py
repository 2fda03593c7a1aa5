"""Coordinates ranks after an exception, through the process group's store.

Collectives cannot do that: other ranks may be blocked in one, or the failed rank may have left one incomplete.
"""

import itertools
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from trainer.optim.several import has_own_state_dict, members
from trainer.parallel.mesh import Mesh
from trainer.state import Training

T = TypeVar("T")
ARRIVAL_TIMEOUT = timedelta(seconds=20)
SAVE_TIMEOUT = timedelta(minutes=30)
ALL_RANKS = "all"


@dataclass(frozen=True, kw_only=True)
class StoreMesh(Mesh):
    """A mesh whose `all_gather`, `on_all` and `on_first` use no collective."""

    store: dist.Store
    call_indices: Iterator[int] = field(default_factory=itertools.count)

    def all_gather(self, value: T) -> list[T]:
        call_index = next(self.call_indices)
        keys = [f"gather/{call_index}/{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], pickle.dumps(value))  # type: ignore[arg-type]
        self.store.wait(keys, SAVE_TIMEOUT)
        return [pickle.loads(self.store.get(key)) for key in keys]


def is_replicated(training: Training) -> bool:
    """Whether this rank holds all weights and all optimizer state, and so can save alone."""
    return not training.engine.network.sharded and all(
        not has_own_state_dict(optimizer)
        and all(parameter in optimizer.state for group in optimizer.param_groups for parameter in group["params"])
        for optimizer in members(training.update.optimizer)
    )


@contextmanager
def select_saving_ranks(mesh: Mesh, launch_id: str, step: int) -> Iterator[Mesh | None]:
    """Yields the mesh over which this rank saves `step`, or None if another rank saves alone.

    That is all ranks if all arrive at `step` within `ARRIVAL_TIMEOUT`, and otherwise the first one that times out.
    """
    if mesh.size == 1:
        yield mesh
        return
    assert dist.group.WORLD
    store = dist.PrefixStore(f"packtune/{launch_id}", dist.group.WORLD.get_group_store())
    if store.add(f"arrivals/{step}", 1) == mesh.size:
        store.compare_set("writer", "", ALL_RANKS)
    with suppress(RuntimeError):  # the timeout
        store.wait(["writer"], ARRIVAL_TIMEOUT)
    writer = store.compare_set("writer", "", str(mesh.rank)).decode()
    if writer == ALL_RANKS:
        yield StoreMesh(mesh.device, mesh.rank, mesh.size, mesh.sequence, store=store)
    elif writer == str(mesh.rank):
        try:
            yield Mesh(mesh.device)
        finally:
            store.set("saved", "")
    else:
        store.wait(["saved"], SAVE_TIMEOUT)  # a launcher kills all ranks once one has exited
        yield None
