"""Where prepared data is kept: written once under a lock, checked when read, private, and bounded."""

import atexit
import contextlib
import errno
import hashlib
import itertools
import json
import math
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import Timeout

from trainer.console import say
from trainer.data.store import leases
from trainer.errors import UserError
from trainer.files import flush

DEFAULT_GIB = 20
DEFAULT_TIMEOUT_SECONDS = 3600
_SILENT_WAIT_SECONDS = 5
_DEFAULT_ROOT = "~/.cache/packtune"
_CHECKSUMS = "checksums.json"
_ENTRY = re.compile(r"[0-9a-f]{32}((\.\w+)?\.partial)?")
_LEASE_SUFFIX = ".lease"
_OWNER_SUFFIX = ".owner"
_PRIVATE_FOLDER = 0o700
_PRIVATE_FILE = 0o600
_calls = itertools.count()


def digest_of(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, default=repr).encode()).hexdigest()[:32]


@contextlib.contextmanager
def cached(
    key: str, reusable: bool, write: Callable[[Path], None], is_current: Callable[[Path], bool] = lambda _: True
) -> Iterator[Path]:
    """The folder for `key`, which the first process to ask fills with `write` while the others wait.

    `is_current` judges a folder by what only its writer could know, such as the files that the data names.

    No key can cover what arbitrary code does, so a folder that is not `reusable` serves only the ranks of one
    launch: it is good while its writer holds a second lease, which it does until it exits.
    """
    chosen = os.environ.get("PACKTUNE_CACHE")
    root = Path(chosen or _DEFAULT_ROOT).expanduser()
    most = _read_limit("PACKTUNE_CACHE_GIB", DEFAULT_GIB) * 2**30
    key = digest_of(key, os.getuid() if os.name == "posix" else None)  # users who share a root share no entry
    folder = root / (key if reusable else _key_of_launch(key))
    try:
        root.mkdir(_PRIVATE_FOLDER, parents=True, exist_ok=True)
        if not chosen:
            root.chmod(_PRIVATE_FOLDER)
        owner_heartbeat = leases.read_heartbeat(folder.with_suffix(_OWNER_SUFFIX))
        with _locked(folder):
            if not reusable:
                _remove_abandoned(folder, owner_heartbeat)
            if folder.exists() and not _is_intact(folder):
                say("The cached data is damaged, so it is prepared again.")
                shutil.rmtree(folder)
            if folder.exists() and reusable and not is_current(folder):
                shutil.rmtree(folder)
            if not folder.exists():
                if not reusable:
                    _own(folder)
                _fill(folder, write)
                _evict(folder, most)
            folder.touch()
            yield folder
    except OSError as error:
        elsewhere = root.is_dir() and root not in Path(str(error.filename)).parents
        if elsewhere and error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UserError(f"The cache cannot be written ({error}). Set PACKTUNE_CACHE to another folder.") from None


def _read_limit(variable: str, default: float) -> float:
    given = os.environ.get(variable) or default
    with contextlib.suppress(ValueError):
        if 0 <= float(given) <= math.inf:
            return float(given)
    raise UserError(f"{variable} is {given!r}; give a number of 0 or more.")


def _key_of_launch(key: str) -> str:
    launch = [os.environ.get(name) for name in ("MASTER_ADDR", "MASTER_PORT")]
    together = int(os.environ.get("WORLD_SIZE", "1")) > 1 and all(launch)
    return "once-" + (digest_of(key, launch, next(_calls)) if together else uuid.uuid4().hex)


def _get_entry(path: Path) -> Path:
    """Returns the cache entry that a lease file or a partial directory belongs to."""
    return path.with_name(path.name.partition(".")[0])


def _list_partials(entry: Path) -> list[Path]:
    return list(entry.parent.glob(f"{entry.name}*.partial"))


def _count_written_bytes(entry: Path) -> int:
    byte_count = 0
    with contextlib.suppress(OSError):  # the writer has just finished
        for partial in _list_partials(entry):
            byte_count += sum(path.stat().st_size for path in _files(partial))
    return byte_count


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Waits for the entry's lease, and raises UserError if its holder writes nothing for the timeout."""
    timeout_seconds = _read_limit("PACKTUNE_CACHE_TIMEOUT", DEFAULT_TIMEOUT_SECONDS)
    lease = leases.build_lease(folder.with_suffix(_LEASE_SUFFIX))
    with contextlib.suppress(Timeout):
        lease.acquire(timeout=min(_SILENT_WAIT_SECONDS, timeout_seconds))
    if not lease.is_locked:
        say("Waiting for another process to prepare the data.")
    while not lease.is_locked:
        byte_count = _count_written_bytes(folder)
        with contextlib.suppress(Timeout):
            lease.acquire(timeout=timeout_seconds)
        if not lease.is_locked and _count_written_bytes(folder) == byte_count:
            raise UserError(
                f"The process that holds {lease.lock_file} has written no data for {timeout_seconds:g} seconds. "
                "Stop that process, raise PACKTUNE_CACHE_TIMEOUT, or set PACKTUNE_CACHE to another directory."
            )
    try:
        yield
    finally:
        lease.release()


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def _checksums(folder: Path) -> dict[str, list[int]]:
    """Each file's size and CRC."""
    checksums = {}
    for path in _files(folder):
        if path.name != _CHECKSUMS:
            crc = 0
            with open(path, "rb") as file:
                while chunk := file.read(1 << 20):
                    crc = zlib.crc32(chunk, crc)
            checksums[path.relative_to(folder).as_posix()] = [path.stat().st_size, crc]
    return checksums


def _is_intact(folder: Path) -> bool:
    try:
        return json.loads((folder / _CHECKSUMS).read_bytes()) == _checksums(folder)
    except (OSError, ValueError):
        return False


def _fill(folder: Path, write: Callable[[Path], None]) -> None:
    for abandoned in _list_partials(folder):
        shutil.rmtree(abandoned, ignore_errors=True)
    # A unique name, since a suspended writer whose lease has expired may continue.
    partial = folder.with_suffix(f".{uuid.uuid4().hex[:8]}.partial")
    partial.mkdir(_PRIVATE_FOLDER)
    try:
        write(partial)
        (partial / _CHECKSUMS).write_text(json.dumps(_checksums(partial)))
        for path in partial.rglob("*"):
            with contextlib.suppress(PermissionError):  # a file system without modes
                path.chmod(_PRIVATE_FOLDER if path.is_dir() else _PRIVATE_FILE)
        flush(*_files(partial))
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _evict(kept: Path, most: float) -> None:
    """Removes the entries that were used longest ago, until all fit in `most` bytes or only `kept` is left.

    A run that has mapped an entry's files goes on reading them.
    """
    sizes = {}
    used = {}
    for entry in kept.parent.iterdir():
        ours = (entry / "train").is_dir() if _ENTRY.fullmatch(entry.name) and os.access(entry, os.R_OK) else False
        with contextlib.suppress(OSError):  # another process is removing it
            if ours:
                used[entry] = entry.stat().st_mtime_ns
                sizes[entry] = sum(path.stat().st_size for path in _files(entry))
    total = sum(sizes.values())
    for entry in sorted(sizes.keys() - {kept}, key=used.__getitem__):
        if total > most or entry.suffix == ".partial":  # unless it is locked, its writer was killed
            lease_path = _get_entry(entry).with_suffix(_LEASE_SUFFIX)
            with contextlib.suppress(Timeout, OSError), leases.acquire_if_free(lease_path):
                shutil.rmtree(entry)
                total -= sizes[entry]


def _own(folder: Path) -> None:
    owner = leases.build_lease(folder.with_suffix(_OWNER_SUFFIX))
    with contextlib.suppress(Timeout):  # Its first writer still runs, and what it wrote was damaged.
        owner.acquire(timeout=5)

    @atexit.register
    def remove() -> None:
        # The other ranks have it mapped by now, or else will write it again.
        if folder.exists():
            with _locked(folder):
                shutil.rmtree(folder, ignore_errors=True)
        owner.release()


def _remove_abandoned(requested: Path, owner_heartbeat: int | None) -> None:
    """Removes the entries of launches that have ended, which would otherwise be mistaken for this launch's.

    Args:
        owner_heartbeat: The last heartbeat of the owner of `requested`, read before this process waited for the entry.
    """
    leases.remove_if_expired(requested.with_suffix(_OWNER_SUFFIX), owner_heartbeat)
    for entry in {_get_entry(path) for path in requested.parent.glob("once-*") if path.suffix != _LEASE_SUFFIX}:
        with contextlib.suppress(Timeout, PermissionError), leases.acquire_if_free(entry.with_suffix(_OWNER_SUFFIX)):
            for directory in (entry, *_list_partials(entry)):
                shutil.rmtree(directory, ignore_errors=True)
