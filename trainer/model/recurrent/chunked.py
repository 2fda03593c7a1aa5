"""The scan in torch alone, in fp32. It is right on any device, and is what the packages' kernels must match.

Runs are cut into chunks. Within a chunk the recurrence is a few matrix products, taken for all chunks at once. Only
the state goes from chunk to chunk, in rounds that take the n-th chunk of every run together.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from trainer.batch import on_device
from trainer.model.recurrent.row import Level
from trainer.model.recurrent.scan import Scan

CHUNK = 32  # larger ones cost more within, and smaller ones in states
CHANNEL_DECAY_CHUNK = 16  # its pairs of tokens have a decay for each channel
NORM_EPSILON = 1e-6
LEAST_DECAY = -40.0  # far below rounding; products of smaller numbers are subnormal, and slow


@dataclass(frozen=True)
class _Chunks:
    """Round by round. The longest runs come first in each, so those still going are the first of those before."""

    size: int
    rounds: list[int]  # the chunks in each
    slots: Tensor  # [tokens] where each one lies among the chunks
    by_length: Tensor  # [runs]


class _Terms(NamedTuple):
    """What chunks can work out without a state. Each is [chunks, heads, ...]."""

    q: Tensor  # decayed since the chunk's start
    k: Tensor  # decayed until its end
    v: Tensor
    kept: Tensor  # the share of the state that outlasts the chunk
    scores: Tensor  # [..., size, size] how much each token reads of what the earlier ones wrote
    reading: Tensor | None = None  # for the delta rule: the keys, decayed since the chunk's start
    mixing: Tensor | None = None  # [..., size, size] and what turns the errors of that reading into what is written


@lru_cache(maxsize=32)  # every layer asks for the same
def _chunks(level: Level, largest: int) -> _Chunks:
    lengths = level.lengths
    device = level.bounds.device
    size = min(largest, math.ceil(sum(lengths) / len(lengths)))  # padding then never outweighs the tokens
    by_length = np.argsort(lengths)[::-1].copy()
    positions = np.concatenate([np.arange(length) for length in lengths])
    turns, offsets = np.divmod(positions, size)
    rounds = np.bincount(turns[offsets == 0])
    chunks = (rounds.cumsum() - rounds)[turns] + by_length.argsort().repeat(lengths)
    slots = torch.from_numpy(chunks * size + offsets)
    return _Chunks(size, rounds.tolist(), on_device(slots, device), on_device(torch.from_numpy(by_length), device))


def chunked(scan: Scan, level: Level, states: Tensor | None) -> tuple[Tensor, Tensor | None]:
    chunks = _chunks(level, CHUNK if scan.decay.ndim == 2 else CHANNEL_DECAY_CHUNK)
    if states is not None:
        states = states.index_select(0, chunks.by_length)
    with torch.autocast(scan.v.device.type, enabled=False):
        out, states = _scan(scan, chunks, states, level.hands_on)
    if states is not None:
        states = states.index_select(0, chunks.by_length.argsort())
    return out.transpose(1, 2).flatten(0, 1).index_select(0, chunks.slots).to(scan.v.dtype), states


def advance_state(scan: Scan, states: Tensor) -> Tensor:
    """Advances each of the [tokens, heads, key size, value size] `states` in place by its one token."""
    q, k, v, beta, decay = (stream.float() for stream in scan.with_key_heads(scan.v.shape[1]).streams)
    q = _unit(q, scan.scale) if scan.normalize else q * scan.scale
    k = _unit(k, 1.0) if scan.normalize else k
    with torch.autocast(v.device.type, enabled=False):
        states.mul_(decay.exp().reshape(*v.shape[:2], -1, 1))
        if scan.delta:
            v = v - (k[..., None, :] @ states).squeeze(-2)
        states.addcmul_(k[..., None], (v * beta[..., None])[..., None, :])
        return (q[..., None, :] @ states).squeeze(-2).to(scan.v.dtype)


def _scan(scan: Scan, chunks: _Chunks, states: Tensor | None, hands_on: bool) -> tuple[Tensor, Tensor | None]:
    """The output is [chunks, heads, size, value size]."""
    key_heads = scan.k.shape[1]

    def cut(stream: Tensor) -> Tensor:
        """[chunks, key heads, heads of each or 1, size, width]. Padding neither decays the state nor adds to it."""
        stream = stream.float().reshape(len(stream), key_heads, stream.shape[1] // key_heads, -1)
        padded = stream.new_zeros(sum(chunks.rounds) * chunks.size, *stream.shape[1:])
        padded = padded.index_copy_(0, chunks.slots, stream)
        return padded.unflatten(0, (-1, chunks.size)).permute(0, 2, 3, 1, 4).contiguous()

    q, k, v, beta, decay = map(cut, scan.streams)
    q = _unit(q, scan.scale) if scan.normalize else q * scan.scale
    k = _unit(k, 1.0) if scan.normalize else k
    decay = decay.cumsum(-2)  # since the chunk began
    total = decay[..., -1:, :]
    if scan.decay.ndim == 3:
        scores, overlaps = checkpoint(_pairs_by_channel, q, k, decay, use_reentrant=False)
    else:
        between = _exp(decay - decay.mT).tril()
        scores = q @ k.mT * between
        overlaps = k @ k.mT * between if scan.delta else None

    since_start = _exp(decay)
    terms = _Terms(q=q * since_start, k=k * _exp(total - decay), v=v, kept=_exp(total).mT, scores=scores)
    if overlaps is None:
        terms = terms._replace(v=v * beta)
    else:
        # What a token writes depends on what those before it in the chunk wrote: a triangular system.
        strengths = torch.diag_embed(beta.squeeze(-1))
        mixing = torch.linalg.solve_triangular(overlaps * beta, strengths, upper=False, unitriangular=True)
        terms = terms._replace(reading=k * since_start, mixing=mixing)
    splits = [term.flatten(1, 2).split(chunks.rounds) for term in terms if term is not None]
    return _carry([_Terms(*parts) for parts in zip(*splits, strict=True)], states, hands_on)


def _carry(rounds: list[_Terms], states: Tensor | None, hands_on: bool) -> tuple[Tensor, Tensor | None]:
    outs = []
    finished: list[Tensor] = []
    for terms in rounds:
        going = len(terms.q)
        if states is not None and len(states) > going:
            states, done = states.split([going, len(states) - going])
            finished.insert(0, done)
        written = terms.v
        if terms.reading is not None and states is not None:
            written = written - terms.reading @ states
        if terms.mixing is not None:
            written = terms.mixing @ written
        out = terms.scores @ written
        outs.append(out if states is None else out + terms.q @ states)
        if hands_on or terms is not rounds[-1]:
            added = terms.k.mT @ written
            states = added if states is None else torch.addcmul(added, states, terms.kept)
    if states is None or not hands_on:
        return torch.cat(outs), None
    return torch.cat(outs), torch.cat([states, *finished])


def _pairs_by_channel(q: Tensor, k: Tensor, decay: Tensor) -> tuple[Tensor, Tensor]:
    """Each query's and each key's product with the earlier keys, as those have decayed by then."""
    keys = k.unsqueeze(-3) * _exp(decay.unsqueeze(-2) - decay.unsqueeze(-3))
    scores, overlaps = (keys @ torch.stack([q, k], dim=-1)).unbind(-1)
    return scores.tril(), overlaps


def _exp(decay: Tensor) -> Tensor:
    """Only pairs in the wrong order have a decay above zero, and they are masked."""
    return decay.clamp(LEAST_DECAY, 1.0).exp()


def _unit(vectors: Tensor, length: float) -> Tensor:
    return vectors * (length * (vectors.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt())
