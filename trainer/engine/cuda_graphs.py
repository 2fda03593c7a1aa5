"""Replays the text model's forward and backward passes as CUDA graphs, so that launches do not limit small models.

Attention, convolutions, scans and their exchanges run eagerly between graph segments, with the micro-batch's true
bounds. A graph therefore depends on the token count alone. The head and any vision tower stay outside.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainer import private
from trainer.batch import Batch
from trainer.engine.capture import GraphPool, ModelSnapshot, Recording
from trainer.model.mixer import Mixer, Operation, get_output_shape, redirect_to
from trainer.model.network import Hidden, Network, text_model
from trainer.model.patches import Patches
from trainer.model.vision.deepstack import run_with_dense_features

Mix = Callable[[Operation, Sequence[Tensor]], Tensor]
ROW_KEYWORDS = ("segments", "attention_choices")  # only the eager calls read these


@dataclass
class _ReplayState:
    mix: Mix | None = None  # for the micro-batch that is being replayed


@dataclass
class _EagerCall:
    """One mixing operation. Its tensors are aliases, valid only at its position in the replay order."""

    state: _ReplayState
    operation: Operation
    inputs: list[Tensor]
    output: Tensor
    needs_grad: Sequence[bool] = ()
    _autograd_graph: tuple[Tensor, list[Tensor]] | None = None

    def run_forward(self) -> None:
        assert self.state.mix
        # Copies, because the graph reuses the inputs' memory before the backward pass.
        inputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in self.inputs]
        leaves = [tensor.requires_grad_() for tensor, needed in zip(inputs, self.needs_grad, strict=False) if needed]
        with torch.enable_grad():
            output = self.state.mix(self.operation, inputs)
        self.output.copy_(output.detach())
        self._autograd_graph = (output, leaves) if leaves else None

    def run_backward(self, grad_output: Tensor, grad_inputs: list[Tensor]) -> None:
        assert self._autograd_graph
        (output, leaves), self._autograd_graph = self._autograd_graph, None
        grads = torch.autograd.grad(output, leaves, grad_output, materialize_grads=True)
        for destination, grad in zip(grad_inputs, grads, strict=True):
            destination.copy_(grad)


@dataclass
class _Recorder(Mixer):
    """Allocates each mixing operation's results, and records the operation without running it.

    Without a `recording`, for a warm-up, the results are zeros.
    """

    state: _ReplayState
    recording: Recording | None = None
    calls: list[_EagerCall] = field(default_factory=list)

    def forward(self, operation: Operation, tensors: Sequence[Tensor]) -> tuple[Tensor, int]:
        output = self._allocate(tensors[0], get_output_shape(operation, tensors))
        call = _EagerCall(self.state, operation, list(map(private.alias_memory, tensors)), private.alias_memory(output))
        self.calls.append(call)
        if self.recording:
            self.recording.insert_eager_call(call.run_forward)
        return output, len(self.calls) - 1

    def backward(self, call_index: int, grad: Tensor, needs_grad: Sequence[bool]) -> list[Tensor]:
        call = self.calls[call_index]
        call.needs_grad = needs_grad
        inputs = (tensor for tensor, needed in zip(call.inputs, needs_grad, strict=True) if needed)
        grads = [self._allocate(tensor, tensor.shape) for tensor in inputs]
        if self.recording:
            aliases = list(map(private.alias_memory, grads))
            self.recording.insert_eager_call(partial(call.run_backward, private.alias_memory(grad), aliases))
        return grads

    def _allocate(self, template: Tensor, shape: Sequence[int]) -> Tensor:
        return template.new_empty(shape) if self.recording else template.new_zeros(shape)


@dataclass(frozen=True)
class _GraphPair:
    """The passes for one input signature."""

    forward: Recording
    backward: Recording
    inputs: list[Tensor]
    output_type: type
    output: Tensor
    grad_output: Tensor
    grad_inputs: list[Tensor | None]


class _Replay(torch.autograd.Function):
    """`anchor` requires a gradient, so that the backward pass runs although no parameter is an input."""

    @staticmethod
    def forward(context: Any, pair: _GraphPair, anchor: Tensor, *inputs: Tensor) -> Tensor:
        context.pair = pair
        for destination, tensor in zip(pair.inputs, inputs, strict=True):
            destination.copy_(tensor)
        pair.forward.replay()
        return pair.output.clone()

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        pair = context.pair
        pair.grad_output.copy_(grad)
        pair.backward.replay()
        return None, None, *(None if alias is None else alias.clone() for alias in pair.grad_inputs)


class CudaGraphs:
    """Call it in place of `Network.hidden`. Inputs without a captured signature run directly.

    Each forward pass must be followed by its own backward pass, because all graphs share one memory pool.
    """

    def __init__(self, network: Network, sizes: Sequence[int]) -> None:
        """`sizes` are the ascending token counts that will be captured."""
        self.network = network
        self.sizes = sizes
        self.pairs: dict[Hashable, _GraphPair] = {}
        self.replay_count = 0
        self._text_model = text_model(network.stock)
        self._pool = GraphPool(network.device)
        self._state = _ReplayState()
        self._anchor = torch.zeros((), requires_grad=True)
        self.snapshot = ModelSnapshot(self._text_model)

    def __call__(self, batch: Batch) -> Hidden:
        self._state.mix = partial(self.network.mix_row, batch.segments)
        return self._run_network(batch, self._replay)

    def warm_up(self, batch: Batch) -> None:
        """Runs both passes as `capture` will, without recording them. This changes the parameters' gradients."""
        self._record(batch, capturing=False)

    def capture(self, batch: Batch) -> None:
        """Captures both passes for inputs with the shapes of `batch`. They add into the present `grad` tensors."""
        self._record(batch, capturing=True)

    def _run_network(self, batch: Batch, wrapper: Callable[..., Any]) -> Hidden:
        with Patches() as patches:
            patches.wrap(self._text_model, wrapper)
            patches.wrap(self._text_model, partial(run_with_dense_features, self._text_model))
            return self.network.hidden(batch)

    def _replay(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        leaves, structure = _flatten_inputs(args, kwargs)
        pair = self.pairs.get(_build_signature(leaves, structure))
        if pair is None:
            return forward(*args, **kwargs)
        self.replay_count += 1
        states = _Replay.apply(pair, self._anchor, *(leaf for leaf in leaves if isinstance(leaf, Tensor)))
        return pair.output_type(last_hidden_state=states)

    def _record(self, batch: Batch, capturing: bool) -> None:
        recorder = _Recorder(self._state)
        with redirect_to(recorder):
            self._run_network(batch, partial(self._record_passes, recorder, capturing))

    def _record_passes(
        self, recorder: _Recorder, capturing: bool, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        leaves, structure = _flatten_inputs(args, kwargs)
        leaves = [_copy_leaf(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        args, kwargs = private.tree_unflatten(leaves, structure)

        def enter_pass() -> AbstractContextManager[Any]:
            return self._pool.capture() if capturing else self._pool.use_capture_stream()

        with enter_pass() as forward_recording:
            recorder.recording = forward_recording
            output = forward(*args, **kwargs)
            states = output.last_hidden_state
        with enter_pass() as backward_recording, torch.autocast(states.device.type, enabled=False):
            recorder.recording = backward_recording
            grad_output = torch.empty_like(states) if capturing else torch.zeros_like(states)
            if states.requires_grad:  # unless only the head trains
                states.backward(grad_output)
        if capturing:
            self.pairs[_build_signature(leaves, structure)] = _GraphPair(
                forward=forward_recording,
                backward=backward_recording,
                inputs=[tensor.detach() for tensor in inputs],
                output_type=type(output),
                output=private.alias_memory(states),
                grad_output=private.alias_memory(grad_output),
                grad_inputs=[None if leaf.grad is None else private.alias_memory(leaf.grad) for leaf in inputs],
            )
        for tensor in inputs:
            tensor.grad = None
        return type(output)(last_hidden_state=states.detach())


def _copy_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _flatten_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Any]:
    return private.tree_flatten((args, {name: value for name, value in kwargs.items() if name not in ROW_KEYWORDS}))


def _build_signature(leaves: list[Any], structure: Any) -> Hashable:
    layouts = ((leaf.shape, leaf.dtype, leaf.requires_grad) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
    return (str(structure), *layouts)
