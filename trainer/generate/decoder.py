"""Runs the model against a `SlotCache`: packed prefills, and decoding steps that can replay as CUDA graphs."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.batch import IGNORED, Sample, on_device
from trainer.data.batching.collate import Collator
from trainer.data.batching.plan import plan_step
from trainer.engine.capture import GraphPool, Recording
from trainer.engine.compiler import Compiler
from trainer.engine.layout import Layout
from trainer.engine.pictures import with_pictures
from trainer.generate import choose
from trainer.generate.cache import DecodeStep, Prefill, SlotCache
from trainer.generate.plan import group_by_prompt
from trainer.generate.sampler import Request
from trainer.model import probe
from trainer.model.last_layer import with_outputs
from trainer.model.mixer import redirect_to

MIN_GRAPH_ROWS = 64  # fewer rows take about as long, since a step must read all weights
GRAPH_ROW_RATIO = 4


class Prefilled(NamedTuple):
    features: Tensor  # [requests, width] of each prompt's last token
    next_positions: list[int]  # an image can take fewer positions than tokens


@dataclass(frozen=True)
class _StepGraph:
    recording: Recording
    inputs: Tensor
    noise: Tensor | None
    logits: Tensor
    choices: Tensor


class Decoder:
    """Use it without gradients, in evaluation mode, inside the network's `whole`."""

    def __init__(self, layout: Layout, slot_count: int, capacity: int, before_pass: Callable[[], object]) -> None:
        """Each of `slot_count` slots holds up to `capacity` tokens. `before_pass` runs before each forward pass."""
        self.slot_count = slot_count
        self.capacity = capacity
        self.network = layout.passes.network
        self.cache = SlotCache(layout.passes.findings, slot_count, capacity)
        self.graphs: dict[int, _StepGraph] = {}  # by row count
        self._before_pass = before_pass
        self._trimmed = layout.trimmed
        self._collator = Collator(share_prefixes=layout.passes.findings.shares, shift=False)

    def get_row_count(self, sequence_count: int) -> int:
        """Returns the rows of a step for `sequence_count` sequences, which must occupy slots below that count."""
        return min((count for count in self.graphs if count >= sequence_count), default=sequence_count)

    def prefill(self, requests: Sequence[Request], slots: Sequence[int], max_tokens: int) -> Prefilled:
        """Fills `slots` in passes of about `max_tokens`. Equal prompts and shared prefixes are computed once."""
        groups = group_by_prompt(requests, range(len(requests)))
        samples = [_build_sample(requests[group[0]]) for group in groups]
        self.cache.initialize(max(map(len, samples)))
        features = []
        order = []
        next_positions: dict[int, int] = {}
        for indices in plan_step(samples, self._collator, max_tokens, max_keys=math.inf):
            batch = self._collator([samples[index] for index in indices])
            segments = batch.segments
            keys = np.arange(sum(segments.keys)) if segments.gather is None else segments.gather.numpy()
            owners = batch.owners[0, segments.query_bounds[:-1]].tolist()
            paths = dict(zip(owners, np.split(keys, segments.key_bounds[1:-1].tolist()), strict=True))
            positions = batch.position_ids
            if batch.has_pictures:
                batch = with_pictures(batch, batch, self.network.vision)
                assert self.network.vision and batch.picture_inputs
                self.network.vision.expect([], later=[batch.picture_inputs])
                positions = batch.picture_inputs.keywords.get("position_ids", positions)
            members = [(member, paths[owner]) for owner, index in enumerate(indices) for member in groups[index]]
            next_positions |= {member: int(positions[..., path].max()) + 1 for member, path in members}
            order += [member for member, _ in members]

            batch = (with_outputs(batch) if self._trimmed else batch).to(self.network.device)
            member_slots = [slots[member] for member, _ in members]
            prefill = Prefill(self.network, batch.segments, member_slots, [path for _, path in members])
            self._before_pass()
            with redirect_to(self.cache.build_mixer(prefill)):
                states = self.network.hidden(batch).states
            features.append(states.index_select(0, prefill.to_device([path[-1] for _, path in members])))
        inverse = on_device(torch.from_numpy(np.argsort(order)), self.network.device)
        return Prefilled(torch.cat(features)[inverse], [next_positions[index] for index in range(len(requests))])

    def move(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        self.cache.move(*on_device(torch.tensor([sources, destinations]), self.network.device))

    def step(self, inputs: np.ndarray, noise: np.ndarray | None) -> Tensor:
        """Queues one decoding step, and returns `choose.choose_tokens`' result without waiting for it.

        `inputs` is [3, rows]: each slot's next token, that token's position, and the tokens before it.
        """
        self._before_pass()
        if graph := self.graphs.get(inputs.shape[1]):
            self._replay(graph, inputs, noise)
            return graph.choices
        return choose.choose_tokens(self.compute_logits(inputs), noise)

    def compute_logits(self, inputs: np.ndarray) -> Tensor:
        """Runs one decoding step eagerly."""
        max_length = int(inputs[2].max()) + 1
        self.cache.initialize(max_length)
        return self._forward(on_device(torch.from_numpy(inputs), self.network.device), max_length)

    def _forward(self, inputs: Tensor, max_length: int) -> Tensor:
        network = self.network
        tokens, positions, lengths = inputs
        mixer = self.cache.build_mixer(DecodeStep(lengths, max_length))
        with redirect_to(mixer), network.attending(packed=True), network.autocast():
            position_ids = positions[None] + network.first_position
            output = network.body(input_ids=tokens[None], position_ids=position_ids, **network.options())
        return choose.compute_next_logits(network, output.last_hidden_state[0])

    def _replay(self, graph: _StepGraph, inputs: np.ndarray, noise: np.ndarray | None) -> None:
        graph.inputs.copy_(on_device(torch.from_numpy(inputs), self.network.device))
        if graph.noise is not None and noise is None:
            graph.noise.zero_()
        elif graph.noise is not None:
            graph.noise.copy_(on_device(torch.from_numpy(noise), self.network.device))
        graph.recording.replay()

    def capture_graphs(self, sampled: bool, compiler: Compiler | None) -> str | None:
        """Captures steps for a few row counts while all slots are free. Returns an error message if a check fails.

        Unless `sampled`, the graphs decode greedily.
        """
        pool = GraphPool(self.network.device)
        self.cache.initialize(self.capacity)
        torch.cuda.empty_cache()  # the allocator cannot release blocks during a capture
        graphs: dict[int, _StepGraph] = {}
        row_count = self.slot_count
        while not graphs or row_count >= MIN_GRAPH_ROWS:
            inputs = torch.zeros(3, row_count, dtype=torch.long, device=self.network.device)
            noise_shape = (row_count, choose.get_noise_width(self.network.config.vocab_size))
            noise = torch.zeros(noise_shape, device=self.network.device) if sampled else None
            with compiler.active() if compiler else nullcontext():
                with pool.use_capture_stream():
                    choose.choose_tokens(self._forward(inputs, self.capacity), noise)
                with pool.capture() as recording:
                    logits = self._forward(inputs, self.capacity)
                    choices = choose.choose_tokens(logits, noise)
            graphs[row_count] = _StepGraph(recording, inputs, noise, logits, choices)
            if error_message := self._check_graph(graphs[row_count]):
                return error_message
            row_count //= GRAPH_ROW_RATIO
        self.graphs = graphs
        return None

    def _check_graph(self, graph: _StepGraph) -> str | None:
        """Compares two replayed steps with two eager ones, on other inputs than the capture's."""
        row_count = graph.inputs.shape[1]
        vocabulary = self.network.config.vocab_size
        random = np.random.default_rng(0)
        tokens = random.integers(vocabulary // 4, vocabulary // 2, (2, row_count))
        steps = [np.stack([tokens[length], *[np.full(row_count, length)] * 2]) for length in range(2)]
        noise = (
            None if graph.noise is None else np.stack([choose.draw_noise(random, 1.0, vocabulary) for _ in tokens[0]])
        )
        self.cache.clear_recurrent_states()
        expected = [self.compute_logits(inputs) for inputs in steps][-1]
        self.cache.clear_recurrent_states()
        for inputs in steps:
            self._replay(graph, inputs, noise)
        if not probe.is_close(
            self.network, *(logits.float().nan_to_num(neginf=0) for logits in (graph.logits, expected))
        ):
            return "changed the logits"
        return (
            None
            if torch.equal(graph.choices[0], choose.choose_tokens(graph.logits, noise)[0])
            else "changed the tokens"
        )


def _build_sample(request: Request) -> Sample:
    labels = np.full(len(request.prompt), IGNORED)
    labels[-1] = 0  # marks the one position whose final hidden state is read
    return Sample(request.prompt, labels, pictures=request.pictures)


def check_decoder(layout: Layout) -> str | None:
    """Compares a prefill, a move and two decoding steps with the stock model's pass over each whole text."""
    network = layout.passes.network
    texts = [sample.input_ids for sample in probe.samples(network)]
    expected = probe.compute_stock_logits(network)
    decoder = Decoder(layout, len(texts) + 1, max(map(len, texts)), lambda: None)
    slots = [len(texts), *range(1, len(texts))]
    decoder.prefill([Request(text[:-2], 2) for text in texts], slots, sum(map(len, texts)))
    decoder.move(slots[:1], [0])
    for offset in (2, 1):
        inputs = np.array([[text[-offset], len(text) - offset, len(text) - offset] for text in texts]).T
        actual = decoder.compute_logits(inputs).float()
    last_logits = torch.stack([logits[-1] for logits in expected]).float()
    return (
        None
        if probe.is_close(network, torch.where(actual.isneginf(), last_logits, actual), last_logits)
        else "changed the logits"
    )
