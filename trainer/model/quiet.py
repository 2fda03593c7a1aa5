"""Holds back other libraries' warnings about what the trainer checks itself, or does not use."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from transformers import logging as transformers_logging


def _concerns_training(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    return "gemm_4bit_forward" not in message and "kernels-community/quantization-bitsandbytes" not in message


# PEFT imports bitsandbytes for any adapter. On a CPU with bf16 units, that looks on the Hub for an inference kernel,
# which `keep_differentiable` turns off in any case, and asks for a package to be installed if it finds none.
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(_concerns_training)
logging.getLogger("kernels._internals.hf_hub").addFilter(_concerns_training)  # says more when the Hub is offline


@contextmanager
def quietly() -> Iterator[None]:
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
