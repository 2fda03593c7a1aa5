"""Chooses attention kernels. Torch says what it can run, and each must first match the slower way on this device."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainer.batch import Sample, Segments
from trainer.console import say
from trainer.data.batching.collate import LONG_SEGMENT, Collator, segments
from trainer.model.attention.interface import KERNELS, run_kernel
from trainer.model.attention.rule import Choice, Rule
from trainer.model.kernel_check import Gather, mismatch, problem_on_any_rank

CHECKED_WINDOW = 70  # short enough to matter in the check's segments
CHECKED_CAP = 1.0  # and low enough
CUDNN_GAIN = 0.9  # it must take less than this share of the other kernel's time


@dataclass(frozen=True)
class Call:
    """What a layer asks of attention."""

    rule: Rule
    heads: int
    key_heads: int
    head_size: int
    value_size: int
    dtype: torch.dtype
    sinks: bool

    @property
    def output_bytes(self) -> int:
        return self.heads * self.value_size * self.dtype.itemsize

    @property
    def key_bytes(self) -> int:
        """Of one token's keys and values."""
        return self.key_heads * (self.head_size + self.value_size) * self.dtype.itemsize


def choose(calls: Sequence[Call], device: torch.device, longest: int, all_gather: Gather) -> tuple[Choice, ...]:
    """The same on all ranks. Layers without a choice go segment by segment."""
    alike: dict[tuple[int, int | None], list[Call]] = {}
    for call in dict.fromkeys(calls):
        alike.setdefault((call.head_size, call.rule.window), []).append(call)
    failed: set[str] = set()

    def passes(name: str, check: Callable[[Call], str | None], group: list[Call]) -> bool:
        if problem := problem_on_any_rank(lambda: next(filter(None, map(check, group)), None), all_gather):
            failed.add(name)
            say(f"The {name} attention kernel {problem}, so training goes on without it.")
        return name not in failed

    choices = []
    for (head_size, window), group in alike.items():
        for name, kernel in KERNELS.items():
            problems = {call: _problem(call, device, kernel.takes_grouped_heads) for call in group}
            runs = all(kernel.can_run(problems[call], call.rule, call.sinks, longest) for call in group)
            choice = Choice(head_size, window, name)
            if name in failed or not all(all_gather(runs)):
                continue
            if not passes(name, partial(_check_kernel, choice, device, longest), group):
                continue
            runs = longest >= LONG_SEGMENT and "cuDNN" not in failed and all(_has_cudnn(c, device) for c in group)
            if all(all_gather(runs)) and passes("cuDNN", partial(_check_cudnn, choice, device), group):
                choice = replace(choice, cudnn=all(all_gather(_cudnn_is_faster(choice, device, group[0], longest))))
            choices.append(choice)
            break
    return tuple(choices)


def _inputs(call: Call, tokens: int, device: torch.device) -> list[Tensor]:
    """The output's gradient, queries, keys, values and any sinks."""
    shapes = (
        (call.heads, call.value_size),
        (call.heads, call.head_size),
        (call.key_heads, call.head_size),
        (call.key_heads, call.value_size),
    )
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(tokens, *shape, generator=generator) for shape in shapes]
    if call.sinks:
        inputs.append(3 + torch.randn(call.heads, generator=generator))
    return [tensor.to(device, call.dtype) for tensor in inputs]


def _problem(call: Call, device: torch.device, grouped: bool) -> cuda.SDPAParams:
    """With gradients, since some cards run a head size forward only."""
    asked = call if grouped else replace(call, key_heads=call.heads)
    q, k, v = (states.transpose(0, 1)[None].requires_grad_() for states in _inputs(asked, 16, device)[1:4])
    return cuda.SDPAParams(q, k, v, None, call.rule.dropout, call.rule.causal, grouped)


def _has_cudnn(call: Call, device: torch.device) -> bool:
    rule = call.rule
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        runs = cuda.can_use_cudnn_attention(_problem(call, device, grouped=True))
    return runs and rule.causal and not (rule.window or rule.dropout or rule.softcap or call.sinks)


def _run(choice: Choice | None, rule: Rule, row: Segments, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The output, and the gradients of the other inputs."""
    grad, *others = inputs
    leaves = [tensor.detach().requires_grad_() for tensor in others]
    q, k, v, *sinks = leaves
    with torch.enable_grad():
        out = run_kernel(row, rule, choice, q, k, v, sinks[0] if sinks else None)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad)]


def _check_kernel(choice: Choice, device: torch.device, longest: int, call: Call) -> str | None:
    """Against fp32, on segments of every kind: shared, alone, and of one token."""
    windowed = call.rule.window is not None and call.rule.window < longest
    rule = replace(call.rule, scale=None, dropout=0.0, window=CHECKED_WINDOW if windowed else None)
    if rule.softcap:
        rule = replace(rule, softcap=CHECKED_CAP)
    texts = (np.arange(300), np.r_[np.arange(130), np.zeros(45, int)], np.ones(33, int), np.full(1, 2))
    batch = Collator(share_prefixes=rule.causal)([Sample(text, text) for text in texts])
    row = batch.segments.to(device)
    inputs = _inputs(call, batch.input_ids.numel(), device)
    expected = _run(None, rule, row, [states.float() for states in inputs])
    return mismatch(_run(choice, rule, row, inputs), expected, call.dtype)


def _long_row(call: Call, device: torch.device, length: int) -> tuple[Rule, Segments, list[Tensor]]:
    """One group of heads, over a long segment and a short one."""
    lengths = [length, 40]
    narrow = replace(call, heads=call.heads // call.key_heads, key_heads=1)
    row = segments(lengths, lengths, None).to(device)
    return replace(call.rule, scale=None), row, _inputs(narrow, sum(lengths), device)


def _check_cudnn(choice: Choice, device: torch.device, call: Call) -> str | None:
    problem = _long_row(call, device, LONG_SEGMENT + 100)
    return mismatch(_run(replace(choice, cudnn=True), *problem), _run(choice, *problem), call.dtype)


def _cudnn_is_faster(choice: Choice, device: torch.device, call: Call, longest: int) -> bool:
    problem = _long_row(call, device, min(longest, 4 * LONG_SEGMENT))

    def seconds(candidate: Choice) -> float:
        """The best of three runs, since the first builds a plan."""
        times = []
        for _ in range(3):
            began = time.perf_counter()
            _run(candidate, *problem)[-1].sum().item()
            times.append(time.perf_counter() - began)
        return min(times)

    return seconds(replace(choice, cudnn=True)) < CUDNN_GAIN * seconds(choice)
