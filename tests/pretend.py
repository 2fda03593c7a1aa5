"""Runs the CUDA path on the CPU: torch's real attention operators get CPU kernels, and graphs are recorded.

The operators' schemas, meta kernels and Inductor lowerings are torch's own. The kernels below follow the checks and
the conventions of the CUDA ones, which tests/test_cuda.py covers where there is a GPU.
"""

from collections import Counter
from contextlib import nullcontext
from itertools import pairwise
from unittest.mock import Mock

import torch
from torch._library.custom_ops import OPDEFS
from torch.nn.attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainer import private
from trainer.engine import capture
from trainer.model.attention import flex

calls = Counter()
faults = {}  # the name of a kernel below, to a function of its results


def _segments(q, k, v, query_bounds, key_bounds, longest_query, longest_key, scale, left, right):
    """For each segment: its queries, its keys, [heads, tokens, size] inputs in fp32, and the masked scores."""
    assert q.dtype == k.dtype == v.dtype and q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    assert query_bounds.dtype == key_bounds.dtype == torch.int32 and query_bounds.shape == key_bounds.shape
    assert query_bounds[-1] == len(q) and key_bounds[-1] == len(k)
    for rows, columns in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        rows, columns = slice(*rows), slice(*columns)
        queries = q[rows].float().transpose(0, 1)
        keys, values = (
            t[columns].float().repeat_interleave(q.shape[1] // k.shape[1], 1).transpose(0, 1) for t in (k, v)
        )
        assert queries.shape[1] <= longest_query and keys.shape[1] <= longest_key
        ahead = torch.arange(-keys.shape[1], 0) - torch.arange(-queries.shape[1], 0)[:, None]  # aligned bottom-right
        seen = (ahead >= -(len(k) if left is None else left)) & (ahead <= (len(k) if right is None else right))
        yield rows, columns, queries, keys, values, (queries @ keys.mT * scale).masked_fill(~seen, -torch.inf)


@torch.autocast("cpu", enabled=False)
def _forward(q, k, v, bounds, scale, left, right):
    out = q.new_empty(*q.shape[:2], v.shape[2])
    logsumexp = torch.empty(q.shape[1], len(q))
    for rows, _, _, _, values, scores in _segments(q, k, v, *bounds, scale or q.shape[-1] ** -0.5, left, right):
        out[rows] = (scores.softmax(-1) @ values).transpose(0, 1)
        logsumexp[:, rows] = scores.logsumexp(-1)
    return out, logsumexp


@torch.autocast("cpu", enabled=False)
def _backward(grad, q, k, v, out, logsumexp, bounds, scale, left, right):
    """Like the real ones, it trusts the output and the log-sum-exp that it is given."""
    grads = [torch.empty_like(tensor) for tensor in (q, k, v)]
    scale = scale or q.shape[-1] ** -0.5
    for rows, columns, queries, keys, values, scores in _segments(q, k, v, *bounds, scale, left, right):
        weights = (scores - logsumexp[:, rows, None]).exp()
        incoming = grad[rows].float().transpose(0, 1)
        along_output = (incoming * out[rows].transpose(0, 1)).sum(-1, keepdim=True)
        grad_scores = weights * (incoming @ values.mT - along_output) * scale
        grads[0][rows] = (grad_scores @ keys).transpose(0, 1)
        for target, each_head in ((grads[1], grad_scores.mT @ queries), (grads[2], weights.mT @ incoming)):
            target[columns] = each_head.transpose(0, 1).unflatten(1, (k.shape[1], -1)).sum(2)
    return grads


def flash_forward(q, k, v, *problem, scale=None, window_size_left=None, window_size_right=None, seqused_k=None):
    *bounds, dropout, causal, _ = problem
    assert not dropout and k.shape == v.shape
    if seqused_k is not None:  # the key bounds then give only each segment's start
        assert seqused_k.dtype == torch.int32 and seqused_k.shape == bounds[1][:-1].shape
        used = torch.cat([start + torch.arange(count) for start, count in zip(bounds[1], seqused_k, strict=False)])
        k, v = k[used], v[used]
        bounds[1] = torch.nn.functional.pad(seqused_k.cumsum(0), (1, 0)).int()
    out, logsumexp = _forward(q, k, v, bounds, scale, window_size_left, 0 if causal else window_size_right)
    seeds = torch.empty(2, dtype=torch.uint64), torch.empty((), dtype=torch.uint64)
    return torch.empty_like(q).copy_(out), logsumexp, *seeds, q.new_empty(0)


def flash_backward(grad, q, k, v, out, logsumexp, *problem, scale=None, window_size_left=None, window_size_right=None):
    *bounds, _, causal, _, _ = problem
    assert logsumexp.is_contiguous()
    right = 0 if causal else window_size_right
    return tuple(_backward(grad, q, k, v, out, logsumexp, bounds, scale, window_size_left, right))


def efficient_forward(q, k, v, bias, *problem, scale=None):
    *bounds, dropout, mask, with_logsumexp = problem
    assert bias is None and not dropout and with_logsumexp and len(q) == 1 and q.shape[2] == k.shape[2]
    out, logsumexp = _forward(q[0], k[0], v[0], bounds, scale, None, {0: None, 2: 0}[mask])
    padded = torch.empty(len(bounds[0]) - 1, q.shape[2], -(-bounds[2] // 32) * 32)
    for segment, (start, end) in enumerate(pairwise(bounds[0].tolist())):
        padded[segment, :, : end - start] = logsumexp[:, start:end]
    return out[None], padded, torch.tensor(0), torch.tensor(0), *bounds[2:]


def efficient_backward(grad, q, k, v, bias, out, *problem, scale=None):
    *bounds, padded, _, _, _, mask, _ = problem
    logsumexp = torch.cat([padded[segment, :, :count] for segment, count in enumerate(bounds[0].diff())], dim=1)
    grads = _backward(grad[0], q[0], k[0], v[0], out[0], logsumexp, bounds, scale, None, {0: None, 2: 0}[mask])
    return *(torch.empty_like(like).copy_(grad) for like, grad in zip((q, k, v), grads, strict=True)), torch.empty(())


def _counted(kernel):
    def run(*inputs, **keywords):
        calls[kernel.__name__] += 1
        return faults.get(kernel.__name__, lambda results: results)(kernel(*inputs, **keywords))

    return run


_library = torch.library.Library("aten", "IMPL")
for _kernel in (flash_forward, flash_backward, efficient_forward, efficient_backward):
    _library.impl("_" + _kernel.__name__.replace("_", "_attention_"), _counted(_kernel), "CPU")


def use_kernels(monkeypatch, *names):
    """Has torch say that it can run these of flash, memory-efficient, flex and cudnn."""
    for name, question in {"flash": "flash", "memory-efficient": "efficient", "cudnn": "cudnn"}.items():
        monkeypatch.setattr(torch.backends.cuda, f"can_use_{question}_attention", lambda _, name=name: name in names)
    if "flex" in names:  # traced as for a GPU, and then run as plain products under the same mask and score functions
        monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
        monkeypatch.setattr(flex, "has_triton", lambda _: True)
        private.allow_recompiles(flex.RECOMPILES)
        traced = torch.compile(flex_attention.flex_attention, backend="aot_eager", dynamic=True, fullgraph=True)
        monkeypatch.setattr(flex, "compiled_flex", lambda: traced)
    calls.clear()


def use_flash(monkeypatch):
    use_kernels(monkeypatch, "flash")


class Graph:
    """Records operators with the very tensors they touch. Python does not run again on a replay."""

    capturing = None
    captures = 0
    replays = 0

    def __init__(self):
        self.calls = []

    def capture_begin(self, **_):
        Graph.captures += 1
        Graph.capturing = self

    def capture_end(self):
        Graph.capturing = None

    @torch.no_grad()
    def replay(self):
        Graph.replays += 1
        with torch.autocast("cpu", enabled=False):
            for operator, inputs, keywords, result in self.calls:
                for old, new in zip(tree_leaves(result), tree_leaves(operator(*inputs, **keywords)), strict=True):
                    if isinstance(old, torch.Tensor):
                        old.data.copy_(new)


def replay_without_embedding(graph, replay=Graph.replay):
    graph.calls = [call for call in graph.calls if call[0] is not torch.ops.aten.embedding.default]
    replay(graph)


class CaptureMode(TorchDispatchMode):
    """Hands operators to the capturing graph, and refuses those that synchronize. A capture changes no tensor."""

    def __init__(self):
        super().__init__()
        self.mutated = []
        self.allocations = []

    def set_sync_debug_mode(self, mode):
        if mode == "error":
            self.__enter__()
            return
        self.__exit__(None, None, None)
        while self.mutated:
            tensor, before = self.mutated.pop()
            tensor.copy_(before)

    def __torch_dispatch__(self, operator, types, inputs=(), keywords=None):
        keywords = keywords or {}
        if operator.namespace == "packtune_mixer":  # its Python body begins and ends graphs
            with self:
                return OPDEFS[operator.name()]._init_fn(*inputs, **keywords)
        with self:  # inside a custom operator, composite ones arrive whole
            if (result := operator.decompose(*inputs, **keywords)) is not NotImplemented:
                return result
        synchronizes = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}
        if synchronizes and operator is not torch.ops.aten.index.Tensor:
            raise RuntimeError("called a synchronizing CUDA operation")
        if operator.is_view or operator.__name__.startswith("set_."):
            return operator(*inputs, **keywords)
        if operator._schema.is_mutable:
            self.mutated.append((inputs[0].data, inputs[0].data.clone()))
        result = operator(*inputs, **keywords)
        if "empty" in operator.__name__:  # launches nothing, and its memory stays in the pool
            self.allocations.append(result.zero_())
        else:
            Graph.capturing.calls.append((operator, inputs, keywords, result))
        return result


def use_graphs(monkeypatch):
    for name in ("graph_pool_handle", "Stream", "current_stream", "get_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", CaptureMode().set_sync_debug_mode)
    monkeypatch.setattr(torch.cuda, "stream", lambda _: nullcontext())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(private, "clear_cublas_workspaces", Mock())
    monkeypatch.setattr(private, "leave_graph_pool", Mock())
    monkeypatch.setattr(capture, "supports_graphs", lambda _: True)
    monkeypatch.setattr(Graph, "captures", 0)
    monkeypatch.setattr(Graph, "replays", 0)
