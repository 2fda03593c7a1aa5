import os

os.environ.update(HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")

import pytest
import torch

from trainer import private


@pytest.fixture(autouse=True)
def isolated(request, tmp_path_factory, monkeypatch):
    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    if torch.cuda.is_available():  # Accelerate would keep the device of the test before
        private.forget_accelerator()
    monkeypatch.setenv("PACKTUNE_CACHE", str(tmp_path_factory.mktemp("cache")))
