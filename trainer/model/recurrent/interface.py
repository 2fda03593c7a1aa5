"""Stands in for the functions through which transformers' hybrids convolve and scan, so that models stay stock.

Each model's file has its own copy of them, under the same names, and looks them up at every call.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from trainer.batch import Segments
from trainer.model.mixer import ConvolutionOptions, ScanOptions, is_redirected, run_mixer
from trainer.model.patches import Patches
from trainer.model.recurrent.chunked import chunked
from trainer.model.recurrent.convolution import Filter, convolve, depthwise
from trainer.model.recurrent.packages import Call, Function
from trainer.model.recurrent.row import Row
from trainer.model.recurrent.scan import Scan, ScanKernel, scan_row
from trainer.model.sources import Sources

FUSED_MAMBA = "mamba2_split_conv1d_scan_combined"
# Transformers sends these to flash-linear-attention if that is installed, and in 5.17 does so for CPU tensors too.
PACKAGE_BACKED_FUNCTIONS = (
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
    "chunk_kimi_delta_attention",
    "recurrent_kimi_delta_attention",
)


class Recurrence:
    """One model's convolutions and scans. Calls without an entry in `kernels` run in torch alone.

    Not every layer passes keywords on, so the row waits here. The stand-ins are made once, since compiled layers
    would be traced again for new ones.
    """

    def __init__(self, model: nn.Module, kernels: Mapping[Call, Function] | None = None) -> None:
        self.kernels = kernels or {}
        self.observer: Callable[[Call], None] | None = None
        self._row: Row | None = None
        stand_ins: dict[str, Function] = {
            "causal_conv1d_fn": self._convolution,
            "torch_chunk_gated_delta_rule": self._delta_rule,
            "chunk_kimi_delta_attention": self._delta_rule,
            "mamba2_chunk_scan": self._mamba,
        }
        self._traceable_stand_ins = stand_ins
        self._stand_ins = {name: torch.compiler.disable(method) for name, method in stand_ins.items()}
        self._sources = Sources(model)

    def apply(self, patches: Patches, segments: Segments | None, device: torch.device) -> None:
        """Without segments, only keeps Mamba-2 off its fused path, which reads weights past their adapters."""
        self._sources.replace(patches, {FUSED_MAMBA: _declined})
        if is_redirected():
            self._sources.replace(patches, self._traceable_stand_ins)
        elif segments is not None:
            self._sources.replace(patches, self._stand_ins)
        if segments is not None:
            patches.set(self, "_row", Row(segments, device))

    def use_reference_functions(self, patches: Patches) -> None:
        """Makes the stock model run its own torch code, which needs no kernel and so can be a kernel's reference."""
        for name in PACKAGE_BACKED_FUNCTIONS:
            for module in self._sources.defining(name):
                patches.set(module, name, inspect.unwrap(getattr(module, name)))

    def mix_row(self, operation: ConvolutionOptions | ScanOptions, tensors: Sequence[Tensor]) -> Tensor:
        """Runs a convolution or a scan over the row that was given to `apply`."""
        assert self._row is not None
        if isinstance(operation, ScanOptions):
            scan = build_scan(operation, tensors)
            return scan_row(self._row, self.get_scan_kernel(scan), scan)
        taps = build_filter(operation, tensors)
        return convolve(self._row, self._kernel(taps.call(tensors[0].dtype)) or depthwise, tensors[0], taps)

    def get_scan_kernel(self, scan: Scan) -> ScanKernel:
        return self._kernel(scan.call) or chunked

    def _mix(self, states: Tensor, operation: ConvolutionOptions | ScanOptions, tensors: list[Tensor]) -> Tensor:
        """`states` is one of the layer's inputs, as [1, tokens, ...]."""
        if is_redirected():
            return run_mixer(operation, tensors)
        assert self._row is not None
        if states.shape[:2] != (1, self._row.tokens):
            raise NotImplementedError("it convolves or scans something other than its tokens")
        return self.mix_row(operation, tensors)

    def _convolution(
        self,
        hidden_states: Tensor,  # [1, channels, tokens]
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
        **_: Any,
    ) -> Tensor:
        tensors = [hidden_states.squeeze(0).T, weight, *([] if bias is None else [bias])]
        return self._mix(hidden_states.mT, ConvolutionOptions(activation, dilation), tensors).T[None]

    def _delta_rule(
        self,
        query: Tensor,  # [1, tokens, key heads, key size]
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        use_qk_l2norm_in_kernel: bool = False,
        **_: Any,
    ) -> tuple[Tensor, None]:
        tensors = [*_operands(query, key, value), beta.squeeze(0), g.squeeze(0).float()]
        out = self._mix(value, ScanOptions(use_qk_l2norm_in_kernel), tensors)
        return out[None].to(query.dtype).contiguous(), None

    def _mamba(
        self,
        hidden_states: Tensor,  # [1, tokens, heads, head size]
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor | None = None,
        dt_bias: Tensor | None = None,
        dt_softplus: bool = False,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        **_: Any,
    ) -> Tensor:
        dt = dt.squeeze(0).float()
        if dt_bias is not None:
            dt = dt + dt_bias
        if dt_softplus:
            dt = softplus(dt)
        dt = dt.clamp(*dt_limit)
        tensors = [*_operands(C, B, hidden_states), dt, A.float() * dt, A.float()]
        out = self._mix(hidden_states, ScanOptions(normalize=False), tensors)[None]
        if D is not None:
            out = torch.addcmul(out, hidden_states, D.view(len(D), -1))
        return out.contiguous()

    def _kernel(self, call: Call) -> Function | None:
        if self.observer is not None:
            self.observer(call)
        return self.kernels.get(call)


def build_scan(options: ScanOptions, tensors: Sequence[Tensor]) -> Scan:
    q, k, v, beta, decay, *rate = tensors
    return Scan(q, k, v, beta, decay, rate[0] if rate else None, options.normalize)


def build_filter(options: ConvolutionOptions, tensors: Sequence[Tensor]) -> Filter:
    _, weight, *bias = tensors
    return Filter(weight, bias[0] if bias else None, options.activation, options.dilation)


def _declined(*_: Any, **__: Any) -> None:
    """The layer then takes its other path."""


def _operands(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """Without the dimension of rows, and in one dtype."""
    device = v.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else v.dtype
    return [states.squeeze(0).to(dtype) for states in (q, k, v)]
