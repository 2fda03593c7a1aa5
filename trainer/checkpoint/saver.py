"""Saves checkpoints while training goes on.

Each rank copies its tensors, and a thread writes them and then a receipt. The first rank's thread waits for all
receipts before it names the folder. They meet on disk, since a collective in a thread could cross training's own.
"""

import json
import math
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from trainer.checkpoint.format import FORMAT, STATE, SUMS, checksums, folder_of, publish_checkpoint, write_tensors
from trainer.checkpoint.tensors import Tensors, whole
from trainer.files import aside, discard, flush, writing
from trainer.host import spare_memory
from trainer.parallel.mesh import Mesh
from trainer.recipe import require

Shapes = dict[str, list[tuple[torch.Size, torch.dtype]]]
LAG_SECONDS = 120  # how long a network file system may take to show another node's file
GRACE_SECONDS = 5  # how long a failing run waits for ranks that may be dead


@dataclass(frozen=True)
class Pending:
    """A save that is under way."""

    partial: Path
    written: Future[None]  # this rank's tensors
    committed: Future[None]


class Saver:
    """`files` go into every checkpoint, and `log` is flushed before one becomes visible. All ranks call all methods."""

    def __init__(self, root: Path, mesh: Mesh, files: dict[str, bytes], log: Path) -> None:
        self.root = root
        self.mesh = mesh
        self.files = files
        self.log = log
        self.launch_id = mesh.on_first(lambda: uuid.uuid4().hex[:8])  # keeps out what an earlier launch still writes
        self._thread = ThreadPoolExecutor(1)
        self._pending: Pending | None = None
        self._copies: Future[Tensors | None] | None = None
        self.shapes: Shapes | None = None  # of the memory reserved for copies
        self._deadline = math.inf

    def save(
        self, step: int, tensors: Tensors, state: dict[str, Any], afterwards: Callable[[], None], background: bool
    ) -> None:
        self.wait()
        folder = folder_of(self.root, step)
        partial = aside(folder, self.launch_id)
        text = json.dumps({"format": FORMAT} | state, indent=1)
        copies = self._copy(tensors) if background else None
        self._deadline = math.inf
        written = self._thread.submit(self._write, partial, folder, copies or tensors)
        committed = self._thread.submit(self._commit, partial, folder, text, afterwards, written)
        self._pending = Pending(partial, written, committed)
        if not background:
            self.wait()
        elif copies is None:
            written.exception()  # waits; any error is raised on all ranks at the next step

    @property
    def is_pending(self) -> bool:
        return self._pending is not None

    @property
    def failed(self) -> bool:
        """On this rank. `wait` then raises the error on all."""
        if self._pending is None:
            return False
        return any(part.done() and part.exception() for part in (self._pending.written, self._pending.committed))

    def wait(self) -> None:
        if self._pending:
            self.mesh.on_all(self._pending.written.result)
            self._deadline = time.monotonic() + LAG_SECONDS
            self.mesh.on_all(self._pending.committed.result)
            self._pending = None

    def close(self) -> None:
        """Lets a save that is under way end, with no collective, and frees the copies."""
        if self._pending:
            self._pending.written.exception()
            self._deadline = time.monotonic() + GRACE_SECONDS
        self._thread.shutdown()
        self._copies = None
        if self._pending and self.mesh.rank == 0:
            discard(self._pending.partial)

    def reserve(self, tensors: Tensors) -> Future[Tensors | None]:
        """Gets the memory for a copy ready in the thread: touching new memory can take longer than writing it."""
        shapes = {key: [(part.shape, part.dtype) for part in parts] for key, parts in tensors.items()}
        if self._copies is None or shapes != self.shapes:
            self.shapes = shapes
            self._copies = self._thread.submit(_allocate, shapes)
        return self._copies

    def _copy(self, tensors: Tensors) -> Tensors | None:
        copies = self.reserve(tensors).result()
        for key, parts in (copies or {}).items():
            for copy, part in zip(parts, tensors[key], strict=True):
                copy.copy_(part)
        return copies

    def _write(self, partial: Path, folder: Path, tensors: Tensors) -> None:
        rank = self.mesh.rank
        with writing(folder):
            partial.mkdir(parents=True, exist_ok=True)
            stored = ((key, whole(parts)) for key, parts in tensors.items())
            receipt = partial / f"{rank}.writing"
            receipt.write_text(checksums(partial, write_tensors(partial, rank, stored)))
            receipt.rename(receipt.with_suffix(".receipt"))

    def _commit(
        self, partial: Path, folder: Path, state: str, afterwards: Callable[[], None], written: Future[None]
    ) -> None:
        if self.mesh.rank or written.exception():
            return
        with writing(folder):
            while len(receipts := sorted(partial.glob("*.receipt"))) < self.mesh.size:
                unseen = f"Not every rank's files appeared in {self.root}. Put output_dir where all nodes share it."
                require(time.monotonic() < self._deadline, unseen)
                time.sleep(0.01)
            files = {partial / name: content for name, content in (self.files | {STATE: state.encode()}).items()}
            for path, content in files.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            sums = "".join(receipt.read_text() for receipt in receipts) + checksums(partial, files)
            (partial / SUMS).write_bytes(sums.encode())
            for receipt in receipts:
                receipt.unlink()
            flush(self.log, self.root.parent)
            publish_checkpoint(partial, folder)
            afterwards()


def _allocate(shapes: Shapes) -> Tensors | None:
    """None if the host has no room, and then a save writes the tensors themselves."""
    size = sum(shape.numel() * dtype.itemsize for parts in shapes.values() for shape, dtype in parts)
    if size > spare_memory() / 2:
        return None
    return {key: [torch.zeros(shape, dtype=dtype) for shape, dtype in parts] for key, parts in shapes.items()}
