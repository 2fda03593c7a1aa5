"""How one layer attends, and which kernels do it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rule:
    causal: bool
    scale: float | None
    dropout: float
    window: int | None  # keys at a distance below this are seen
    softcap: float | None
    open_ahead: bool = False  # the window limits only how far back a query sees; no fused kernel takes this


@dataclass(frozen=True)
class Choice:
    """The kernels that have passed their check, for the layers of one head size and window."""

    head_size: int
    window: int | None
    kernel: str  # takes a whole row in one call: a key of `interface.KERNELS`
    cudnn: bool = False  # is faster than that on long segments
