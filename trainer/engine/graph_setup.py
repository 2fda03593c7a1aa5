"""Captures a run's CUDA graphs, and checks each one against eager layers before any step uses it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from trainer.batch import Batch, Sample, on_device
from trainer.data.batching.collate import Collator, one_row
from trainer.engine import check
from trainer.engine.compiler import Compiler
from trainer.engine.cuda_graphs import CudaGraphs
from trainer.engine.graph_sizes import choose_graph_sizes
from trainer.engine.layout import Layout
from trainer.engine.memory import Plan
from trainer.engine.passes import Passes
from trainer.model import probe
from trainer.model.kernel_check import problem_on_any_rank
from trainer.model.network import Hidden
from trainer.parallel.gradients import Gradients

CHECK_TOKENS = 64
MIN_GENERATED_TOKENS = 512  # in the smallest graph of a run that generates its samples
GRADIENT_SCALE = 0.03  # keeps the check's fp16 gradients finite and normal


@dataclass(frozen=True)
class _Case:
    """A row of `copy_count` copies of one sample, padded to `size` tokens on each rank."""

    sample: Sample
    copy_count: int
    size: int | None


@dataclass(frozen=True)
class GraphBuilder:
    """
    Attributes:
        steps: The samples of the run's first steps, the same on all ranks.
        on_policy: Whether those samples only bound the lengths, since the real ones are generated.
    """

    layout: Layout
    gradients: Gradients
    steps: Sequence[Sequence[Sample]]
    on_policy: bool

    @property
    def passes(self) -> Passes:
        return self.layout.passes

    def build(self, plan: Plan, compiler: Compiler | None) -> CudaGraphs | str:
        """Returns checked graphs for every micro-batch under `plan`, or an error message. All ranks call this.

        Each graph runs a row filled with copies of one short sample, so one small eager pass is the reference for all.
        """
        network = self.passes.network
        all_gather = self.passes.mesh.all_gather
        token_counts = (count for samples in self.steps for count in self.layout.count_tokens(samples, plan))
        sizes = choose_graph_sizes(token_counts, MIN_GENERATED_TOKENS if self.on_policy else None, plan.tokens)
        graphs = CudaGraphs(network, sizes)
        if any(all_gather(graphs.snapshot.has_custom_hooks())):
            return "would skip the hooks that are registered on the model's modules"
        samples = self._select_samples(sizes[0])
        rank_count = self.passes.mesh.sequence
        # The largest comes first, so that smaller graphs fit into the blocks that it has reserved.
        cases = [_Case(sample, size * rank_count // len(sample), size) for size in sizes[::-1] for sample in samples]
        cases = [case for case in cases if case.copy_count]
        with check.fork_rng(network.device):  # here and below, so that the step's dropout masks stay as seeded
            is_random = probe.is_random(network)  # masks match only between passes of one shape
        references: dict[int, check.Sketches] = {}

        def get_reference_key(case: _Case) -> int:
            return id(case if is_random else case.sample)

        def compute_references() -> None:
            for case in cases:
                if get_reference_key(case) not in references:
                    reference = case if is_random else _Case(case.sample, 1, None)
                    references[get_reference_key(case)] = self._compute_sketches(reference, network.hidden)

        def capture() -> None:
            self.gradients.clear()  # the graphs add into these tensors
            with check.fork_rng(network.device), compiler.active() if compiler else nullcontext():
                # Compiled layers may compile or tune anew at any size, which a capture does not allow.
                for case in cases if compiler else cases[-len(samples) :]:
                    graphs.warm_up(self._build_shard(case))
                torch.cuda.empty_cache()
                for case in cases:
                    # From other ids than the check's, so that the check finds any value that was baked in.
                    shard = self._build_shard(case)
                    graphs.capture(shard if shard.has_pictures else replace(shard, input_ids=shard.input_ids * 0))

        def compare() -> str | None:
            sketches = [self._compute_sketches(case, graphs) for case in cases]
            if graphs.replay_count < len(cases):
                return "does not match the inputs that it was captured for"
            pairs = zip(sketches, map(get_reference_key, cases), strict=True)
            return next(filter(None, (check.compare(network, actual, references[key]) for actual, key in pairs)), None)

        with check.awakened(network.model):
            for stage in (compute_references, capture, compare):
                if error_message := problem_on_any_rank(stage, all_gather):
                    return error_message
        return graphs

    def _select_samples(self, max_tokens: int) -> list[Sample]:
        """Returns a short sample for each input signature: one with images and one without, where the run has each."""
        by_length = sorted((sample for samples in self.steps for sample in samples), key=len, reverse=True)
        shortest = {bool(sample.pictures): sample for sample in by_length}.values()
        return [sample if sample.pictures else sample.take(slice(min(CHECK_TOKENS, max_tokens))) for sample in shortest]

    def _build_shard(self, case: _Case) -> Batch:
        network = self.passes.network
        batch = Collator(shift=network.head.predicts_next)([case.sample] * case.copy_count)
        if case.size:
            batch = one_row(batch, case.size * self.passes.mesh.sequence - batch.input_ids.numel())
        shard = self.passes.shard(batch).to(network.device)
        if network.vision and shard.picture_inputs:
            network.vision.expect([shard.picture_inputs])
        return shard

    def _compute_sketches(self, case: _Case, body: Callable[[Batch], Hidden]) -> check.Sketches:
        """Returns the mean over the row's copies, summed over the ranks that share the row."""
        network = self.passes.network
        shard = self._build_shard(case)
        positions = shard.position_ids.flatten()
        weights = (shard.owners.flatten()[:, None] >= 0) * GRADIENT_SCALE / case.copy_count**0.5

        def run() -> Tensor:
            states = body(shard).states
            generator = torch.Generator().manual_seed(0)
            noise = on_device(torch.randn(len(case.sample), states.shape[1], generator=generator), states.device)
            weighted = states.float() * weights
            if states.requires_grad:
                with network.attending(packed=True, segments=shard.segments):
                    (weighted * noise[positions]).sum().backward()
            return torch.zeros_like(noise).index_add_(0, positions, weighted.detach())

        sketches = check.compute_sketches(network, self.gradients, run)
        return {name: self.passes.sum_shards(sketch) / case.copy_count**0.5 for name, sketch in sketches.items()}
