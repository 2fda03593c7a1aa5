"""FlexAttention over a row's segments, for rules that torch's other fused kernels lack, such as capped scores."""

from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from trainer import private
from trainer.batch import Segments
from trainer.model.attention.rule import Rule

BLOCK = 128
RECOMPILES = 64  # for each rule, with gradients or without, with shared prefixes or without


class Flex:
    takes_grouped_heads = True
    takes_dropout = False
    takes_windows = True

    @staticmethod
    def can_run(problem: cuda.SDPAParams, rule: Rule, sinks: bool, longest: int) -> bool:
        return not rule.dropout and has_triton(problem.query.device)

    @staticmethod
    def attend(segments: Segments, rule: Rule, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        return _apart(segments, rule, q, k, v, sinks)


def has_triton(device: torch.device) -> bool:
    return device.type == "cuda" and find_spec("triton") is not None


@cache
def compiled_flex() -> Callable[..., Any]:
    """Uncompiled, it would build every score."""
    private.allow_recompiles(RECOMPILES)
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)


@torch.compiler.disable
def _apart(segments: Segments, rule: Rule, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
    """Compiled by itself, so that it is the code that was checked, whatever becomes of the layer around it."""
    if segments.gather is None:
        return _attend(segments, rule, q, k, v, sinks)
    # Attending again in the backward pass keeps the gathered keys out of memory.
    return checkpoint(_attend, segments, rule, q, k, v, sinks, use_reentrant=False, preserve_rng_state=False)


def _attend(segments: Segments, rule: Rule, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
    if segments.gather is not None:
        k = k.index_select(0, segments.gather)
        v = v.index_select(0, segments.gather)
    cap = None if not rule.softcap else partial(_capped, torch.full((), rule.softcap, device=q.device))
    with torch.autocast(q.device.type, enabled=False):
        out, auxiliary = compiled_flex()(
            *map(_in_blocks, (q, k, v)),
            score_mod=cap,
            block_mask=block_mask(segments, rule, len(q), len(k)),
            scale=rule.scale,
            enable_gqa=True,
            return_aux=AuxRequest(lse=sinks is not None),
        )
    out = out[0, :, : len(q)]
    if sinks is not None:  # a sink takes its share of the softmax, and adds no value
        out = out * torch.sigmoid(auxiliary.lse[0, :, : len(q)] - sinks[:, None])[..., None].to(out.dtype)
    return out.transpose(0, 1)


def _padded(tokens: int) -> int:
    """Whole blocks, and two at least: other lengths would each compile a kernel of their own."""
    return max(tokens + -tokens % BLOCK, 2 * BLOCK)


def _in_blocks(states: Tensor) -> Tensor:
    """[tokens, heads, size] to [1, heads, padded tokens, size]."""
    return pad(states, (0, 0, 0, 0, 0, _padded(len(states)) - len(states))).transpose(0, 1)[None]


def _capped(cap: Tensor, score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return torch.tanh(score / cap) * cap


def block_mask(segments: Segments, rule: Rule, queries: int, keys: int) -> BlockMask:
    """Each query sees one run of keys, so each block of queries needs one run of blocks. The host waits for nothing."""
    device = segments.query_bounds.device
    position = torch.arange(queries, dtype=torch.int32, device=device)
    segment = torch.bucketize(position, segments.query_bounds[1:], right=True)
    first = segments.key_bounds[segment]
    last = segments.key_bounds[segment + 1] - 1
    own = last - (segments.query_bounds[segment + 1] - 1 - position)  # a segment's queries are the last of its keys
    if rule.window:
        first = torch.maximum(first, own - (rule.window - 1))
        last = torch.minimum(last, own + (rule.window - 1))
    if rule.causal:
        last = own
    # The queries that only fill blocks see nothing.
    first = pad(first, (0, _padded(queries) - queries), value=keys)
    last = pad(last, (0, _padded(queries) - queries), value=-1)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (first[query] <= key) & (key <= last[query])

    first_block = first.view(-1, BLOCK).amin(1) // BLOCK
    last_block = last.view(-1, BLOCK).amax(1) // BLOCK
    key_blocks = _padded(keys) // BLOCK
    indices = (first_block[:, None] + torch.arange(key_blocks, dtype=torch.int32, device=device)) % key_blocks
    counts = (last_block - first_block + 1).clamp(min=0)
    return BlockMask.from_kv_blocks(counts[None, None], indices[None, None], BLOCK_SIZE=BLOCK, mask_mod=sees)
