"""A model's own `get_image_features`, with its output as tables that have a row for each placeholder."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainer.batch import Picture, on_device
from trainer.errors import UserError
from trainer.model.attention.by_segment import without_cudnn
from trainer.model.patches import Patches
from trainer.model.towers import vision_blocks, vision_parameters, vision_towers

_UNREAD = ("last_hidden_state", "hidden_states", "attentions")  # the tower's own, before the projector

Tables = list[Tensor]  # each [placeholders, width]: the embeddings, then any that the model adds in its first layers


class Tower:
    def __init__(self, stock: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> None:
        self.body = stock.base_model
        self.device = device
        self.dtype = dtype
        self.trains = any(parameter.requires_grad for parameter in vision_parameters(stock).values())
        self._modules = [module for tower in vision_towers(stock).values() for module in tower.modules()]
        self._blocks = vision_blocks(stock)
        self._form: tuple[type, dict[str, Any]] | None = None  # of an output for one picture

    @property
    def knows_form(self) -> bool:
        """Until it does, pictures must come one at a time."""
        return self._form is not None

    def __call__(self, pictures: Sequence[Picture], inputs: Sequence[Mapping[str, Tensor]]) -> list[Tables]:
        """For each picture. Their inputs differ at most in their first dimension."""
        joined = self.on_device({name: torch.cat([own[name] for own in inputs]) for name in inputs[0]})
        autocast = torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32, cache_enabled=False)
        with Patches() as patches, autocast, without_cudnn():
            for module in self._modules:  # without dropout, one output serves every use of a picture
                patches.set(module, "training", False)
            for block in self._blocks[:1]:
                patches.hook(block.register_forward_pre_hook(_contiguous))
            output = self.body.get_image_features(**joined, return_dict=True)
        fields = {name: value for name, value in vars(output).items() if name not in _UNREAD and value is not None}
        if self._form is None:
            self._form = (type(output), _mapped(lambda tensor: tensor.ndim, fields))
        tokens = [picture.tokens for picture in pictures]
        tables = _tables(_leaves(fields), sum(tokens))
        return [list(own) for own in zip(*(table.split(tokens) for table in tables), strict=True)]

    def output(self, tables: Tables) -> Any:
        """What `get_image_features` would return if these rows were one picture."""
        assert self._form is not None
        kind, form = self._form
        remaining = iter(tables)

        def shaped(dimensions: int) -> Tensor:
            table = next(remaining)
            return table.view(len(table), *[1] * (dimensions - 2), -1)

        output = kind()
        for name, value in _mapped(shaped, form).items():
            setattr(output, name, value)  # some models set fields that their output's class does not have
        return output

    def on_device(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        moved = {name: on_device(tensor, self.device) for name, tensor in inputs.items()}
        return {name: tensor.to(self.dtype) if tensor.is_floating_point() else tensor for name, tensor in moved.items()}


def _contiguous(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Patch embeddings come transposed. The residual stream would stay so, and each norm would copy it."""
    return tuple(value.contiguous() if isinstance(value, Tensor) else value for value in inputs)


def _mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: _mapped(change, value) for name, value in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(_mapped(change, value) for value in tree)
    return change(tree)


def _leaves(tree: Any) -> list[Tensor]:
    leaves: list[Tensor] = []
    _mapped(leaves.append, tree)
    return leaves


def _tables(leaves: list[Tensor], rows: int) -> Tables:
    """A model gives each table whole, or in a piece for each picture."""
    tables = []
    pieces: list[Tensor] = []
    for leaf in leaves:
        pieces.append(leaf.flatten(0, -2))
        if sum(map(len, pieces)) == rows:
            tables.append(torch.cat(pieces))
            pieces = []
    if pieces or not tables:
        raise UserError(
            f"The vision tower gives other features than the {rows:,} that the processor has tokens for. "
            "Check model.image_processor, and that the processor's files are this model's."
        )
    return tables
