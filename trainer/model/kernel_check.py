"""How a kernel earns trust: on every rank, it must match the slower way."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from trainer.errors import first_line

Gather = Callable[[object], list]  # one value from each rank
HALF_TOLERANCE = 0.03  # relative error; bf16's rounding gives about 0.005
FULL_TOLERANCE = 0.003


def mismatch(found: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype) -> str | None:
    pairs = zip(found, expected, strict=True)
    error = torch.stack([(ours.float() - right).norm() / right.float().norm() for ours, right in pairs]).max().item()
    if error <= (FULL_TOLERANCE if dtype == torch.float32 else HALF_TOLERANCE):
        return None
    return f"is off by {error:.2g}"


def run_check(check: Callable[[], str | None]) -> str | None:
    """Returns the error message of `check`, or that of any exception that it raises."""
    try:
        return check()
    except Exception as error:  # some kernels are compiled, and a compiler can fail in any way
        return f"failed ({first_line(error)})"


def problem_on_any_rank(check: Callable[[], str | None], all_gather: Gather) -> str | None:
    return next(filter(None, all_gather(run_check(check))), None)
