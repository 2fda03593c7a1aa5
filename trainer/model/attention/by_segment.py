"""Attention one segment at a time, through SDPA or plain products. It is right for any rule on any device."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import dropout, pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from trainer.batch import Segments
from trainer.data.batching.collate import LONG_SEGMENT
from trainer.model.attention.rule import Rule

BLOCK = 512  # queries that share one explicit mask
SHORT_SEGMENT = 128
FEW_GATHERED = 1.5  # keys for each query, up to which keeping them costs less than attending twice
CUDNN_STEP = 1024  # cuDNN builds a plan for each length, so lengths are rounded up to few


@contextmanager
def without_cudnn() -> Iterator[None]:
    """On Hopper and newer SDPA prefers cuDNN, which plans anew for every length that it meets."""
    enabled = cuda.cudnn_sdp_enabled()
    cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(enabled)


@torch.compiler.disable
def by_segment(
    segments: Segments, rule: Rule, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, cudnn: bool = False
) -> Tensor:
    """[tokens, heads, size] in and out. With `cudnn`, that takes the long segments."""
    if segments.gather is None or segments.keeps_keys or len(segments.gather) <= FEW_GATHERED * len(q):
        return _each(segments, rule, q, k, v, sinks, cudnn)
    # Attending again in the backward pass keeps the gathered keys and the masks out of memory.
    return checkpoint(_each, segments, rule, q, k, v, sinks, cudnn, use_reentrant=False)


def _each(segments: Segments, rule: Rule, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, cudnn: bool) -> Tensor:
    if segments.gather is not None:
        k = k.index_select(0, segments.gather)
        v = v.index_select(0, segments.gather)
    # One split, since the gradient of each slice would be as large as the whole row.
    runs = _runs(segments, batches=sinks is None)
    queries = [run.size * run.queries for run in runs]
    keys = [run.size * run.keys for run in runs]
    pieces = zip(q.split(queries), k.split(keys), v.split(keys), strict=True)
    outs = []
    for run, piece in zip(runs, pieces, strict=True):
        query, key, value = (
            states.unflatten(0, (run.size, len(states) // run.size)).transpose(1, 2) for states in piece
        )
        if cudnn and query.shape[2] >= LONG_SEGMENT:
            out = _through_cudnn(rule, query, key, value)
        else:
            out = _segment(rule, run.start, query, key, value, sinks)
        outs.append(out.transpose(1, 2).flatten(0, 1))
    return torch.cat(outs)


class _Run(NamedTuple):
    size: int  # segments of one shape, side by side
    start: int
    queries: int
    keys: int


def _runs(segments: Segments, batches: bool) -> list[_Run]:
    """Short neighbours of one shape share a call, which costs more than their arithmetic."""
    runs = []
    for (start, queries, keys), alike in groupby(zip(segments.starts, segments.queries, segments.keys, strict=True)):
        count = len(list(alike))
        if batches and queries and keys <= SHORT_SEGMENT:
            runs.append(_Run(count, start, queries, keys))
        else:
            runs += [_Run(1, start, queries, keys)] * count
    return runs


def _through_cudnn(rule: Rule, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal, so the padding at the end is seen by no real query."""
    queries = q.shape[2]
    q, k, v = (pad(states, (0, 0, 0, -queries % CUDNN_STEP)) for states in (q, k, v))
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        out = scaled_dot_product_attention(q, k, v, is_causal=True, scale=rule.scale, enable_gqa=True)
    return out[:, :, :queries]


def _segment(rule: Rule, start: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
    """[segments, heads, tokens, size] in and out. The first query stands at key `start`."""
    queries = q.shape[2]
    keys = k.shape[2]
    windowed = rule.window and keys > rule.window
    # With dropout, the CPU kernel keeps every score for the backward pass.
    heavy = rule.dropout and not q.is_cuda and queries > BLOCK
    if not (windowed or heavy or rule.softcap or sinks is not None or (rule.causal and start)):
        return _sdpa(rule, q, k, v, None)
    if queries * keys <= BLOCK * BLOCK:
        return _block(rule, start, q, k, v, sinks)
    # Recomputing each block keeps its mask and scores out of memory, which then grows linearly with length.
    blocks = enumerate(q.split(BLOCK, dim=2))
    outs = [checkpoint(_block, rule, start + n * BLOCK, part, k, v, sinks, use_reentrant=False) for n, part in blocks]
    return torch.cat(outs, dim=2)


def _block(rule: Rule, start: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
    end = start + q.shape[2]
    reach = rule.window or k.shape[2]
    first = max(start - reach + 1, 0)
    ahead = k.shape[2] if rule.open_ahead else reach - 1
    last = end if rule.causal else min(end + ahead, k.shape[2])
    k = k[:, :, first:last]
    v = v[:, :, first:last]
    seen = torch.ones(q.shape[2], last - first, dtype=torch.bool, device=q.device)
    seen = seen.tril_(start - first + (0 if rule.causal else ahead)).triu_(start - first - reach + 1)
    return attend_with_mask(rule, q, k, v, seen, None if sinks is None else sinks[:, None])


def attend_with_mask(rule: Rule, q: Tensor, k: Tensor, v: Tensor, visible: Tensor, sinks: Tensor | None) -> Tensor:
    """[batch, heads, tokens, size] in and out. `visible` masks the scores, and `sinks` is [heads, queries or 1]."""
    if not rule.softcap and sinks is None:
        return _sdpa(rule, q, k, v, visible)
    k, v = _ungrouped(q, k, v)
    scores = (q @ k.mT).float() * (rule.scale or q.shape[-1] ** -0.5)
    if rule.softcap:
        scores = (scores / rule.softcap).tanh() * rule.softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[..., None].expand(*q.shape[:3], 1)], dim=-1)
    return dropout(scores.softmax(-1)[..., : k.shape[2]].to(v.dtype), rule.dropout) @ v


def _sdpa(rule: Rule, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    causal = rule.causal and mask is None
    if q.is_cuda and not cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, mask, rule.dropout, causal, True)):
        k, v = _ungrouped(q, k, v)  # CUDA's other linear-memory kernel takes no grouped heads
    grouped = q.shape[1] != k.shape[1]
    return scaled_dot_product_attention(q, k, v, mask, rule.dropout, causal, scale=rule.scale, enable_gqa=grouped)


def _ungrouped(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    repeats = q.shape[1] // k.shape[1]
    if repeats == 1:
        return k, v
    return k.repeat_interleave(repeats, dim=1), v.repeat_interleave(repeats, dim=1)
