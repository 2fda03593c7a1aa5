"""Indexed attention sees a budget of keys, which an indexer picks. Within the budget it is plain causal attention."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

from trainer.model.patches import Patches
from trainer.model.sources import Sources

MASK_BUILDER = "build_attention_mask_from_topk"
BUDGET_FIELDS = ("indexer_budget", "index_topk")


class Indexers:
    def __init__(self, model: nn.Module, config: PretrainedConfig) -> None:
        self._sources = Sources(model)
        self._modules = [module for path, module in model.named_modules() if path.endswith(".indexer")]
        # The longest sample of which every key is picked.
        self.budget = min(filter(None, (getattr(config, name, None) for name in BUDGET_FIELDS)), default=0)

    def choose_among(self, keys: int) -> bool:
        """Whether they would leave some of so many keys out."""
        return bool(self._modules) and keys > self.budget

    def skip(self, patches: Patches) -> None:
        """No gradient reaches an indexer, so nothing else changes."""
        if self._sources.defining(MASK_BUILDER):
            self._sources.replace(patches, {MASK_BUILDER: _no_mask})
            for module in self._modules:
                patches.override(module, _no_indices)


def _no_mask(*_: Any, **__: Any) -> None:
    return None


def _no_indices(*_: Any, **__: Any) -> Tensor:
    return torch.empty(0, dtype=torch.long)
