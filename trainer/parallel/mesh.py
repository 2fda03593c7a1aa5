"""The ranks of a run, as data-parallel groups of sequence ranks."""

import atexit
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.utils import check_cuda_p2p_ib_support
from torch import Tensor

from trainer import private
from trainer.console import say
from trainer.errors import UserError, first_line
from trainer.parallel.launch import use_all_cores, without_plugins

T = TypeVar("T")
LEAVING_SECONDS = 5  # a failing rank may have a collective under way that will never end
SETTLING_SECONDS = 0.1


@dataclass(frozen=True)
class Mesh:
    device: torch.device
    rank: int = 0
    size: int = 1
    sequence: int = 1  # neighbouring ranks share a row, since theirs is the heaviest traffic

    @property
    def data_size(self) -> int:
        return self.size // self.sequence

    @property
    def data_rank(self) -> int:
        return self.rank // self.sequence

    @property
    def sequence_rank(self) -> int:
        return self.rank % self.sequence

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """In place, over all ranks."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def all_gather(self, value: T) -> list[T]:
        """Each rank's small value."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def any(self, flag: bool) -> bool:
        if self.size == 1:
            return flag
        return bool(self.all_reduce_sum(torch.tensor(int(flag), device=self.device)))

    def on_all(self, work: Callable[[], T]) -> T:
        """The first rank's result. A `UserError` on any rank is raised on all, so that none is left waiting."""
        if self.size == 1:
            return work()
        outcome: Any
        try:
            outcome = work()
        except UserError as error:
            outcome = UserError(str(error))
        outcomes = self.all_gather(outcome)
        for outcome in outcomes:
            if isinstance(outcome, UserError):
                raise outcome
        return outcomes[0]

    def on_first(self, work: Callable[[], T]) -> T:
        """Runs `work` on the first rank, and gives its result or its `UserError` to all."""
        nothing: Callable[[], Any] = lambda: None  # noqa: E731
        return self.on_all(work if self.rank == 0 else nothing)


def connect(cpu: bool | None = None) -> Accelerator:
    """Joins the ranks that accelerate or torchrun started, and selects this one's device."""
    if cpu is None:
        cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true" or not _cuda_works()
    joined_before = dist.is_initialized()
    handlers = []
    if "LOCAL_RANK" in os.environ:
        if not joined_before:
            private.forget_accelerator()
        shares_cards = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > torch.cuda.device_count()  # NCCL needs a card each
        backend = "gloo" if cpu or shares_cards else "nccl"
        handlers.append(InitProcessGroupKwargs(backend=backend, timeout=timedelta(hours=1)))
    elif cpu:
        use_all_cores()
    if not cpu and not check_cuda_p2p_ib_support():  # Accelerate refuses such cards without these
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
    with without_plugins():
        accelerator = Accelerator(cpu=cpu, kwargs_handlers=handlers)
        if "LOCAL_RANK" in os.environ and joined_before and accelerator.num_processes != dist.get_world_size():
            private.forget_accelerator()  # a user's own, made without `cpu`, takes each CPU rank for the only one
            accelerator = Accelerator(cpu=cpu, kwargs_handlers=handlers)
    if dist.is_initialized():
        _settle_at_exit()
        if not joined_before:
            _destroy_groups_at_exit()
    return accelerator


def _cuda_works() -> bool:
    if torch.cuda.is_available():
        return True
    if torch.cuda.device_count():  # this asks NVML, which sees cards that the wheel's CUDA cannot use
        try:
            torch.cuda.init()
        except RuntimeError as error:
            say(
                f"This machine's GPU cannot be used, so the run is on the CPU. This torch is built for CUDA "
                f"{torch.version.cuda}: update the driver, or install a torch for the CUDA version that nvidia-smi "
                f"shows. Torch says: {first_line(error)}"
            )
    return False


@cache
def _settle_at_exit() -> None:
    """A gloo thread takes the GIL to free its last tensors, and aborts the process if Python shuts down meanwhile.

    Destroying a group joins its threads only once nothing refers to it, and DTensor's caches always do. So the last
    thing that this process does is to let go of the GIL.
    """
    atexit.register(time.sleep, SETTLING_SECONDS)


def _destroy_groups_at_exit() -> None:
    """In a thread that never ends. It starts now, since Python 3.12 starts none at exit."""
    exiting = threading.Event()
    destroyed = threading.Event()

    def destroy(world: dist.ProcessGroup | None) -> None:
        exiting.wait()
        if dist.is_initialized() and dist.group.WORLD is world:
            dist.destroy_process_group()
        destroyed.set()
        threading.Event().wait()  # holds on to the group, since freeing it would wait for every collective

    def wait() -> None:
        exiting.set()
        if thread.is_alive():  # a forked child has no such thread
            destroyed.wait(LEAVING_SECONDS)

    thread = threading.Thread(target=destroy, args=[dist.group.WORLD], daemon=True)
    thread.start()
    atexit.register(wait)


def mesh_of(device: torch.device, sequence: int = 1) -> Mesh:
    """Over the processes that have joined, through `connect` or by themselves."""
    size = dist.get_world_size() if dist.is_initialized() else 1
    if size % sequence:
        advice = f"accelerate launch --multi_gpu --num_processes {sequence} --main_process_ip 127.0.0.1"
        advice += " <recipe> <flags>"
        if device.type == "cpu":
            advice += " (--multi_gpu starts CPU ranks too; --cpu starts only one)"
        problem = f"parallel.sequence {sequence} needs a multiple of {sequence} processes, and {size} started"
        raise UserError(f"{problem}. Launch with: {advice}")
    if device.type == "cpu":
        device = torch.device("cpu")  # Accelerate numbers it
    elif device.index is None:
        device = torch.device(device.type, torch.cuda.current_device())
    return Mesh(device, dist.get_rank() if size > 1 else 0, size, sequence)


def group_of(size: int, stride: int = 1) -> dist.ProcessGroup:
    """This rank's group of `size` ranks that lie `stride` apart. All ranks must first ask for it together."""
    return _group(dist.group.WORLD, size, stride)


@cache
def _group(world: dist.ProcessGroup, size: int, stride: int) -> dist.ProcessGroup:
    if size == world.size():
        return world
    ranks = torch.arange(world.size()).view(-1, size, stride).transpose(1, 2).flatten(0, 1)
    return dist.new_subgroups_by_enumeration(ranks.tolist())[0]
