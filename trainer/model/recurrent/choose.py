"""Chooses among the installed packages' kernels. Each must first match torch's on this device, gradients included."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from trainer.batch import Sample
from trainer.console import say
from trainer.data.batching.collate import Collator
from trainer.model.kernel_check import Gather, mismatch, problem_on_any_rank
from trainer.model.recurrent.chunked import chunked
from trainer.model.recurrent.convolution import ConvolutionCall, Filter, convolve, depthwise
from trainer.model.recurrent.packages import Call, Function, Offer, offers
from trainer.model.recurrent.row import Row
from trainer.model.recurrent.scan import Scan, ScanCall, scan_row

CHECKED_DECAY = 0.02  # the most at a token; so slow that a state which is lost or leaks shows
ADVICE = "Install packtune with its [kernels] extra."


def packages_run_on(device: torch.device) -> bool:
    return device.type == "cuda"


def choose(calls: Sequence[Call], device: torch.device, all_gather: Gather) -> dict[Call, Function]:
    """The same on all ranks. Calls without a kernel run in torch alone."""
    if not packages_run_on(device):
        return {}
    kernels = {}
    for call in dict.fromkeys(calls):
        for offer in offers(call):
            if not all(all_gather(find_spec(offer.package) is not None)):
                continue
            if problem := problem_on_any_rank(partial(_check, offer, call, device), all_gather):
                say(f"The kernel {offer.function} of {offer.package} {problem}, so training goes on without it.")
                continue
            kernels[call] = offer.load()
            break
    if any(isinstance(call, ScanCall) and call not in kernels for call in calls):
        advice = "" if find_spec("fla") else f" {ADVICE}"
        say(f"The recurrent layers run in plain torch, which is slow on a GPU.{advice}")
    return kernels


def _check(offer: Offer, call: Call, device: torch.device) -> str | None:
    """On runs of every kind: alone, continued, branching twice, and of one token."""
    kernel = offer.load()
    texts = (np.arange(200), np.r_[np.arange(130), np.zeros(45)], np.r_[np.arange(70), 0], np.ones(33), np.full(1, 2))
    for shares in (False, True):
        batch = Collator(share_prefixes=shares)([Sample(text.astype(int), text.astype(int)) for text in texts])
        row = Row(batch.segments, device)
        inputs = _inputs(call, row.tokens, device)
        trusted = depthwise if isinstance(call, ConvolutionCall) else chunked
        expected = _run(call, trusted, row, [tensor.float() for tensor in inputs])
        if problem := mismatch(_run(call, kernel, row, inputs), expected, call.dtype):
            return problem
    return None


def _inputs(call: Call, tokens: int, device: torch.device) -> list[Tensor]:
    """The output's gradient, then the tensors of a `Filter` after its input, or those of a `Scan`."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, call.dtype)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator).to(device)

    if isinstance(call, ConvolutionCall):
        inputs = [normal(tokens, call.channels), normal(tokens, call.channels), normal(call.channels, call.width)]
        return [*inputs, normal(call.channels)] if call.bias else inputs
    grad, v = (normal(tokens, call.heads, call.value_size) for _ in range(2))
    q, k = (normal(tokens, call.key_heads, call.key_size) for _ in range(2))
    beta = uniform(tokens, call.heads)
    if not call.delta:
        return [grad, q, k, v, beta, -CHECKED_DECAY * uniform(call.heads)]
    if not call.normalize:  # the delta rule diverges on long keys
        k = normalize(k, dim=-1)
    decay = uniform(tokens, call.heads, call.key_size) if call.channel_decay else uniform(tokens, call.heads)
    return [grad, q, k, v, beta.to(call.dtype), -CHECKED_DECAY * decay]


def _run(call: Call, kernel: Function, row: Row, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The output, and the gradients of the other inputs."""
    grad, *others = inputs
    leaves = [tensor.detach().requires_grad_() for tensor in others]
    with torch.enable_grad():
        if isinstance(call, ConvolutionCall):
            states, weight, *bias = leaves
            out = convolve(row, kernel, states, Filter(weight, bias[0] if bias else None, call.activation, 1))
        else:
            q, k, v, beta, decay = leaves
            scan = Scan(q, k, v, beta, decay, normalize=call.normalize)
            out = scan_row(row, kernel, scan if call.delta else replace(scan, decay=decay * beta, rate=decay))
    return [out.detach(), *torch.autograd.grad(out, leaves, grad)]
