"""Torch's fused kernels that take all segments of a row in one call. Tensors are [tokens, heads, size].

Keys and values are kept for the backward pass as they came, and spread again there. Gathered for each sample of a
shared prefix, or repeated for each query head, they are many times larger.
"""

from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda

from trainer import private
from trainer.batch import Segments
from trainer.model.attention.rule import Rule

NO_MASK = 0
CAUSAL_FROM_BOTTOM_RIGHT = 2


class Flash:
    """Half precision, on Ampere and newer."""

    takes_grouped_heads = True
    takes_dropout = True
    takes_windows = True

    @staticmethod
    def can_run(problem: cuda.SDPAParams, rule: Rule, sinks: bool, longest: int) -> bool:
        return not rule.softcap and cuda.can_use_flash_attention(problem)

    @staticmethod
    def attend(segments: Segments, rule: Rule, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        return _Flash.apply(segments, rule, q, k, v, sinks)


class Efficient:
    """The memory-efficient kernel: slower than flash, but for older cards, fp32 and wide heads too."""

    takes_grouped_heads = False
    takes_dropout = False
    takes_windows = False

    @staticmethod
    def can_run(problem: cuda.SDPAParams, rule: Rule, sinks: bool, longest: int) -> bool:
        # SDPA never gives it a window, or dropout over segments, so torch does not vouch for either.
        windowed = rule.window is not None and rule.window < longest
        return not (windowed or rule.dropout or rule.softcap or sinks) and cuda.can_use_efficient_attention(problem)

    @staticmethod
    def attend(segments: Segments, rule: Rule, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        return _Efficient.apply(segments, rule, q, k, v)


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, segments: Segments, rule: Rule, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> Tensor:
        keys = _spread(k, segments.gather, 1)
        values = _spread(v, segments.gather, 1)
        out, logsumexp, seed, offset, _ = private.flash_attention_forward(
            q, keys, values, *_bounds(segments), rule.dropout, rule.causal, False, **_options(rule)
        )
        if sinks is not None:
            # A sink only enlarges the softmax's sum, and the backward kernel takes that sum as it is given.
            with_sinks = torch.logaddexp(logsumexp, sinks.float()[:, None])  # [heads, tokens]
            out = (out * (logsumexp - with_sinks).exp().T[..., None]).to(q.dtype)
            logsumexp = with_sinks
        context.save_for_backward(q, k, v, sinks, out, logsumexp, seed, offset)
        context.segments = segments
        context.rule = rule
        return out

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        q, k, v, sinks, out, logsumexp, seed, offset = context.saved_tensors
        segments = context.segments
        rule = context.rule
        tensors = (grad, q, _respread(k, segments.gather, 1), _respread(v, segments.gather, 1), out, logsumexp)
        grad_q, grad_k, grad_v = private.flash_attention_backward(
            *tensors, *_bounds(segments), rule.dropout, rule.causal, seed, offset, **_options(rule)
        )
        grad_sinks = None
        if sinks is not None:
            shares = (sinks.float()[:, None] - logsumexp).exp()
            grad_sinks = -(shares * (grad.float() * out).sum(-1).T).sum(1).to(sinks.dtype)
        grad_k = _collect(grad_k, segments.gather, k)
        grad_v = _collect(grad_v, segments.gather, v)
        return None, None, grad_q, grad_k, grad_v, grad_sinks


class _Efficient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, segments: Segments, rule: Rule, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        repeats = q.shape[1] // k.shape[1]
        keys = _spread(k, segments.gather, repeats)
        values = _spread(v, segments.gather, repeats)
        out, logsumexp, *_ = private.efficient_attention_forward(
            q[None], keys[None], values[None], None, *_bounds(segments), 0.0, _mask(rule), True, scale=rule.scale
        )
        context.save_for_backward(q, k, v, out, logsumexp)
        context.segments = segments
        context.rule = rule
        return out[0]

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        q, k, v, out, logsumexp = context.saved_tensors
        segments = context.segments
        rule = context.rule
        repeats = q.shape[1] // k.shape[1]
        keys = _respread(k, segments.gather, repeats)
        values = _respread(v, segments.gather, repeats)
        tensors = [grad.contiguous()[None], q[None], keys[None], values[None]]
        grad_q, grad_k, grad_v = _efficient_backward(
            tensors, out, *_bounds(segments), logsumexp, _mask(rule), rule.scale
        )
        return None, None, grad_q[0], _collect(grad_k[0], segments.gather, k), _collect(grad_v[0], segments.gather, v)


# As an operator of its own: torch's shape function for it lacks a parameter, so it cannot be compiled with a scale.
@torch.library.custom_op("packtune::efficient_attention_backward", mutates_args=())
def _efficient_backward(
    tensors: list[Tensor],  # the output's gradient, queries, keys and values
    out: Tensor,
    query_bounds: Tensor,
    key_bounds: Tensor,
    longest_query: int,
    longest_key: int,
    logsumexp: Tensor,
    mask: int,
    scale: float | None,
) -> list[Tensor]:
    bounds = (query_bounds, key_bounds, longest_query, longest_key)
    no_seed = out.new_empty((), dtype=torch.long)  # read only under dropout
    *grads, _ = private.efficient_attention_backward(
        *tensors, None, out, *bounds, logsumexp, 0.0, no_seed, no_seed, mask, False, scale=scale
    )
    return [grad.contiguous() for grad in grads]


_efficient_backward.register_fake(lambda tensors, *_: [states.new_empty(states.shape) for states in tensors[1:]])


def _mask(rule: Rule) -> int:
    return CAUSAL_FROM_BOTTOM_RIGHT if rule.causal else NO_MASK


def _bounds(segments: Segments) -> tuple[Tensor, Tensor, int, int]:
    return segments.query_bounds, segments.key_bounds, segments.longest_query, segments.longest_key


def _options(rule: Rule) -> dict[str, Any]:
    if not rule.window:
        return {"scale": rule.scale}
    reach = rule.window - 1
    return {"scale": rule.scale, "window_size_left": reach, "window_size_right": 0 if rule.causal else reach}


def _spread(states: Tensor, gather: Tensor | None, repeats: int) -> Tensor:
    if gather is not None:
        states = states.index_select(0, gather)
    if repeats > 1:
        states = states[:, :, None].expand(-1, -1, repeats, -1).contiguous().flatten(1, 2)
    return states


# As an operator of its own, so that the compiler cannot tell that the forward pass had this result, and keep it.
_spread_again = torch.library.custom_op("packtune::spread_again", _spread, mutates_args=())
_spread_again.register_fake(_spread)


def _respread(states: Tensor, gather: Tensor | None, repeats: int) -> Tensor:
    return states if gather is None and repeats == 1 else _spread_again(states, gather, repeats)


def _collect(grad: Tensor, gather: Tensor | None, states: Tensor) -> Tensor:
    """The gradient of `_spread`."""
    if grad.shape[1] != states.shape[1]:
        grad = grad.unflatten(1, (states.shape[1], -1)).sum(2)
    if gather is not None:
        grad = grad.new_zeros(states.shape).index_add_(0, gather, grad)
    return grad
