"""The host's memory."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def spare_memory() -> float:
    """This rank's share of the host's, or of its cgroup's limit if that is less."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    allowed = min(_read_cgroup_limits(), default=math.inf) / ranks - psutil.Process().memory_info().rss
    return max(min(psutil.virtual_memory().available / ranks, allowed), 0)


def _read_cgroup_limits() -> Iterator[int]:
    """Yields the memory limits, in bytes, of this process's cgroup and its ancestors, under cgroup v2 and v1."""
    for line in CGROUP_MEMBERSHIP.read_text().splitlines() if CGROUP_MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        cgroup = Path(name.lstrip("/"))
        for directory in (cgroup, *cgroup.parents):
            path = CGROUP_ROOT / controllers / directory / ("memory.limit_in_bytes" if controllers else "memory.max")
            if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdigit():
                yield int(text)
