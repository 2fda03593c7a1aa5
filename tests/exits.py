"""Forks pairs of ranks that shut Python down for real, as `multiprocessing`'s never do, and prints their statuses."""

import atexit
import gc
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from ranks import free_port

from trainer.parallel.mesh import connect, group_of


def fork_pair(work):
    place = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    children = []
    for rank in ("0", "1"):
        if child := os.fork():
            children.append(child)
            continue
        os.environ.update(place, RANK=rank, LOCAL_RANK=rank)
        signal.alarm(30)  # ends a rank that hangs
        atexit._clear()  # other libraries' handlers give up the GIL by chance
        connect(cpu=True)
        held.append(group_of(2))  # as a script's trainer holds it
        work()
        sys.exit()
    return children


def finish():
    """Keeps the GIL from the end of a collective on, so that gloo's thread is still waiting for it at exit."""
    sys.setswitchinterval(5)
    dist.barrier()
    dist.all_reduce(torch.ones(3), async_op=True)
    until = time.monotonic() + 0.1
    while time.monotonic() < until:
        pass


def fail():
    """With a collective under way that the other rank never joins."""
    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(3), async_op=True)
        raise RuntimeError("a mistake")
    signal.pause()


def status(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


held = []
if __name__ == "__main__":
    gc.freeze()  # or each child would spend a second on collecting the libraries
    for _ in range(int(sys.argv[1])):
        print("finished", [status(child) for child in fork_pair(finish)], flush=True)
    failing, waiting = fork_pair(fail)
    print("failed", status(failing), flush=True)
    os.kill(waiting, signal.SIGKILL)
    status(waiting)
