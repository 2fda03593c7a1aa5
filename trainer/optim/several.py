"""Several optimizers, such as Muon with AdamW, as one."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from trainer.recipe import require

Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer]


class Several(torch.optim.Optimizer):
    """Has no groups and no state of its own, so `Optimizer.__init__` has nothing to set up."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self.optimizers = list(optimizers)

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for optimizer in self.optimizers:
            optimizer.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for optimizer, own in zip(self.optimizers, state_dict["optimizers"], strict=True):
            optimizer.load_state_dict(own)


def members(optimizer: torch.optim.Optimizer) -> list[torch.optim.Optimizer]:
    return optimizer.optimizers if isinstance(optimizer, Several) else [optimizer]


def combined(built: Optimizers) -> torch.optim.Optimizer:
    """What `build_optimizer` returned, as one optimizer."""
    optimizers = list(built) if isinstance(built, Sequence) else [built]
    require(optimizers, "build_optimizer returned an empty list. Return an optimizer, or a list of them.")
    for optimizer in optimizers:
        require(
            all(hasattr(optimizer, name) for name in ("param_groups", "step", "state_dict", "load_state_dict")),
            f"build_optimizer returned a {type(optimizer).__name__}. Return an optimizer, or a list of them, each "
            "with param_groups, step, state_dict and load_state_dict. For a schedule, set optim.schedule.",
        )
    optimizer = optimizers[0] if len(optimizers) == 1 else Several(optimizers)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    twice = "build_optimizer has put a parameter in two groups, which would update it twice. Give each to one."
    require(len(set(parameters)) == len(parameters), twice)
    return optimizer


def has_own_state_dict(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it may keep state elsewhere than in `state` and `param_groups`, as a wrapper of other optimizers does."""
    if type(optimizer).__module__.startswith("bitsandbytes."):  # its own only renames keys, and loads by a deep copy
        return False
    return type(optimizer).state_dict is not torch.optim.Optimizer.state_dict


def load_own_state_dict(wrapper: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
    """Loading gives inner optimizers new groups. If the wrapper still shows the old ones, they get those back.

    Otherwise the schedule would set rates that no optimizer reads.
    """
    old_groups = {inner: list(inner.param_groups) for inner in _optimizers_in(vars(wrapper))}
    wrapper.load_state_dict(state_dict)
    shown = {id(group) for group in wrapper.param_groups}
    for inner, groups in old_groups.items():
        for index, group in enumerate(groups):
            if id(group) in shown:
                group.update(inner.param_groups[index])
                inner.param_groups[index] = group


def _optimizers_in(value: object) -> Iterator[torch.optim.Optimizer]:
    if isinstance(value, torch.optim.Optimizer):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _optimizers_in(item)
