"""Runs a function on several CPU ranks over gloo."""

import multiprocessing
import os
import pickle
import socket
import tempfile
from pathlib import Path

import torch.distributed as dist
import torch.multiprocessing

# Ranks fork from a server that has imported the libraries once.
multiprocessing.set_forkserver_preload(
    ["trainer.loop", "peft", "matplotlib.figure", "tiny", "transformers.models.llama.modeling_llama"]
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank(rank, size, environment, folder, work, arguments):
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    Path(folder, str(rank)).write_bytes(pickle.dumps(work(*arguments)))
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def on_ranks(size, work, *arguments):
    """Each rank's result of `work(*arguments)`, in an environment like torchrun's."""
    place = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    environment = os.environ | {name: str(value) for name, value in place.items()}
    with tempfile.TemporaryDirectory() as folder:
        inputs = (size, environment, folder, work, arguments)
        torch.multiprocessing.start_processes(_rank, inputs, size, start_method="forkserver")
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(size)]
