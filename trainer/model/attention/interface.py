"""The attention function that is registered with transformers, so that models stay stock."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from trainer.batch import Segments
from trainer.model.attention.by_segment import by_segment
from trainer.model.attention.flex import Flex
from trainer.model.attention.rule import Choice, Rule
from trainer.model.attention.varlen import Efficient, Flash
from trainer.model.mixer import is_redirected, run_mixer

NAME = "packtune"
Kernel = type[Flash] | type[Efficient] | type[Flex]
KERNELS: dict[str, Kernel] = {"flash": Flash, "memory-efficient": Efficient, "flex": Flex}  # fastest first


def attend(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, size]
    key: Tensor,  # [1, key heads, tokens, size]
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    segments: Segments | None = None,
    attention_choices: tuple[Choice, ...] = (),
    attention_observer: Callable[..., None] | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # [heads] attention sinks
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if segments is None and not is_redirected():
        raise NotImplementedError("its layers do not pass keywords on to attention")
    if attention_mask is not None or position_bias is not None:
        raise NotImplementedError("its attention needs a mask or bias of its own")
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    rule = Rule(causal, scaling, dropout, sliding_window, softcap)
    device = value.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    q, k, v = (states.squeeze(0).transpose(0, 1).to(dtype) for states in (query, key, value))
    if attention_observer is not None:
        attention_observer(rule, q, k, v, s_aux)

    if is_redirected():
        return run_mixer(rule, [q, k, v] if s_aux is None else [q, k, v, s_aux])[None], None
    assert segments is not None
    return attend_row(segments, attention_choices, rule, q, k, v, s_aux)[None], None


def find_choice(choices: tuple[Choice, ...], head_size: int, window: int | None) -> Choice | None:
    for choice in choices:
        if choice.head_size == head_size and choice.window == window:
            return choice
    return None


def attend_row(
    segments: Segments,
    choices: tuple[Choice, ...],
    rule: Rule,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None = None,
) -> Tensor:
    """Runs attention over this rank's part of a row, with any exchange. [tokens, heads, size] in and out."""
    choice = find_choice(choices, q.shape[-1], rule.window)
    kernel = partial(run_kernel, segments, rule, choice)
    for window in segments.two_way.windows if segments.two_way else ():
        if window == rule.window:  # torch.compile takes `in` for false where the numbers are symbolic
            kernel = partial(_with_two_way, segments, rule, choice)
    return kernel(q, k, v, sinks) if segments.exchange is None else segments.exchange(kernel, q, k, v, sinks)


AttentionInterface.register(NAME, attend)


def _with_two_way(
    segments: Segments, rule: Rule, choice: Choice | None, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
) -> Tensor:
    """Pictures' queries attend a second time, without the causal mask, and that result takes the first one's place."""
    out = run_kernel(segments, rule, choice, q, k, v, sinks)
    pictures = segments.two_way
    assert pictures is not None
    open_ahead = rule.window is not None and pictures.longest_picture > rule.window
    rule = replace(rule, causal=False, open_ahead=open_ahead)
    queries = q.index_select(0, pictures.queries)
    again = run_kernel(pictures.segments, rule, None if open_ahead else choice, queries, k, v, sinks)
    return out.index_copy(0, pictures.queries, again)


def run_kernel(
    segments: Segments, rule: Rule, choice: Choice | None, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
) -> Tensor:
    """[tokens, heads, size] in and out."""
    if choice is None or (rule.dropout and not KERNELS[choice.kernel].takes_dropout):
        return by_segment(segments, rule, q, k, v, sinks)
    if rule.window and not KERNELS[choice.kernel].takes_windows and segments.longest_key > rule.window:
        return by_segment(segments, rule, q, k, v, sinks)  # a prompt longer than any sample that was probed
    if segments.long and choice.cudnn:
        return by_segment(segments, rule, q, k, v, sinks, cudnn=True)
    if (rule.window or rule.causal) and not segments.aligned:  # the kernels count from a segment's last key
        return by_segment(segments, rule, q, k, v, sinks)
    return KERNELS[choice.kernel].attend(segments, rule, q, k, v, sinks)
