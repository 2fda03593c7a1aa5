"""Checkpoints on disk: safetensors files and JSON, with a checksum for each."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from trainer.console import say
from trainer.errors import UserError
from trainer.files import aside, discard, flush, publish
from trainer.recipe import require
from trainer.state import History

FORMAT = 1
STATE = "state.json"
SUMS = "SHA256SUMS"
REPLACED_SUFFIX = ".replaced"
FILE_BYTES = 2**30  # a save that makes no copy holds about this much on the host at a time


@dataclass
class Checkpoint:
    folder: Path

    @cached_property
    def state(self) -> dict[str, Any]:
        state = json.loads((self.folder / STATE).read_bytes())
        newer = f"{self.folder} has checkpoint format {state['format']}, and this packtune reads up to {FORMAT}"
        require(state["format"] <= FORMAT, f"{newer}. Upgrade packtune.")
        return state

    @property
    def history(self) -> History:
        return History(**self.state["record"])

    def damage(self) -> str | None:
        try:
            text = (self.folder / SUMS).read_text("utf-8", "replace")
            listed = {name: digest for digest, name in re.findall(r"([0-9a-f]{64})  (.+)\n", text)}
            # The state comes last, so a list that was cut short lacks it.
            if STATE not in listed or len(listed) != text.count("\n"):
                return f"{SUMS} is incomplete"
            with ThreadPoolExecutor(8) as pool:
                found = list(pool.map(compute_checksum, [self.folder / name for name in listed]))
        except FileNotFoundError as error:
            return f"{Path(error.filename).name} is missing"
        except OSError as error:
            raise UserError(f"{error.filename} cannot be read: {error.strerror}. Fix that, and run again.") from error
        changed = [name for name, digest in zip(listed, found, strict=True) if digest != listed[name]]
        return f"{changed[0]} does not match its checksum" if changed else None

    @cached_property
    def pieces(self) -> dict[str, list[Tensor]]:
        """Views of the files. A sharded tensor has a piece from each rank, cut along its first dimension."""
        pieces = defaultdict(list)
        for path in sorted(self.folder.glob("rank-*.safetensors")):
            for key, piece in load_file(path).items():
                pieces[key].append(piece)
        return dict(pieces)

    def shape(self, key: str) -> tuple[int, ...]:
        first = self.pieces[key][0]
        return (sum(map(len, self.pieces[key])), *first.shape[1:]) if first.ndim else ()

    def tensor(self, key: str) -> Tensor:
        return joined(self.pieces[key])

    def rows(self, key: str, start: int, stop: int) -> Tensor:
        """Reads no more than these rows, however the tensor was cut."""
        parts = []
        for piece in self.pieces[key]:
            parts.append(piece[max(start, 0) : max(stop, 0)])
            start -= len(piece)
            stop -= len(piece)
        return torch.cat(parts)


def joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def folder_of(root: Path, step: int) -> Path:
    return root / f"step-{step:08d}"


def saved_steps(root: Path) -> list[int]:
    """Newest first."""
    names = (re.fullmatch(r"step-(\d{8,})", path.name) for path in root.glob("step-*"))
    return sorted((int(name[1]) for name in names if name), reverse=True)


def newest_whole(root: Path) -> Checkpoint | None:
    for step in saved_steps(root):
        checkpoint = Checkpoint(folder_of(root, step))
        if not (damage := checkpoint.damage()):
            return checkpoint
        say(f"Passing over {checkpoint.folder}, which is damaged: {damage}.")
    return None


def in_files(tensors: Iterable[tuple[str, Tensor]], limit: float) -> Iterator[dict[str, Tensor]]:
    """The contents of safetensors files of about `limit` bytes. Each is emptied when the next is asked for."""
    waiting: dict[str, Tensor] = {}
    storages: set[int] = set()
    size = 0
    for key, tensor in tensors:
        if waiting and size + tensor.nbytes > limit:
            yield waiting
            waiting.clear()
            storages.clear()
            size = 0
        tensor = tensor.cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        waiting[key] = tensor.clone() if storage in storages else tensor  # safetensors refuses shared memory
        storages.add(storage)
        size += tensor.nbytes
    yield waiting


def write_tensors(folder: Path, rank: int, tensors: Iterable[tuple[str, Tensor]]) -> list[Path]:
    paths = []
    for number, content in enumerate(in_files(tensors, FILE_BYTES)):
        paths.append(folder / f"rank-{rank:05d}-{number:04d}.safetensors")
        save_file(content, paths[-1])
    return paths


def checksums(folder: Path, paths: Collection[Path]) -> str:
    """Flushes the files, and lists them as `sha256sum` does."""
    flush(*paths)
    return "".join(f"{compute_checksum(path)}  {path.relative_to(folder).as_posix()}\n" for path in paths)


def compute_checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(2**24):  # large, since after each one this thread has to win the GIL back
            digest.update(block)
    return digest.hexdigest()


def publish_checkpoint(partial: Path, directory: Path) -> None:
    """Renames `partial` to `directory`. A step is saved a second time if its evaluation completes after a resume."""
    if directory.exists():
        flush(*partial.rglob("*"))
        directory.rename(directory.with_suffix(REPLACED_SUFFIX))
    publish(partial, directory)
    recover_replaced_checkpoints(directory.parent)


def recover_replaced_checkpoints(root: Path) -> None:
    """Deletes each checkpoint that was replaced, or restores it if the process died before its replacement appeared."""
    for path in list(root.glob(f"step-*{REPLACED_SUFFIX}")):
        if path.with_suffix("").exists():
            discard(path)
        else:
            path.rename(path.with_suffix(""))


def prune(root: Path, keep: int, spared: Collection[int]) -> None:
    """Leaves the newest `keep` checkpoints, and those of the `spared` steps."""
    for step in saved_steps(root)[keep:]:
        if step not in spared:
            folder = folder_of(root, step)
            discard(folder.rename(aside(folder)))  # a half-deleted one must not look like a checkpoint
