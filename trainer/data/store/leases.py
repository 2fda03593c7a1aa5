"""The cache's locks. They are leases with a heartbeat, which need no `flock` and expire when their holder dies."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import SoftFileLease, Timeout

LEASE_SECONDS = 60.0
HEARTBEAT_SECONDS = 1.0
_ABANDONED_SECONDS = 86_400  # far above any clock skew between hosts
_POLL_SECONDS = 0.05


def build_lease(path: Path) -> SoftFileLease:
    return SoftFileLease(
        path, lease_duration=LEASE_SECONDS, heartbeat_interval=HEARTBEAT_SECONDS, mode=0o600, thread_local=False
    )


def read_heartbeat(path: Path) -> int | None:
    """Returns the time of the lease's last renewal in nanoseconds, or None if it has no holder."""
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return None


@contextlib.contextmanager
def acquire_if_free(path: Path) -> Iterator[None]:
    """Raises Timeout instead of waiting. Another host's lease expires only for a waiter, so its age decides here."""
    heartbeat = read_heartbeat(path)
    if heartbeat is not None and time.time() - heartbeat / 1e9 > _ABANDONED_SECONDS:
        path.unlink(missing_ok=True)
    with build_lease(path).acquire(timeout=0):
        yield


def remove_if_expired(path: Path, earlier_heartbeat: int | None) -> None:
    """Waits until the lease has been renewed since `earlier_heartbeat`, or else expires and is removed."""
    lease = build_lease(path)
    deadline = time.monotonic() + 2 * LEASE_SECONDS
    while read_heartbeat(path) == earlier_heartbeat and time.monotonic() < deadline:
        with contextlib.suppress(Timeout), lease.acquire(timeout=_POLL_SECONDS):
            return
