"""Lets autograd run on CUDA tensors without a driver. Python can reach neither of these two places in torch."""

import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path

# at::accelerator::getAccelerator and isAccelerator. Told of no accelerator, autograd asks no driver about streams.
NO_ACCELERATOR = """
unsigned short _ZN2at11accelerator14getAcceleratorEb(_Bool checked) { return checked ? 0x0101 : 0; }
_Bool _ZN2at11accelerator13isAcceleratorEN3c1010DeviceTypeE(char type) { return 0; }
"""
GUARDS = "_ZN3c104impl26device_guard_impl_registryE"  # one for each c10::DeviceType
CUDA = 1
META = 14


def hide_accelerator() -> None:
    assert "torch" not in sys.modules, "torch binds these names as it loads, so import fake_gpu first"
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "no_accelerator.so")
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=NO_ACCELERATOR.encode(), check=True)
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)

    import torch

    # Selecting a CUDA device now does nothing, as for the meta device. CPU builds have no such guard at all.
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * (META + 1)).in_dll(c10, GUARDS)
    guards[CUDA] = guards[META]
