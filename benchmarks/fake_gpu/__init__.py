"""A GPU that holds shapes and no numbers, so that the trainer's CUDA path runs at full size on any Linux machine.

Import this before torch.
"""

import os

from fake_gpu.driverless import hide_accelerator

os.environ["USE_HUB_KERNELS"] = "0"  # they would need numbers
hide_accelerator()
