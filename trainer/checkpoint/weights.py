"""Writes a model's weights a layer at a time, under the names and in the dtypes that its source has."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from trainer import private
from trainer.checkpoint import side_files
from trainer.checkpoint.blueprint import FLOAT_DTYPES, Blueprint
from trainer.checkpoint.format import in_files
from trainer.checkpoint.source import Originals, dtype_name
from trainer.console import say
from trainer.host import spare_memory
from trainer.rounding import rounded

SHARD_BYTES = 5 * 10**9
LEAST_SHARD_BYTES = 2**28


@dataclass(frozen=True)
class Weight:
    name: str  # in the model
    tensor: Tensor
    trained: bool
    is_buffer: bool = False


class DiskNames:
    """How the source's keys relate to the model's names. `frame` is the model on the meta device."""

    def __init__(self, keys: Iterable[str], frame: PreTrainedModel | None) -> None:
        self.frame = frame
        self.tied: dict[str, str] = dict(frame.all_tied_weights_keys) if frame else {}  # each copy, to its original
        self.name_of = {key: key for key in keys}
        self.converted: set[str] = set()  # the keys that are fused, split or transposed as they load
        if frame and self.name_of:
            self.name_of, self.converted = private.adopt_weight_names(frame, self.name_of)
        self.keys_of: dict[str, list[str]] = defaultdict(list)
        for key, name in self.name_of.items():
            self.keys_of[name].append(key)

    def plain_key(self, name: str) -> str | None:
        """The key that holds this very tensor."""
        return next((key for key in self.keys_of[name] if key not in self.converted), None)

    def on_disk(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return private.revert_weight_conversion(self.frame, tensors) if self.frame and tensors else tensors


class WeightWriter:
    """Writes once. Without a `dtype`, each weight gets the one that it has in the source."""

    def __init__(self, blueprint: Blueprint, names: DiskNames, originals: Originals, dtype: torch.dtype | None) -> None:
        self.blueprint = blueprint
        self.names = names
        self.originals = originals
        self.stored = originals.stored
        self.dtype = dtype
        self.exact = True  # no trained value was rounded
        self._written: set[str] = set()
        self._tied_originals: dict[str, Tensor] = {}
        self._inexact: list[str] = []

    @property
    def untied(self) -> bool:
        """Whether weights that the config ties have come apart."""
        return any({copy, original} <= self._written for copy, original in self.names.tied.items())

    def write(self, folder: Path, weights: Iterable[Weight]) -> None:
        """The weights of a layer must come together."""
        _save_in_shards(folder, self._tensors(weights))
        if self._inexact:
            say(
                f"{self.originals.name} is gone or has changed, so {len(self._inexact):,} frozen weights, such as "
                f"{self._inexact[0]}, are written as the run held them, in half precision. To get them bit for bit, "
                "export with that model's folder as --model.name."
            )

    def update_config(self, directory: Path) -> None:
        """Makes `config.json` describe the weights that were written."""
        with side_files.edited(directory / "config.json") as config:
            if self.dtype:
                side_files.set_dtype(config, dtype_name(self.dtype))
            if self.untied:
                config["tie_word_embeddings"] = False
                config.get("text_config", config)["tie_word_embeddings"] = False

    def _tensors(self, weights: Iterable[Weight]) -> Iterator[tuple[str, Tensor]]:
        for _, layer in groupby(weights, key=lambda weight: _layer_of(weight.name)):
            yield from self._layer(layer).items()
        if self.blueprint.same_class:
            yield from self._rest_of_source()

    def _layer(self, weights: Iterable[Weight]) -> dict[str, Tensor]:
        named = {}
        unnamed = {}
        for weight in weights:
            self._written.add(weight.name)
            key = self.names.plain_key(weight.name)
            tensor = weight.tensor
            dtype = self._dtype_of(weight)
            if weight.trained:
                # Before any reshaping, so that it is rounded as it was in half-precision training.
                tensor = rounded(tensor, dtype)
                self.exact = self.exact and (dtype == weight.tensor.dtype or torch.equal(tensor, weight.tensor))
            elif key or not self.names.keys_of[weight.name]:
                tensor = self._untrained(key, tensor, dtype)
            if weight.name in self.names.tied.values():
                self._tied_originals[weight.name] = tensor
            if key and self.blueprint.same_class:
                named[key] = tensor
            else:
                unnamed[weight.name] = tensor
        for key, tensor in self.names.on_disk(unnamed).items():
            if key in self.names.converted:
                tensor = self._untrained(key, tensor, self._dtype_for(self.stored[key].dtype))
            named[key] = tensor
        return named

    def _dtype_of(self, weight: Weight) -> torch.dtype:
        keys = self.names.keys_of[weight.name]
        if not weight.tensor.is_floating_point() or (weight.is_buffer and not keys):
            return weight.tensor.dtype
        if self.names.frame and private.stays_fp32(self.names.frame, weight.name) and (self.dtype or not keys):
            return torch.float32
        return self._dtype_for(self.stored[keys[0]].dtype if keys else self.blueprint.dtype)

    def _dtype_for(self, stored: str) -> torch.dtype:
        """What a half-precision source keeps in fp32 stays so."""
        if stored not in FLOAT_DTYPES:
            stored = self.blueprint.dtype
        if self.dtype and (stored == self.blueprint.dtype or stored != "float32"):
            return self.dtype
        return getattr(torch, stored)

    def _untrained(self, key: str | None, held: Tensor, dtype: torch.dtype) -> Tensor:
        """The run may have held it in a dtype that lost some of its bits, and then the source still has them."""
        stored = self.stored[key].dtype if key else None
        lossy = stored in FLOAT_DTYPES and dtype_name(held.dtype) not in (stored, "float32")
        if key and lossy and held.dtype != dtype and held.is_floating_point():
            original = self.originals.get(key)
            if original is None:
                self._inexact.append(key)
            elif torch.equal(original.to(held.dtype), held):  # or else a subclass has changed it
                held = original
        return rounded(held, dtype)

    def _rest_of_source(self) -> Iterator[tuple[str, Tensor]]:
        """Second copies of tied weights, towers, and what transformers does not load."""
        loaded = self.names.frame.state_dict().keys() if self.names.frame else set()
        lost = []
        for key, name in self.names.name_of.items():
            is_float = self.stored[key].dtype in FLOAT_DTYPES
            if name in self._written or (self.blueprint.source_quantized and not (name in loaded and is_float)):
                continue
            tensor = self._tied_originals.get(self.names.tied.get(name, ""))
            if tensor is None:
                tensor = self.originals.get(key)
            if tensor is None:
                lost.append(key)
            else:
                yield key, rounded(tensor, self._dtype_for(self.stored[key].dtype)) if is_float else tensor
        if lost:
            say(
                f"{self.originals.name} is gone or has changed, so the export lacks {len(lost):,} weights that text "
                f"training does not use, such as {lost[0]}. To get them, export with its folder as --model.name."
            )


def _layer_of(name: str) -> str:
    numbered = re.match(r".*?\.\d+\.", name)
    return numbered[0] if numbered else name.rsplit(".", 2)[0]


def _save_in_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Holds one shard in memory."""
    limit = max(min(SHARD_BYTES, spare_memory() / 2), LEAST_SHARD_BYTES)
    shards: list[list[str]] = []
    total_bytes = 0
    for shard in in_files(tensors, limit):
        save_file(shard, folder / f"{len(shards)}.shard", {"format": "pt"})
        shards.append(list(shard))
        total_bytes += sum(tensor.nbytes for tensor in shard.values())
    if len(shards) == 1:
        (folder / "0.shard").rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, keys in enumerate(shards):
        name = f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors"
        (folder / f"{number}.shard").rename(folder / name)
        weight_map |= dict.fromkeys(keys, name)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
