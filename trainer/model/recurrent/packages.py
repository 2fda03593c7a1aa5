"""Calls into the optional kernel packages, which run on GPUs only."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from trainer.batch import on_device
from trainer.model.recurrent.convolution import ConvolutionCall, Filter
from trainer.model.recurrent.row import Level
from trainer.model.recurrent.scan import Scan, ScanCall

Call = ConvolutionCall | ScanCall
Function = Callable[..., Any]
FLA_CHUNK = 64  # tokens; the default of flash-linear-attention


@dataclass(frozen=True)
class Offer:
    """A package's function, and how it becomes one of our kernels."""

    module: str
    function: str
    adapter: Function

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    def load(self) -> Function:
        return partial(self.adapter, getattr(import_module(self.module), self.function))


def offers(call: Call) -> list[Offer]:
    """The best first."""
    if isinstance(call, ConvolutionCall):
        if call.dilation > 1 or call.activation not in (None, "silu", "swish"):
            return []
        return [
            Offer("causal_conv1d", "causal_conv1d_fn", _causal_conv1d),
            Offer("fla.modules.causal_conv1d", "causal_conv1d", _fla_convolution),
        ]
    if call.channel_decay:
        return [Offer("fla.ops.kda", "chunk_kda", _fla_delta)]
    if call.delta:
        return [
            Offer("fla.ops.gated_delta_rule", "chunk_gated_delta_rule", _fla_gated_delta),
            # On Hopper with Triton 3.4 to 3.7.0, the first one refuses to run its backward pass.
            Offer("fla.ops.kda", "chunk_kda", _fla_delta_by_channel),
        ]
    return [
        Offer("fla.ops.simple_gla", "chunk_simple_gla", _fla_mamba),
        Offer("mamba_ssm.ops.triton.ssd_combined", "mamba_chunk_scan_combined", _mamba_ssm),
    ]


def _causal_conv1d(function: Function, states: Tensor, taps: Filter) -> Tensor:
    out = function(states.contiguous()[None].mT, taps.weight, taps.bias, activation=taps.activation)
    return out.squeeze(0).T


def _fla_convolution(function: Function, states: Tensor, taps: Filter) -> Tensor:
    out, _ = function(x=states.contiguous()[None], weight=taps.weight, bias=taps.bias, activation=taps.activation)
    return out.squeeze(0)


def _fla(
    function: Function, scan: Scan, v: Tensor, level: Level, states: Tensor | None, **more: Any
) -> tuple[Tensor, Tensor | None]:
    out, states = function(
        q=scan.q[None],
        k=scan.k[None],
        v=v[None],
        g=scan.decay[None],
        scale=scan.scale,
        initial_state=states,
        output_final_state=level.hands_on,
        cu_seqlens=level.bounds,
        cu_seqlens_cpu=level.host_bounds,
        **more,
    )
    return out.squeeze(0), states


def _fla_delta(
    function: Function, scan: Scan, level: Level, states: Tensor | None, **more: Any
) -> tuple[Tensor, Tensor | None]:
    options = {"beta": scan.beta[None], "use_qk_l2norm_in_kernel": scan.normalize}
    return _fla(function, scan, scan.v, level, states, **options, **more)


def _fla_gated_delta(
    function: Function, scan: Scan, level: Level, states: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    return _fla_delta(function, scan, level, states, chunk_indices=_compute_chunk_indices(level))


@lru_cache(maxsize=32)  # every layer asks for the same
def _compute_chunk_indices(level: Level) -> Tensor:
    """Returns each chunk's run, and its index in that run. The package's own copy to the device would block."""
    pairs = [(run, chunk) for run, length in enumerate(level.lengths) for chunk in range(-(-length // FLA_CHUNK))]
    return on_device(torch.tensor(pairs), level.bounds.device)


def _fla_delta_by_channel(
    function: Function, scan: Scan, level: Level, states: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """A head's decay is the special case of a decay for each key channel in which all channels agree."""
    scan = scan.with_key_heads(scan.v.shape[1])
    return _fla_delta(function, replace(scan, decay=scan.decay[..., None].expand_as(scan.k)), level, states)


def _fla_mamba(function: Function, scan: Scan, level: Level, states: Tensor | None) -> tuple[Tensor, Tensor | None]:
    v = (scan.v * scan.beta[..., None]).to(scan.v.dtype)
    return _fla(function, scan.with_key_heads(v.shape[1]), v, level, states)


def _mamba_ssm(function: Function, scan: Scan, level: Level, states: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """With `seq_idx` it takes and gives one state for the whole row, so runs that trade states go one by one."""

    def call(x: Tensor, dt: Tensor, b: Tensor, c: Tensor, **options: Any) -> Any:
        return function(x[None], dt[None], scan.rate, b[None], c[None], chunk_size=128, **options)

    streams = (scan.v, scan.beta, scan.k, scan.q)
    if states is None and not level.hands_on:
        runs = torch.repeat_interleave(level.bounds.diff(), output_size=len(scan.v))
        return call(*streams, seq_idx=runs.int()[None]).squeeze(0), None
    firsts = [None] * len(level.lengths) if states is None else states.mT.contiguous().split(1)
    outs = []
    finals = []
    for first, *run in zip(firsts, *(stream.split(list(level.lengths)) for stream in streams), strict=True):
        out, final = call(*run, initial_states=first, return_final_states=True)
        outs.append(out.squeeze(0))
        finals.append(final.mT)
    return torch.cat(outs), torch.cat(finals).float() if level.hands_on else None
