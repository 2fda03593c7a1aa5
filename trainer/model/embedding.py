"""An embedding's gradient, added row by row. On a CPU, touching a new array of the table's size outweighs a layer."""

import torch
from torch import Tensor, nn

from trainer.model.patches import Patches


def add_rows_in_place(model: nn.Module, patches: Patches) -> None:
    for module in model.modules():
        if type(module) is nn.Embedding and not (module.scale_grad_by_freq or module.max_norm):
            patches.override(module, _embed)


def _embed(module: nn.Embedding, ids: Tensor) -> Tensor:
    if module.weight.grad is None or torch.compiler.is_compiling():
        return nn.Embedding.forward(module, ids)
    # Autograd adds a sparse gradient into a dense one that is there already.
    return nn.functional.embedding(ids, module.weight, module.padding_idx, sparse=True)
