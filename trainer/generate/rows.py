"""Texts that a model reads side by side, through its own forward pass and transformers' cache."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Cache, DynamicLayer

from trainer.batch import Picture, PictureInputs, Sample
from trainer.model.network import Network

CACHE_KEYWORDS = ("cache", "cache_params", "past_key_values")  # by model and version of transformers


class ReservedLayer(DynamicLayer):
    """Keys and values with room to grow. `DynamicLayer` copies all of them for each new token and each dropped row."""

    def __init__(self, layer: DynamicLayer, capacity: int) -> None:
        super().__init__()
        self.__dict__.update(layer.__dict__)
        self.capacity = capacity
        self.reserved: list[Tensor] = []  # keys and values, each [rows, heads, capacity, size]

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.reserved:
            self._reserve(torch.arange(len(keys)))
        start = self.keys.shape[2]
        end = start + keys.shape[2]
        for reserved, new in zip(self.reserved, (keys, values), strict=True):
            reserved[:, :, start:end] = new
        self._show(end)
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:
        if not self.reserved or len(rows) > len(self.keys):
            return self._reserve(rows)
        length = self.keys.shape[2]
        moved = (rows != torch.arange(len(rows))).nonzero().flatten()
        for reserved in self.reserved:
            reserved[moved, :, :length] = reserved[rows[moved], :, :length]
        self.reserved = [reserved[: len(rows)] for reserved in self.reserved]
        self._show(length)

    def _reserve(self, rows: Tensor) -> None:
        _, _, length, _ = self.keys.shape
        self.reserved = []
        for states in (self.keys, self.values):
            reserved = states.new_empty(len(rows), states.shape[1], self.capacity, states.shape[3])
            reserved[:, :, :length] = states if len(states) == 1 else states[rows]
            self.reserved.append(reserved)
        self._show(length)

    def _show(self, length: int) -> None:
        self.keys, self.values = (reserved[:, :, :length] for reserved in self.reserved)


@cache
def _parameters(kind: type[nn.Module]) -> frozenset[str]:
    return frozenset(inspect.signature(kind.forward).parameters)


class Rows:
    """Starts as one empty row. Use it without gradients, inside the network's `whole` and `as_stock`."""

    def __init__(
        self, network: Network, capacity: int, cached: bool = True, before_pass: Callable[[], object] = lambda: None
    ) -> None:
        """`capacity` is the most columns that will be read. Unless `cached`, each pass reads all of them again."""
        self.network = network
        self.capacity = capacity
        self.cached = cached
        self.before_pass = before_pass
        self.cache: Cache | None = None
        self.ids = torch.zeros(1, 0, dtype=torch.long)  # [rows, columns]
        self.real = torch.zeros(1, 0, dtype=torch.bool)  # [rows, columns] False for padding
        self.pictures: list[tuple[Picture, ...]] = [()]  # of each row, which must be within its first read
        self._offsets = torch.zeros(1, 1, dtype=torch.long)  # [rows, 1] a picture may take fewer positions than tokens

    def select(self, rows: Sequence[int]) -> None:
        """Drops, repeats and reorders rows."""
        if list(rows) == list(range(len(self.ids))):
            return
        index = torch.tensor(rows)
        self.ids = self.ids[index]
        self.real = self.real[index]
        self.pictures = [self.pictures[row] for row in rows]
        self._offsets = self._offsets[index]
        if self.cache is not None:
            self.cache.reorder_cache(index)

    def read(self, pieces: Sequence[Sequence[int] | np.ndarray]) -> Tensor:
        """Adds tokens to each row, padded on their left. Returns the [rows, width] features of the last ones."""
        width = max(map(len, pieces))
        ids = np.zeros((len(pieces), width), np.int64)
        real = np.zeros((len(pieces), width), bool)
        for row, piece in enumerate(pieces):
            ids[row, width - len(piece) :] = piece
            real[row, width - len(piece) :] = True
        self.ids = torch.cat([self.ids, torch.from_numpy(ids)], dim=1)
        self.real = torch.cat([self.real, torch.from_numpy(real)], dim=1)
        self.before_pass()
        return self._forward(width if self.cached else self.ids.shape[1])

    def _forward(self, columns: int) -> Tensor:
        network = self.network
        module = network.body if network.chunked else network.stock
        kind: type = type(module)
        accepted = _parameters(kind)
        tensors = {"input_ids": self.ids[:, -columns:], "attention_mask": self.real.long()}
        places = (self.real.cumsum(1) - 1).clamp(min=0)
        if "position_ids" in accepted:
            tensors["position_ids"] = places[:, -columns:] + self._offsets + network.first_position
        inputs: dict[str, Any] = {name: tensor.to(network.device) for name, tensor in tensors.items()}
        inputs |= network.options()
        if self.cached:
            keyword = next(name for name in CACHE_KEYWORDS if name in accepted)
            inputs |= {"use_cache": True, keyword: self.cache}
        if "logits_to_keep" in accepted:
            inputs["logits_to_keep"] = 1

        pictures = self._picture_inputs(places) if columns == self.ids.shape[1] else None
        if pictures and pictures.by_row:  # given pixels, the model finds its own positions
            inputs.pop("position_ids", None)
        with network.seeing(pictures) as seen:
            output = module.forward(**inputs | seen)
        if pictures and pictures.by_row and getattr(network.body, "rope_deltas", None) is not None:
            self._offsets = network.body.rope_deltas.cpu()
        if self.cached and self.cache is None:
            self.cache = next(value for value in output.values() if isinstance(value, Cache))
            for index, layer in enumerate(self.cache.layers):
                if type(layer) is DynamicLayer and layer.get_seq_length():
                    self.cache.layers[index] = ReservedLayer(layer, self.capacity)
        return (output.last_hidden_state if network.chunked else output.logits)[:, -1]

    def _picture_inputs(self, places: Tensor) -> PictureInputs | None:
        """For a pass over all columns."""
        vision = self.network.vision
        if vision is None or not any(self.pictures):
            return None
        texts = [ids[real].numpy() for ids, real in zip(self.ids, self.real, strict=True)]
        samples = [Sample(ids, ids, pictures=own) for ids, own in zip(texts, self.pictures, strict=True)]
        owners = torch.where(self.real, torch.arange(len(samples))[:, None], -1)
        inputs = vision.lay_out(samples, self.ids, owners, places)
        if "position_ids" in inputs.keywords:
            self._offsets = inputs.keywords["position_ids"].amax((0, 2))[:, None] - places[:, -1:]
        vision.expect([], later=[inputs])
        return inputs.to(self.network.device)
