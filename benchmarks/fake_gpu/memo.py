"""Remembers the shape of each operator's result. Torch's own cache for fake tensors takes twice as long to ask."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode


class Layout(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device


def _key(value: object) -> Hashable:
    if isinstance(value, Tensor):
        device = getattr(value, "fake_device", None)
        return Layout(value.shape, value.stride(), value.storage_offset(), value.dtype, device)
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    return type(value), value


class Memo:
    def __init__(self) -> None:
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._results: dict[Hashable, Layout] = {}

    def __call__(self, operator, types, args, kwargs):
        key = (operator, _key(args), _key(tuple(kwargs.items())))
        layout = self._results.get(key)
        if layout is None:
            result = self._mode.dispatch(operator, types, args, kwargs)
            if isinstance(result, FakeTensor) and _is_plain(operator, args, result):
                self._results[key] = _key(result)
            return result
        meta = torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device="meta")
        if operator.is_view:
            meta.set_(args[0].untyped_storage(), layout.offset, layout.shape, layout.stride)
        return FakeTensor(self._mode, meta, layout.device)


def _is_plain(operator, args, result: Tensor) -> bool:
    """Whether it makes a new tensor, or a view that it declares."""
    aliases = bool(args) and isinstance(args[0], Tensor) and args[0].untyped_storage() is result.untyped_storage()
    return not operator._schema.is_mutable and aliases == operator.is_view
