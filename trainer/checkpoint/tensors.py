"""A trainer's weights and optimizer, by name and in a form that owes nothing to layout or precision."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.optim import Optimizer

from trainer import private
from trainer.checkpoint.format import Checkpoint
from trainer.errors import UserError
from trainer.model.network import unwrapped
from trainer.optim.adamw import SplitAdamW
from trainer.optim.masters import Split
from trainer.optim.several import has_own_state_dict, load_own_state_dict, members
from trainer.parallel.gradients import local
from trainer.recipe import require
from trainer.state import Training

Tensors = dict[str, list[Tensor]]  # each in parts that can be copied as they are, and that `whole` puts together
Group = dict[str, Any]


def whole(parts: list[Tensor]) -> Tensor:
    """The tensor that a checkpoint stores. The parts are that tensor alone, or the fields of a `Split`."""
    if len(parts) == 1:
        return parts[0]
    weight, remainder, start = (part.cpu() for part in parts)
    return Split(weight.view(-1), remainder, int(start)).master().view(weight.shape)


class TrainedTensors:
    """`exported` names frozen weights that an adapter needs too. All ranks call all methods."""

    def __init__(self, training: Training, exported: Collection[str]) -> None:
        self.model = unwrapped(training.model)
        self.mesh = training.engine.mesh
        self.update = training.update
        self.optimizer = training.update.optimizer
        adapted = hasattr(training.model, "peft_config")
        named = dict(self.model.named_parameters())
        self.weights: dict[str, Tensor] = {
            f"weights/{name}": parameter
            for name, parameter in self.model.named_parameters(remove_duplicate=False)
            if name in exported or (name in named and (parameter.requires_grad or not adapted))
        }
        self.names = {id(parameter): name for name, parameter in named.items()}
        for number, group in enumerate(self.optimizer.param_groups):
            for index, parameter in enumerate(group["params"]):
                if id(parameter) not in self.names:  # a subclass's own, outside the model
                    self.names[id(parameter)] = f"{number}.{index}"
                    self.weights[f"extra/{number}.{index}"] = parameter
        self.first_settings = [dict(group) for group in self.optimizer.param_groups]
        self.kind = "+".join(map(_kind, members(self.optimizer)))

    def capture(self) -> tuple[Tensors, dict[str, Any]]:
        """This rank's share of the tensors, uncopied, and all else as JSON."""
        tensors = dict(self.weights)
        state = {}
        state_dicts = {}
        for number, optimizer in enumerate(members(self.optimizer)):
            if has_own_state_dict(optimizer):
                state_dicts[str(number)] = _encode(
                    optimizer.state_dict(), f"state_dicts/{number}", tensors, placed=True
                )
                continue
            for owner, values in optimizer.state.items():
                spare_name = f"{number}:{owner}" if number else owner  # if the key is no parameter
                name = self.names.get(id(owner), spare_name)
                state[name] = _encode(values, f"optimizer/{name}", tensors)
        states = self.mesh.all_gather(state)
        training = {
            "trained": [key for key, weight in self.weights.items() if weight.requires_grad],
            "optimizer": self.kind,
            "state": {name: tree for own in states for name, tree in own.items()},
            "groups": _encode(self._moved_settings(), "groups", tensors),
            "loss_scale": self.update.loss_scale if self.update.fp16 else None,
            "skipped": self.update.skipped,
        }
        if state_dicts:
            training["state_dicts"] = state_dicts
        if any(own.keys() != state.keys() for own in states):  # as in distributed Muon
            training["state_by_rank"] = [list(own) for own in states]
        return self._share(tensors), training

    def _moved_settings(self) -> list[Group]:
        """Some optimizers keep running values among their settings."""
        return [
            {
                key: value
                for key, value in group.items()
                if key not in ("params", "lr") and (isinstance(value, Tensor) or value is not first.get(key))
            }
            for group, first in zip(self.optimizer.param_groups, self.first_settings, strict=False)
        ]

    def _share(self, tensors: dict[str, Tensor]) -> Tensors:
        """This rank's shards and buffers. For any other tensor, the ranks that have it take turns."""
        holders: dict[str, list[int]] = {}
        for rank, keys in enumerate(self.mesh.all_gather(list(tensors))):
            for key in keys:
                holders.setdefault(key, []).append(rank)
        writers = {key: ranks[turn % len(ranks)] for turn, (key, ranks) in enumerate(holders.items())}
        share: Tensors = {}
        for key, tensor in tensors.items():
            if isinstance(tensor, DTensor) and not _is_sharded(tensor):
                tensor = tensor.full_tensor()
            if _is_sharded(tensor) or writers[key] == self.mesh.rank:
                share[key] = [local(tensor.detach())]
                if split := self.update.splits.get(tensor):
                    share[key] += [split.remainder, torch.tensor(split.start)]
        for name, buffer in saved_buffers(self.model).items():
            share[f"buffers{self.mesh.rank or ''}/{name}"] = [buffer.detach()]
        return share

    @torch.no_grad()
    def restore(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint.state["training"]
        trained = {key: weight for key, weight in self.weights.items() if weight.requires_grad}
        shapes = {key: checkpoint.shape(key) for key in saved["trained"]}
        odd = [key for key in shapes | trained if key not in trained or shapes.get(key) != trained[key].shape]
        cure = "Build the same one, or choose another output_dir."
        require(not odd, f"{checkpoint.folder} trains another model: {', '.join(odd[:3])} differs. {cure}")
        other = f"{checkpoint.folder} has the optimizer {saved['optimizer']}, and this run {self.kind}. {cure}"
        require(saved["optimizer"] == self.kind, other)

        self._restore_optimizers(checkpoint)
        for key, weight in trained.items():
            master = self._own_rows(checkpoint, key) if isinstance(weight, DTensor) else checkpoint.tensor(key)
            if split := self.update.splits.get(weight):
                split.assign(master.flatten())
            else:
                local(weight).copy_(master)
        for name, buffer in saved_buffers(self.model).items():
            # Ranks see different data, so their buffers can differ. A new rank takes the first one's.
            if keys := [k for k in (f"buffers{self.mesh.rank}/{name}", f"buffers/{name}") if k in checkpoint.pieces]:
                buffer.copy_(checkpoint.tensor(keys[0]))
        self.update.skipped = saved["skipped"]
        if self.update.fp16 and saved["loss_scale"]:
            self.update.loss_scale = saved["loss_scale"]

    def _restore_optimizers(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint.state["training"]
        optimizers = members(self.optimizer)
        owners = {
            self.names[id(parameter)]: (optimizer, group, parameter)
            for optimizer in optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        names_by_rank = saved.get("state_by_rank", [saved["state"]] * self.mesh.size)
        divided = f"The optimizer of {checkpoint.folder} divides its state among {len(names_by_rank)} processes"
        require(len(names_by_rank) == self.mesh.size, f"{divided}. Continue on as many.")
        for name in names_by_rank[self.mesh.rank]:
            tree = saved["state"][name]
            if name in owners:
                optimizer, group, parameter = owners[name]
                optimizer.state[parameter] = self._decode(tree, checkpoint, parameter, group)
            else:
                number, _, key = name.rpartition(":")
                optimizer = optimizers[int(number or 0)]
                optimizer.state[key] = self._decode(tree, checkpoint, None, optimizer.param_groups[0])
        for group, tree in zip(self.optimizer.param_groups, saved["groups"]["list"], strict=False):
            group.update(self._decode(tree, checkpoint, None, group))
        for number, tree in saved.get("state_dicts", {}).items():
            load_own_state_dict(optimizers[int(number)], self._decode(tree, checkpoint, None, {}))

    def _decode(self, tree: Any, checkpoint: Checkpoint, owner: Tensor | None, group: Group) -> Any:
        if not isinstance(tree, dict):
            return tree
        ((kind, content),) = tree.items()
        if kind == "dict":
            return {name: self._decode(item, checkpoint, owner, group) for name, item in content}
        if kind in ("list", "tuple"):
            items = [self._decode(item, checkpoint, owner, group) for item in content]
            return items if kind == "list" else tuple(items)
        place = _place_beside(owner, group, checkpoint.shape(content)) if kind == "tensor" else kind
        device = self.mesh.device if owner is None else owner.device
        return self._read(checkpoint, content, place, torch.device("cpu") if place == "host" else device)

    def _read(self, checkpoint: Checkpoint, key: str, place: str, device: torch.device) -> Tensor:
        ranks = next((weight.device_mesh for weight in self.weights.values() if isinstance(weight, DTensor)), None)
        if ranks is not None and place == "sharded":
            piece = self._own_rows(checkpoint, key).to(device)
            frame = torch.empty(checkpoint.shape(key), device="meta")
            return DTensor.from_local(piece, ranks, [Shard(0)], shape=frame.shape, stride=frame.stride())
        tensor = checkpoint.tensor(key).to(device, copy=True)
        if ranks is not None and place == "replicated":
            return DTensor.from_local(tensor, ranks, [Replicate()])
        return tensor

    def _own_rows(self, checkpoint: Checkpoint, key: str) -> Tensor:
        rows = -(-checkpoint.shape(key)[0] // self.mesh.size)
        return checkpoint.rows(key, rows * self.mesh.rank, rows * (self.mesh.rank + 1))


def saved_buffers(model: torch.nn.Module) -> dict[str, Tensor]:
    return {
        f"{path}.{name}".lstrip("."): buffer
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if private.is_persistent(module, name)
    }


def _kind(optimizer: Optimizer) -> str:
    return "AdamW" if isinstance(optimizer, SplitAdamW) else type(optimizer).__name__


def _is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and tensor.placements == (Shard(0),)


def _place_of(tensor: Tensor) -> str:
    if isinstance(tensor, DTensor):
        return "sharded" if _is_sharded(tensor) else "replicated"
    return "host" if tensor.is_cpu else "device"


def _place_beside(owner: Tensor | None, group: Group, shape: tuple[int, ...]) -> str:
    """Where state belongs in this run's layout, whichever layout saved it."""
    if not shape:  # torch's optimizers count steps on the host, unless their kernels do the counting
        return "device" if group.get("fused") or group.get("capturable") else "host"
    if not isinstance(owner, DTensor):
        return "device"
    return "sharded" if shape[0] == owner.shape[0] else "replicated"


def _encode(value: Any, key: str, tensors: dict[str, Tensor], placed: bool = False) -> Any:
    """As JSON, with each tensor moved to `tensors`. `placed` notes where it was, for state that has no parameter."""
    if isinstance(value, Tensor):
        tensors[key] = value
        return {_place_of(value) if placed else "tensor": key}
    if isinstance(value, dict) and all(isinstance(name, int | str) for name in value):
        return {"dict": [[name, _encode(item, f"{key}/{name}", tensors, placed)] for name, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encode(item, f"{key}/{index}", tensors, placed) for index, item in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": items}
    if value is None or isinstance(value, int | float | str):
        return value
    raise UserError(
        f"{key} is a {type(value).__name__} that a checkpoint cannot hold. Have build_optimizer return an optimizer "
        "whose state is tensors, numbers and text, in lists and in dicts with numbers or text as keys."
    )
