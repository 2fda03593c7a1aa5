"""Gives one process exclusive use of a run's directory or of an output path."""

import errno
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from trainer.console import say
from trainer.errors import UserError
from trainer.files import writing

LEASE_SECONDS = 30
FLOCK_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def lock_directory(directory: Path) -> AbstractContextManager[BaseFileLock]:
    error_message = f"Another run is training in {directory}. Stop it, or choose another output_dir."
    return _hold_lock(directory, directory / ".lock", error_message)


@contextmanager
def lock_output(path: Path) -> Iterator[None]:
    """The lock file is inside `path` if that is a directory, whose parent may be read-only, and otherwise beside it."""
    lock_path = path / ".packtune-lock" if path.is_dir() else path.with_name(f".{path.name}.packtune-lock")
    with _hold_lock(path, lock_path, f"Another process is writing {path}. Wait for it to finish, or change --to."):
        try:
            yield
        finally:
            # After the release, the file could be the next holder's. Windows refuses, and removes it on release.
            with suppress(PermissionError):
                lock_path.unlink(missing_ok=True)


def is_taken_over(lock: BaseFileLock | None) -> bool:
    """Whether another run acquired the lease while this process was suspended."""
    return isinstance(lock, SoftFileLease) and bool(lock.compromise and lock.compromise.reason != "refresh-failed")


@contextmanager
def _hold_lock(output_path: Path, lock_path: Path, error_message: str) -> Iterator[BaseFileLock]:
    """Holds a lock that a killed process loses: `flock`, or a renewed lease on a file system without that."""
    with writing(output_path):
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = _acquire_lock(lock_path)
        except Timeout:
            raise UserError(error_message) from None
    try:
        yield lock
    finally:
        lock.release()


def _acquire_lock(lock_path: Path) -> BaseFileLock:
    # The default fallback is a marker file that never expires if its owner was killed on another host.
    lock: BaseFileLock = FileLock(lock_path, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire(timeout=0)
    except OSError as error:
        if error.errno not in FLOCK_UNSUPPORTED:
            raise
        lease_path = lock_path.with_name(lock_path.name.removesuffix("lock") + "lease")
        if lease_path.exists():
            say(f"Waiting up to {2 * LEASE_SECONDS} seconds for the lease {lease_path} to expire.")
        lock = SoftFileLease(lease_path, lease_duration=LEASE_SECONDS, thread_local=False)
        lock.acquire(timeout=2 * LEASE_SECONDS)
    return lock
