"""A static cache with one slot for each sequence: keys and values, convolution inputs and recurrent states.

Its tensors never move or grow, so a CUDA graph can update them. A packed prefill fills any slots, and a decoding
step advances the first slots by one token each.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from trainer import private
from trainer.batch import Segments, on_device
from trainer.model.attention.by_segment import attend_with_mask
from trainer.model.attention.choose import Call
from trainer.model.attention.interface import find_choice
from trainer.model.attention.rule import Rule
from trainer.model.mixer import ConvolutionOptions, Mixer, Operation, ScanOptions
from trainer.model.network import Network
from trainer.model.probe import Findings
from trainer.model.recurrent.chunked import advance_state
from trainer.model.recurrent.convolution import ConvolutionCall
from trainer.model.recurrent.interface import build_filter, build_scan
from trainer.model.recurrent.row import Row
from trainer.model.recurrent.scan import ScanCall, scan_with_final_states

MAX_FLASH_SEQUENCES = 65_535  # the limit of a CUDA grid's second dimension


@dataclass(frozen=True)
class Prefill:
    """A packed row of prompts, and the slots that they fill. Several slots can take one prompt."""

    network: Network
    segments: Segments
    slots: list[int]
    paths: list[np.ndarray]  # for each slot, the row positions of its prompt's tokens
    indices: dict[object, Any] = field(default_factory=dict)  # shared by the layers of one shape

    def to_device(self, values: np.ndarray | list[int]) -> Tensor:
        return on_device(torch.as_tensor(values), self.network.device)


@dataclass(frozen=True)
class DecodeStep:
    lengths: Tensor  # [rows] the tokens that each slot holds before this step
    max_length: int  # an upper bound on the tokens of any slot after this step
    indices: dict[object, Any] = field(default_factory=dict)  # shared by the layers of one shape


class _StepIndices(NamedTuple):
    """Each pair of a row and a key head is one sequence for the flash kernel, whose queries are that head's group."""

    destinations: Tensor  # [rows * key heads] into the cache, flattened to [-1, size]
    query_bounds: Tensor
    key_bounds: Tensor
    key_counts: Tensor
    visible: Tensor  # [rows, 1, 1, columns]


class _KeyValueCache:
    """A windowed layer's cache is a ring buffer. Keys carry their positions, so their order does not matter."""

    def __init__(self, call: Call, slot_count: int, capacity: int, network: Network) -> None:
        self.call = call
        self.capacity = min(capacity, call.rule.window or capacity)
        choice = find_choice(network.attention_choices, call.head_size, call.rule.window)
        fits_grid = slot_count * call.key_heads <= MAX_FLASH_SEQUENCES
        self._uses_flash = choice is not None and choice.kernel == "flash" and fits_grid
        self.tensors = [
            torch.empty(slot_count, call.key_heads, self.capacity, size, dtype=call.dtype, device=network.device)
            for size in (call.head_size, call.value_size)
        ]
        self._initialized_columns = 0

    def initialize(self, column_count: int) -> None:
        """Zeroes new columns, since a masked NaN would still reach the output. Host pages stay untouched until then."""
        if min(column_count, self.capacity) > self._initialized_columns:
            for tensor in self.tensors:
                tensor[:, :, self._initialized_columns : column_count] = 0
            self._initialized_columns = column_count

    def get_used_tensors(self) -> list[Tensor]:
        return [tensor[:, :, : self._initialized_columns] for tensor in self.tensors]

    def prefill(self, prefill: Prefill, rule: Rule, tensors: Sequence[Tensor]) -> Tensor:
        heads = self.call.key_heads
        if (self.capacity, heads) not in prefill.indices:
            columns = [np.arange(len(path))[-self.capacity :] % self.capacity for path in prefill.paths]
            slots = np.repeat(prefill.slots, list(map(len, columns)))
            destinations = (slots[:, None] * heads + np.arange(heads)) * self.capacity + np.concatenate(columns)[
                :, None
            ]
            sources = np.concatenate([path[-self.capacity :] for path in prefill.paths])
            prefill.indices[self.capacity, heads] = prefill.to_device(destinations.ravel()), prefill.to_device(sources)
        destinations, sources = prefill.indices[self.capacity, heads]
        self._write(destinations, [states.index_select(0, sources) for states in tensors[1:3]])
        return prefill.network.mix_row(prefill.segments, rule, tensors)

    def decode(self, step: DecodeStep, rule: Rule, tensors: Sequence[Tensor]) -> Tensor:
        q, k, v, *rest = tensors
        row_count, heads, _ = k.shape
        q = q.unflatten(1, (heads, -1))  # [rows, key heads, group, size]
        sinks = rest[0].view(heads, -1) if rest else None
        if (self.capacity, heads, q.shape[2]) not in step.indices:
            step.indices[self.capacity, heads, q.shape[2]] = self._compute_indices(step, q.shape[2])
        indices = step.indices[self.capacity, heads, q.shape[2]]
        self._write(indices.destinations, [k, v])
        if not self._uses_flash:
            keys, values = (tensor[:row_count, :, : step.max_length] for tensor in self.tensors)
            return attend_with_mask(rule, q, keys, values, indices.visible, sinks).flatten(1, 2)
        inputs = (states.reshape(-1, 1, states.shape[-1]) for states in (q, *self.tensors))
        bounds = (indices.query_bounds, indices.key_bounds, q.shape[2], self.capacity)
        out, logsumexp, *_ = private.flash_attention_forward(
            *inputs, *bounds, 0.0, False, False, scale=rule.scale, seqused_k=indices.key_counts
        )
        out = out.view(q.shape)
        if sinks is not None:  # a sink takes its part of the softmax, and adds no value
            out = (out * torch.sigmoid(logsumexp.view(q.shape[:3]) - sinks)[..., None]).to(q.dtype)
        return out.flatten(1, 2)

    def _write(self, destinations: Tensor, keys_and_values: Sequence[Tensor]) -> None:
        for tensor, states in zip(self.tensors, keys_and_values, strict=True):
            tensor.flatten(0, 2).index_copy_(0, destinations, states.flatten(0, 1))

    def _compute_indices(self, step: DecodeStep, group_size: int) -> _StepIndices:
        lengths = step.lengths[:, None].expand(-1, self.call.key_heads).flatten()
        sequences = torch.arange(len(lengths) + 1, device=lengths.device)
        columns = torch.arange(min(step.max_length, self.capacity), device=lengths.device)
        return _StepIndices(
            destinations=sequences[:-1] * self.capacity + lengths % self.capacity,
            query_bounds=(sequences * group_size).int(),
            key_bounds=(sequences * self.capacity).int(),
            key_counts=(lengths + 1).clamp(max=self.capacity).int(),
            visible=(columns <= step.lengths[:, None])[:, None, None],
        )


class _ConvolutionCache:
    def __init__(self, call: ConvolutionCall, slot_count: int, device: torch.device) -> None:
        self.reach = (call.width - 1) * call.dilation
        self.inputs = torch.zeros(slot_count, self.reach, call.channels, dtype=call.dtype, device=device)

    def prefill(self, prefill: Prefill, options: ConvolutionOptions, tensors: Sequence[Tensor]) -> Tensor:
        if ("convolution", self.reach) not in prefill.indices:
            # Index 0 is a row of zeros, for positions before a prompt's first token.
            sources = np.stack([np.pad(path + 1, (self.reach, 0))[len(path) :] for path in prefill.paths])
            prefill.indices["convolution", self.reach] = prefill.to_device(prefill.slots), prefill.to_device(sources)
        slots, sources = prefill.indices["convolution", self.reach]
        self.inputs.index_copy_(0, slots, pad(tensors[0], (0, 0, 1, 0))[sources])
        return prefill.network.mix_row(prefill.segments, options, tensors)

    def decode(self, step: DecodeStep, options: ConvolutionOptions, tensors: Sequence[Tensor]) -> Tensor:
        states = tensors[0]
        history = self.inputs[: len(states)]
        windows = torch.cat([history, states[:, None]], dim=1)
        history.copy_(windows[:, 1:])
        return build_filter(options, tensors).apply(windows[:, :: options.dilation]).to(states.dtype)


class _ScanCache:
    def __init__(self, call: ScanCall, slot_count: int, device: torch.device) -> None:
        self.states = torch.zeros(slot_count, call.heads, call.key_size, call.value_size, device=device)

    def prefill(self, prefill: Prefill, options: ScanOptions, tensors: Sequence[Tensor]) -> Tensor:
        if "scan" not in prefill.indices:
            final_positions = np.array([path[-1] for path in prefill.paths])
            row = Row(prefill.segments, prefill.network.device, final_positions)
            prefill.indices["scan"] = prefill.to_device(prefill.slots), row
        slots, row = prefill.indices["scan"]
        scan = build_scan(options, tensors)
        out, states = scan_with_final_states(row, prefill.network.recurrence.get_scan_kernel(scan), scan)
        self.states.index_copy_(0, slots, states)
        return out

    def decode(self, step: DecodeStep, options: ScanOptions, tensors: Sequence[Tensor]) -> Tensor:
        return advance_state(build_scan(options, tensors), self.states[: len(tensors[0])])


def count_slot_bytes(findings: Findings, capacity: int) -> int:
    """Returns the bytes of one slot that holds `capacity` tokens."""
    total = sum(call.key_bytes * min(capacity, call.rule.window or capacity) for call in findings.calls)
    for call in findings.recurrent_calls:
        if isinstance(call, ScanCall):
            total += call.heads * call.key_size * call.value_size * torch.float32.itemsize
        else:
            total += (call.width - 1) * call.dilation * call.channels * call.dtype.itemsize
    return total


class SlotCache:
    """One cache for each mixing operation of a forward pass, in the order in which the probe observed them."""

    def __init__(self, findings: Findings, slot_count: int, capacity: int) -> None:
        network = findings.network
        calls = findings.recurrent_calls
        device = network.device
        self._attention = [_KeyValueCache(call, slot_count, capacity, network) for call in findings.calls]
        self._convolutions = [_ConvolutionCache(c, slot_count, device) for c in calls if isinstance(c, ConvolutionCall)]
        self._scans = [_ScanCache(call, slot_count, device) for call in calls if isinstance(call, ScanCall)]

    def build_mixer(self, work: Prefill | DecodeStep) -> Mixer:
        """Returns the mixer for one forward pass."""
        caches: dict[type, list[Any]] = {
            Rule: self._attention,
            ConvolutionOptions: self._convolutions,
            ScanOptions: self._scans,
        }
        return _CacheMixer(work, {operation_type: iter(layers) for operation_type, layers in caches.items()})

    def initialize(self, column_count: int) -> None:
        """Call this before any pass after which a slot holds `column_count` tokens."""
        for cache in self._attention:
            cache.initialize(column_count)

    def clear_recurrent_states(self) -> None:
        for tensor in self._get_recurrent_tensors():
            tensor.zero_()

    def move(self, sources: Tensor, destinations: Tensor) -> None:
        keys_and_values = [tensor for cache in self._attention for tensor in cache.get_used_tensors()]
        for tensor in keys_and_values + self._get_recurrent_tensors():
            tensor.index_copy_(0, destinations, tensor.index_select(0, sources))

    def _get_recurrent_tensors(self) -> list[Tensor]:
        return [cache.inputs for cache in self._convolutions] + [cache.states for cache in self._scans]


@dataclass
class _CacheMixer(Mixer):
    work: Prefill | DecodeStep
    caches: dict[type, Any]  # an iterator over the layers' caches for each type of operation

    def forward(self, operation: Operation, tensors: Sequence[Tensor]) -> tuple[Tensor, int]:
        cache = next(self.caches[type(operation)])
        run = cache.prefill if isinstance(self.work, Prefill) else cache.decode
        return run(self.work, operation, tensors).contiguous(), 0
