"""Generates answers with the very model that trains."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trainer.console import say
from trainer.data.lengths import context_length
from trainer.engine import capture
from trainer.engine.compiler import Compiler
from trainer.engine.engine import Engine
from trainer.engine.measure import RIDGE
from trainer.generate import fallback, scheduler
from trainer.generate.abilities import find_abilities
from trainer.generate.cache import count_slot_bytes
from trainer.generate.decoder import Decoder, check_decoder
from trainer.generate.plan import Abilities, Limits, plan_groups, share_of_rank
from trainer.generate.rows import Rows
from trainer.generate.sampler import Answer, Request
from trainer.generate.sequence import Completions, Watcher
from trainer.generate.weights import ready_weights
from trainer.model.kernel_check import problem_on_any_rank, run_check
from trainer.model.network import evaluating
from trainer.model.probe import rope_switch

ENOUGH_ROWS = {"cuda": 1024, "cpu": 128}  # past these, larger batches are no faster
MAX_PREFILL_TOKENS = {"cuda": 32768, "cpu": 2048}  # and so are larger prefills
MEMORY_SHARE = 0.5  # of what weights, optimizer and training graphs leave
PREFILL_MEMORY_FRACTION = 0.25  # of that
LOGIT_BYTES = 16  # a logit, scaled, padded and exponentiated
MIN_GRAPH_TOKENS = 12  # a shorter completion takes fewer steps than capturing and checking a graph
CAPACITY_ALIGNMENT = 64  # tokens


def stop_tokens(trained: Collection[int], tokenizer: PreTrainedTokenizerBase, model: PreTrainedModel) -> set[int]:
    """Those that end a trained turn, and those that the model and its tokenizer name: what an export stops at."""
    named = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    stops = {*trained, *(named if isinstance(named, list) else [named]), tokenizer.eos_token_id}
    return {token for token in stops if token is not None}


@dataclass(frozen=True)
class _RetainedDecoder:
    """A decoder with graphs, and what they were captured with."""

    decoder: Decoder
    sampled: bool
    compiler: Compiler | None
    snapshot: capture.ModelSnapshot

    def serves(self, slot_count: int, capacity: int, sampled: bool, compiler: Compiler | None) -> bool:
        fits = slot_count <= self.decoder.slot_count and capacity <= self.decoder.capacity
        return fits and sampled <= self.sampled and compiler is self.compiler and not self.snapshot.is_stale()


class LocalSampler:
    """A `Sampler`. Every rank answers a share of the requests, whether or not it shares its rows in training."""

    def __init__(self, engine: Engine, stops: Collection[int]) -> None:
        self.engine = engine
        self.network = engine.network
        self.mesh = engine.mesh
        self.stops = frozenset(stops)
        self.context = context_length(self.network.config)
        self._abilities: Abilities | None = None
        self._max_packed_length: float | None = None  # 0 if the static cache cannot serve this model
        self._uses_graphs = bool(engine.settings.cuda_graphs) and capture.supports_graphs(self.network.device)
        self._retained: _RetainedDecoder | None = None

    def __call__(self, requests: Sequence[Request], watch: Watcher | None = None) -> list[Answer]:
        """An answer is also cut off where the model's context ends."""
        requests = [
            replace(request, max_tokens=min(request.max_tokens, self.context - len(request.prompt)))
            for request in requests
        ]
        share = share_of_rank(requests, self.mesh.rank, self.mesh.size)
        share = [index for index in share if requests[index].max_tokens > 0]
        sizes = self.engine.planner.sizes
        free = sizes.limit - sizes.resident - self.engine.plan.pool_bytes(sizes)
        passes = max((request.max_tokens for request in requests), default=0)
        weights = ready_weights(self.network, MEMORY_SHARE * free, passes)
        completions = Completions(requests, self.stops, self.network.config.vocab_size, watch)
        with torch.no_grad(), evaluating(self.network.model), self.network.as_stock(), weights as taken:
            self.network.whole(lambda: self._complete(completions, share, MEMORY_SHARE * (free - taken)))
        found = {index: answer for part in self.mesh.all_gather(completions.answers) for index, answer in part.items()}
        return [found.get(index, Answer(np.empty(0, np.int64), stopped=False)) for index in range(len(requests))]

    def _limits(self, spare: float) -> Limits:
        network = self.network
        eager = network.stock_attention == "eager"
        return Limits(
            rows=ENOUGH_ROWS[network.device.type],
            bytes=spare,
            ridge=RIDGE[network.device.type],
            activation_bytes=self.engine.planner.sizes.layer,
            score_bytes=8 * getattr(network.config, "num_attention_heads", 1) if eager else 5,  # or else the mask's
            logit_bytes=LOGIT_BYTES * network.config.vocab_size,
            padded_length=min(self.context, rope_switch(network.config)),
        )

    def _complete(self, completions: Completions, indices: list[int], memory_budget: float) -> None:
        """Completes this rank's requests. The checks come first, since all ranks must run them together."""
        requests = completions.requests
        if self._max_packed_length is None:
            self._max_packed_length = self._find_max_packed_length()
        packable = [scheduler.get_total_length(request) <= self._max_packed_length for request in requests]
        if self._abilities is None and not all(packable):
            self._abilities = find_abilities(self.engine.passes.findings)

        remaining = [index for index in indices if packable[index]]
        while remaining:
            self._run_longest(completions, remaining, memory_budget)
            remaining = [index for index in remaining if index not in completions.answers]
        if unpackable := [index for index in indices if not packable[index]]:
            assert self._abilities
            for group in plan_groups(requests, unpackable, self._abilities, self._limits(memory_budget)):
                fallback.run_group(self.network, completions, group, self._abilities.caches, self._join_pass)
        while self._join_pass(working=False):
            Rows(self.network, 1, cached=False).read([[0]])

    def _find_max_packed_length(self) -> float:
        if not self.network.packed:
            return 0
        if error_message := problem_on_any_rank(partial(check_decoder, self.engine.layout), self.mesh.all_gather):
            say(f"The static cache {error_message}, so generation goes on with transformers' cache.")
            return 0
        return self.engine.passes.findings.max_packed_length

    def _run_longest(self, completions: Completions, indices: list[int], memory_budget: float) -> None:
        """Completes the longest of the requests at `indices`, and those that can share a cache with it."""
        requests = completions.requests
        device_type = self.network.device.type
        capacity = max(scheduler.get_total_length(requests[index]) for index in indices)
        capacity += -capacity % CAPACITY_ALIGNMENT
        slot_bytes = count_slot_bytes(self.engine.passes.findings, capacity)
        slot_bytes += LOGIT_BYTES * self.network.config.vocab_size
        max_slots = max(int((1 - PREFILL_MEMORY_FRACTION) * memory_budget / slot_bytes), 1)
        # On a GPU an unused column costs memory alone.
        if device_type == "cpu" or max_slots < min(len(indices), ENOUGH_ROWS[device_type]):
            indices = scheduler.select_similar_lengths(requests, indices)
        slot_count = min(len(indices), max_slots, ENOUGH_ROWS[device_type])
        decoder = self._get_decoder([requests[index] for index in indices], slot_count, capacity, slot_bytes)
        prefill_tokens = PREFILL_MEMORY_FRACTION * memory_budget / self.engine.planner.sizes.layer
        scheduler.run_requests(decoder, completions, indices, int(min(prefill_tokens, MAX_PREFILL_TOKENS[device_type])))

    def _get_decoder(self, requests: list[Request], slot_count: int, capacity: int, slot_bytes: int) -> Decoder:
        """A run that generates in every step keeps its decoder and graphs, if they fit beside the training plan."""
        engine = self.engine
        compiler = engine.compiler if engine.on_policy else None
        sampled = any(request.temperature for request in requests)
        retained, self._retained = self._retained, None
        if retained and retained.serves(slot_count, capacity, sampled, compiler):
            self._retained = retained
            return retained.decoder
        del retained  # frees its cache before the next is allocated
        decoder = Decoder(engine.layout, slot_count, capacity, self._join_pass)
        is_long = max(request.max_tokens for request in requests) >= MIN_GRAPH_TOKENS
        if not self._uses_graphs or self.network.sharded or not (is_long or engine.on_policy):
            return decoder
        snapshot = capture.ModelSnapshot(self.network.stock)
        if snapshot.has_custom_hooks():
            return decoder
        if error_message := run_check(partial(decoder.capture_graphs, sampled, compiler)):
            say(f"A CUDA graph {error_message}, so generation goes on without graphs.")
            self._uses_graphs = False
        sizes = engine.planner.sizes
        fits = slot_count * slot_bytes <= MEMORY_SHARE * (sizes.room - engine.plan.bytes(sizes))
        if engine.on_policy and decoder.graphs and fits:
            self._retained = _RetainedDecoder(decoder, sampled, compiler, snapshot)
        return decoder

    def _join_pass(self, working: bool = True) -> bool:
        """FSDP needs every rank in every pass. Says whether there is one more."""
        return self.network.sharded and self.mesh.any(working)
