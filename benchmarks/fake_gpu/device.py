"""Runs every operator that touches the GPU on fake tensors, and counts. Work on the host stays real.

Arrays on the device read as zeros, so two ways of computing something always agree. Scalars and booleans that are
derived from them follow.
"""

import traceback
import weakref
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor
from torch._library.custom_ops import OPDEFS
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fake_gpu.allocators import Block, Pinned, Pool, rounded
from fake_gpu.cards import Card
from fake_gpu.memo import Memo

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
ALIGNMENT = 512
NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "set_", "resize_", "record_stream", "sym_", "is_", "_local_scalar")
INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default)


@dataclass
class Counts:
    peak: int = 0  # bytes in tensors, kernels' workspaces and graphs' pools
    launches: Counter[str] = field(default_factory=Counter)
    syncs: list[str] = field(default_factory=list)  # where the host waited for the device
    early_syncs: list[str] = field(default_factory=list)  # those after which it had more to launch


def _tensors(values: object) -> list[Tensor]:
    if isinstance(values, Tensor):
        return [values]
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in _tensors(value)]
    return []


def _value(tensor: Tensor) -> float:
    return getattr(tensor, "reads_as", 0)


class Device(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, card: Card) -> None:
        super().__init__()
        self.card = card
        self._run = Memo()
        self.counts = Counts()
        self.allocated = 0  # outside the pools
        self.pools: weakref.WeakSet[Pool] = weakref.WeakSet()
        self.capturing: Pool | None = None
        self.forbids_syncs = False
        self.draws = 0  # stands for the random generator's state
        self.pinned = Pinned()
        self._storages: set[int] = set()
        self._in_mixer = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @property
    def used(self) -> int:
        return self.allocated + sum(pool.reserved for pool in self.pools)

    def restart_counts(self) -> Counts:
        self.counts = Counts(peak=self.used)
        return self.counts

    def launch(self, kernel: str) -> None:
        if self.capturing is None:
            self.counts.launches[kernel] += 1
            self.counts.early_syncs = self.counts.syncs.copy()

    def sync(self) -> None:
        if self.capturing or self.forbids_syncs:
            raise RuntimeError("called a synchronizing CUDA operation")
        frames = reversed(traceback.extract_stack())
        frame = next(f for f in frames if not {"torch", "fake_gpu"} & set(Path(f.filename).parts))
        self.counts.syncs.append(f"{Path(frame.filename).name}:{frame.lineno}")

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.prim.device.default:
            return args[0].fake_device
        kwargs = kwargs or {}
        if operator.namespace == "packtune_mixer":  # its Python body runs the kernels, or begins and ends graphs
            return self._run_mixer(operator, args, kwargs)
        if self._in_mixer:  # there, composite operators arrive whole
            with self:
                if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        inputs = _tensors((*args, *kwargs.values()))
        target = kwargs.get("device")
        from_device = any(isinstance(tensor, FakeTensor) for tensor in inputs)
        if not from_device and (target is None or target.type != "cuda"):
            return self._on_host(operator, args, kwargs)
        if operator in (aten._local_scalar_dense.default, aten.is_nonzero.default):
            self.sync()
            return torch.tensor(_value(args[0]), dtype=args[0].dtype).item()
        if operator in (aten.equal.default, aten.allclose.default):
            self.sync()
            return True
        if operator is aten.copy_.default and isinstance(args[0], FakeTensor) != isinstance(args[1], FakeTensor):
            return self._copy(*args, **kwargs)
        if operator is aten._to_copy.default and target and (target.type == "cuda") != from_device:
            dtype = kwargs.get("dtype") or args[0].dtype
            empty = aten.empty.memory_format
            copy = self.__torch_dispatch__(empty, (), (args[0].shape,), {"dtype": dtype, "device": target})
            return self._copy(copy, args[0], kwargs.get("non_blocking", False))
        if operator in INDEXING and any(index.is_cpu or index.dtype == torch.bool for index in _tensors(args[1])):
            self.sync()
            if operator is aten.index.Tensor:
                args = (args[0], [part for index in args[1] for part in self._positions(index)])

        result = self._run(operator, types, args, kwargs)
        name = operator.__name__.partition(".")[0]
        if torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in name:
            self.draws += 1
        for output in _tensors(result):
            if not operator.is_view:
                self._hold(output)
            if output.dtype == torch.bool or output.ndim == 0:
                output.reads_as = _result(operator, args, kwargs, inputs)
        if not operator.is_view and not name.startswith(NO_KERNEL):
            self.launch(name)
            self.counts.peak = max(self.counts.peak, self.used + _workspace(operator, args))
        return result

    def _run_mixer(self, operator, args, kwargs):
        self._in_mixer = True
        try:
            with self:
                return OPDEFS[operator.name()]._init_fn(*args, **kwargs)
        finally:
            self._in_mixer = False

    def alias_memory(self, tensor: Tensor) -> Tensor:
        """Returns a tensor of the same layout whose memory is not counted."""
        with _disable_current_modes():
            options = {"dtype": tensor.dtype, "device": CUDA}
            alias = self._run(aten.empty_strided.default, (), (tensor.shape, tensor.stride()), options)
        key = alias.untyped_storage()._cdata
        self._storages.add(key)
        weakref.finalize(alias.untyped_storage(), self._free, key, 0)
        return alias

    def _positions(self, index: Tensor | None) -> list[Tensor | None]:
        """A mask on the device is taken to select everything."""
        if not isinstance(index, FakeTensor) or index.dtype != torch.bool:
            return [index]
        return [index.new_empty(index.numel(), dtype=torch.long)] * index.ndim

    def _on_host(self, operator, args, kwargs):
        if not kwargs.get("pin_memory"):
            return operator(*args, **kwargs)
        tensor = operator(*args, **kwargs | {"pin_memory": False})
        weakref.finalize(tensor.untyped_storage(), self.pinned.give_back, self.pinned.take(tensor.nbytes))
        return tensor

    def _copy(self, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
        """Between host and device. An offloaded tensor's pages are never touched, so the host need not have them."""
        if not non_blocking:
            self.sync()
        elif isinstance(target, FakeTensor):
            self.launch("copy_to_device")
        if not isinstance(target, FakeTensor) and not (non_blocking and target.nbytes > 2**20):
            target.fill_(_value(source))
        return target

    def _hold(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage._cdata in self._storages or not storage.nbytes() or not tensor.is_cuda:
            return
        size = rounded(storage.nbytes(), ALIGNMENT)
        self._storages.add(storage._cdata)
        if self.capturing:
            weakref.finalize(storage, self._free_in_pool, storage._cdata, self.capturing, self.capturing.take(size))
        else:
            self.allocated += size
            weakref.finalize(storage, self._free, storage._cdata, size)
        self.counts.peak = max(self.counts.peak, self.used)

    def _free(self, key: int, size: int) -> None:
        self._storages.remove(key)
        self.allocated -= size

    def _free_in_pool(self, key: int, pool: Pool, block: Block) -> None:
        self._storages.remove(key)
        pool.give_back(block)


def _result(operator, args, kwargs, inputs: list[Tensor]) -> float:
    """What an operator would give for the values that its inputs read as."""
    if torch.Tag.pointwise not in operator.tags or "out" in kwargs:  # it moves or reduces them
        return _value(inputs[0]) if inputs else 0
    scalars = (torch.tensor(_value(arg), dtype=arg.dtype) if isinstance(arg, Tensor) else arg for arg in args)
    return _tensors(operator(*scalars, **kwargs))[0].nan_to_num().item()


def _workspace(operator, args) -> int:
    """What the attention kernels allocate inside: the queries' gradient in fp32, and the keys' for each query head."""
    if not operator.__name__.partition(".")[0].endswith(("flash_attention_backward", "efficient_attention_backward")):
        return 0
    _, q, k, *_ = _tensors(args)
    groups = q.shape[-2] // k.shape[-2] if q.ndim == 3 else 1
    return 4 * q.numel() + (2 * groups * k.nbytes if groups > 1 else 0)
