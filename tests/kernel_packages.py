"""CPU stand-ins for the GPU kernel packages: token by token, with the arguments and shapes that those document."""

import sys
from collections import Counter
from functools import partial
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import ModuleType

import torch
from torch.nn.functional import conv1d, silu

from trainer.model.recurrent import choose


def recur(q, k, v, decay, beta, state):
    """One sequence. With `beta` it follows the delta rule. The state is [heads, key size, value size]."""
    q, k = (states.repeat_interleave(v.shape[1] // k.shape[1], dim=1).float() for states in (q, k))
    outs = []
    for token, written in enumerate(v.float()):
        state = state * decay[token].exp().view(len(state), -1, 1)
        if beta is not None:
            written = beta[token, :, None] * (written - torch.einsum("hk,hkv->hv", k[token], state))
        state = state + k[token, :, :, None] * written[:, None]
        outs.append(torch.einsum("hk,hkv->hv", q[token], state))
    return torch.stack(outs), state


def fla_scan(q, k, v, g, beta, scale, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu):
    assert len(q) == 1
    assert q.dtype == k.dtype == v.dtype
    assert cu_seqlens.dtype == torch.long
    assert cu_seqlens.tolist() == cu_seqlens_cpu.tolist()
    shape = (len(cu_seqlens) - 1, v.shape[2], k.shape[3], v.shape[3])
    states = torch.zeros(shape) if initial_state is None else initial_state
    assert (states.shape, states.dtype) == (shape, torch.float32)
    results = []
    for state, (start, end) in zip(states, pairwise(cu_seqlens.tolist()), strict=True):
        results.append(recur(*(x if x is None else x[0, start:end] for x in (q, k, v, g, beta)), state))
    outs, finals = zip(*results, strict=True)
    return (scale * torch.cat(outs))[None].to(v.dtype), torch.stack(finals) if output_final_state else None


def fla_delta(decay_dimensions, q, k, v, g, beta, use_qk_l2norm_in_kernel=False, chunk_indices=None, **options):
    if chunk_indices is not None:
        chunk_counts = (options["cu_seqlens"].diff() / 64).ceil().int()
        assert chunk_indices.tolist() == [[run, n] for run, count in enumerate(chunk_counts) for n in range(count)]
    assert g.ndim == decay_dimensions
    assert g.shape[:3] == beta.shape == v.shape[:3]
    if use_qk_l2norm_in_kernel:
        q, k = ((x / (x.float().square().sum(-1, keepdim=True) + 1e-6).sqrt()).to(x.dtype) for x in (q, k))
    return fla_scan(q, k, v, g, beta, **options)


def chunk_simple_gla(q, k, v, g, **options):
    assert q.shape[:3] == k.shape[:3] == v.shape[:3] == g.shape
    return fla_scan(q, k, v, g, None, **options)


def mamba_chunk_scan_combined(x, dt, A, B, C, chunk_size, initial_states=None, seq_idx=None, return_final_states=False):
    """Its states are [rows, heads, head size, state size], and only a row's first sequence gets one."""
    assert len(x) == 1
    assert seq_idx is None or (seq_idx.dtype, seq_idx.shape) == (torch.int32, x.shape[:2])
    zeros = torch.zeros(x.shape[2], B.shape[3], x.shape[3])
    lengths = x.shape[1] if seq_idx is None else seq_idx[0].unique_consecutive(return_counts=True)[1].tolist()
    outs = []
    for sequence in zip(*(stream[0].split(lengths) for stream in (C, B, x * dt[..., None], A * dt)), strict=True):
        out, state = recur(*sequence, None, zeros if outs or initial_states is None else initial_states[0].mT)
        outs.append(out)
    out = torch.cat(outs)[None].to(x.dtype)
    return (out, state.mT[None]) if return_final_states else out


def causal_conv1d_fn(x, weight, bias=None, *, activation=None):
    assert activation in (None, "silu", "swish")
    out = conv1d(x.float(), weight.float()[:, None], padding=weight.shape[1] - 1, groups=len(weight))[..., : x.shape[2]]
    out = out if bias is None else out + bias[:, None]
    return (silu(out) if activation else out).to(x.dtype)


def fla_causal_conv1d(x, weight=None, bias=None, *, activation=None):
    return causal_conv1d_fn(x.mT, weight, bias, activation=activation).mT, None


PACKAGES = {
    "fla": {
        "fla.ops.gated_delta_rule.chunk_gated_delta_rule": partial(fla_delta, 3),
        "fla.ops.kda.chunk_kda": partial(fla_delta, 4),
        "fla.ops.simple_gla.chunk_simple_gla": chunk_simple_gla,
        "fla.modules.causal_conv1d.causal_conv1d": fla_causal_conv1d,
    },
    "mamba_ssm": {"mamba_ssm.ops.triton.ssd_combined.mamba_chunk_scan_combined": mamba_chunk_scan_combined},
    "causal_conv1d": {"causal_conv1d.causal_conv1d_fn": causal_conv1d_fn},
}


def install(monkeypatch, packages, faults=None):
    """As if on a GPU with only these packages. Returns the count of calls, by function.

    `faults` maps a function's name to one that gets it, and then its arguments.
    """
    calls = Counter()

    def counted(name, function, *inputs, **options):
        calls[name] += 1
        if name in (faults or {}):
            return faults[name](function, *inputs, **options)
        return function(*inputs, **options)

    monkeypatch.setattr(choose, "packages_run_on", lambda _: True)
    for package, functions in PACKAGES.items():
        monkeypatch.setitem(sys.modules, package, module(package) if package in packages else None)
        for path, function in functions.items() if package in packages else ():
            home, _, name = path.rpartition(".")
            monkeypatch.setitem(sys.modules, home, module(home))
            setattr(sys.modules[home], name, partial(counted, name, function))
    return calls


def module(name):
    made = ModuleType(name)
    made.__spec__ = ModuleSpec(name, None)
    return made
