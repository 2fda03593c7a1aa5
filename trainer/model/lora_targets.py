"""Which layers get adapters, and their names as PEFT's config takes them."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from trainer.console import say
from trainer.model.experts.layer import is_experts, stack_names
from trainer.model.towers import towers, vision_towers
from trainer.recipe import require

DEFAULT = "all-linear"


@dataclass(frozen=True)
class Targets:
    modules: list[str]
    parameters: list[str]  # stacks of expert weights
    excluded: str | None  # a regular expression for the towers' modules


def find_targets(
    model: PreTrainedModel, asked: str | Sequence[str], whole: Collection[str], in_towers: bool
) -> Targets:
    """`whole` names the modules that train without adapters. `in_towers` lets vision towers have adapters too."""
    frozen = [path for path in towers(model) if not (in_towers and path in vision_towers(model))]
    outside = [*frozen, *whole]
    modules = {path: module for path, module in model.named_modules() if not _is_within(path, outside)}
    experts = {path: module for path, module in modules.items() if is_experts(module)}
    stacks = [f"{path}.{name}" for path, module in experts.items() for name in stack_names(module)]
    linear = [path for path, module in modules.items() if isinstance(module, nn.Linear | Conv1D)]

    if asked == DEFAULT:
        chosen = [path for path in linear if _adapts_by_default(model, path)]
        chosen_stacks = stacks
        _say_if_experts_are_left_out(modules)
    else:
        chosen = []
        chosen_stacks = []
        for target in map(str.strip, asked.split(",") if isinstance(asked, str) else asked):
            found = [path for path in modules if _ends_with(path, target) and path not in experts]
            found_stacks = [stack for stack in stacks if any(_ends_with(name, target) for name in _aliases(stack))]
            known = ", ".join(sorted({path.rpartition(".")[2] for path in (*linear, *stacks)}))
            problem = f"model.lora.targets has {target!r}, which matches no layer of the language model"
            require(found or found_stacks, f"{problem}. Choose from {known}.")
            chosen += found
            chosen_stacks += found_stacks

    # On loading, PEFT takes a bare `gate_proj` for the experts of transformers 4, and changes their rank.
    others = {*modules, *(alias for stack in stacks for alias in _aliases(stack))} - {*chosen}
    tower_paths = "|".join(map(re.escape, frozen))
    return Targets(
        modules=_shortest_names(chosen, others),
        parameters=_shortest_names(chosen_stacks, {*modules, *stacks} - {*chosen_stacks}),
        excluded=rf"({tower_paths})(\..*)?" if tower_paths else None,
    )


def _adapts_by_default(model: PreTrainedModel, path: str) -> bool:
    if model.get_submodule(path) is model.get_output_embeddings():
        return False
    parent_path, _, name = path.rpartition(".")
    parent = model.get_submodule(parent_path)
    if hasattr(parent, "A_log") and hasattr(parent, "D"):
        return name == "in_proj"  # Mamba's fused kernels read the other weights directly, past any adapter
    return not _is_in_router(model, path)


def _is_in_router(model: PreTrainedModel, path: str) -> bool:
    parts = path.split(".")
    blocks = [".".join(parts[:depth]) for depth, part in enumerate(parts) if part in ("router", "gate")]
    return any(hasattr(model.get_submodule(block), "experts") for block in blocks)


def _say_if_experts_are_left_out(modules: dict[str, nn.Module]) -> None:
    for path, module in modules.items():
        if not path.endswith(".experts") or is_experts(module):
            continue
        if not any(isinstance(part, nn.Linear) for part in module.modules()):
            say("The routed experts get no adapters, since they do not follow transformers' interface for experts.")
            return


def _aliases(stack: str) -> list[str]:
    """A stack answers to its own name, to that of its experts, and to those of the projections fused in it."""
    path, _, name = stack.rpartition(".")
    parts = ["gate_proj", "up_proj"] if name == "gate_up_proj" else []
    return [stack, path, *(f"{path}.{part}" for part in parts)]


def _ends_with(path: str, suffix: str) -> bool:
    return bool(suffix) and f".{path}".endswith(f".{suffix}")


def _is_within(path: str, names: Collection[str]) -> bool:
    return any(f".{name}." in f".{path}." for name in names)


def _suffixes(path: str) -> list[str]:
    """Shortest first."""
    parts = path.split(".")
    return [".".join(parts[-count:]) for count in range(1, len(parts) + 1)]


def _shortest_names(paths: Collection[str], others: Collection[str]) -> list[str]:
    """Suffixes that match all of `paths` and none of `others`."""
    taken = {suffix for other in others for suffix in _suffixes(other)}
    return sorted({next((suffix for suffix in _suffixes(path) if suffix not in taken), path) for path in paths})
