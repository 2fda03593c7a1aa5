"""Lets Inductor generate its CUDA code, and runs that code with each Triton kernel counted and left out."""

from importlib.util import find_spec
from types import SimpleNamespace

import torch
from torch import Tensor

from fake_gpu.device import CUDA, Device
from fake_gpu.runtime import properties


def install(device: Device) -> None:
    if not find_spec("triton"):  # compiling then fails, and the trainer says so
        return
    import triton
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor import config
    from torch._inductor.async_compile import AsyncCompile
    from triton.backends.compiler import GPUTarget

    def architecture(*_: object) -> int:
        major, minor = device.card.capability
        return 10 * major + minor

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", architecture(), 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_benchmarker=lambda: None,
        utils=SimpleNamespace(get_device_properties=lambda _: {"max_shared_mem": 232448, "multiprocessor_count": 132}),
    )
    triton.runtime.driver.set_active(driver)
    triton.runtime.JITFunction.run = lambda *_, **__: device.launch("triton")
    # Kernel packages would time each configuration.
    triton.runtime.Autotuner.run = lambda *_, **__: device.launch("triton")
    CudaInterface.Worker.get_device_properties = staticmethod(lambda *_: properties(device.card))
    CudaInterface.get_compute_capability = staticmethod(architecture)
    for name in ("get_device_properties", "current_device", "is_bf16_supported", "is_available"):
        setattr(CudaInterface, name, staticmethod(getattr(torch.cuda, name)))

    config.force_disable_caches = True
    config.compile_threads = 1
    config.joint_graph_constant_folding = False  # these two run kernels while they compile
    config.shape_padding = False

    AsyncCompile.triton = lambda *_, **__: SimpleNamespace(run=lambda *_, **__: device.launch("triton"))
    guards = torch._C._dynamo.guards
    guards._empty_strided_cuda = lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype, device=CUDA)
    guards._reinterpret_tensor = _reinterpreted


def _reinterpreted(tensor: Tensor, size: tuple[int, ...], stride: tuple[int, ...], offset: int = 0) -> Tensor:
    return tensor.detach().as_strided(size, stride, tensor.storage_offset() + offset)
