"""Lays a step out as this rank's micro-batches, on its device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from trainer.batch import Batch, PictureInputs, Sample, Step
from trainer.data.batching.collate import Collator, one_row
from trainer.data.batching.plan import Assignment, plan_step
from trainer.engine.memory import Plan
from trainer.engine.passes import Passes
from trainer.model import probe
from trainer.model.last_layer import with_outputs


def within_findings(asked: Collator, findings: probe.Findings) -> Collator:
    """The collator without what this model cannot do."""
    if findings.alone:
        return replace(asked, mode="pad_to_longest", pad_to_multiple_of=None, share_prefixes=False)
    if asked.packs and not findings.network.packed:
        return replace(asked, mode="pad_to_longest", share_prefixes=False)
    shares = asked.share_prefixes and asked.mode == "pack" and findings.shares
    # Under dropout, samples that shared a prefix would share its masks.
    return replace(asked, share_prefixes=shares and not probe.is_random(findings.network))


@dataclass(frozen=True)
class MicroBatch:
    indices: list[int]  # its samples, among the step's
    samples: list[Sample]
    shard: Batch
    turn: int  # ranks run their micro-batches of one turn at the same time
    computed_tokens: int
    padding_tokens: int


@dataclass(frozen=True)
class LaidOut:
    step: Step
    turns: int  # the same on all ranks
    micro_batches: list[MicroBatch]

    @property
    def picture_inputs(self) -> list[PictureInputs]:
        return [own.shard.picture_inputs for own in self.micro_batches if own.shard.picture_inputs]


@dataclass(frozen=True)
class Layout:
    passes: Passes
    collator: Collator
    group_size: int
    trimmed: bool  # the last layer skips the positions that are not read

    def __call__(self, step: Step, plan: Plan, graph_sizes: Sequence[int] = ()) -> LaidOut:
        """Each micro-batch is padded to the smallest of the ascending `graph_sizes` that holds this rank's part."""
        mesh = self.passes.mesh
        assigned = self._assign(step.samples, plan)
        mine = assigned[mesh.data_rank :: mesh.data_size]
        micro_batches = [
            self._micro_batch(step, indices, turn, plan, graph_sizes)
            for turn, indices in enumerate(mine)
            if indices or self.passes.network.sharded  # FSDP needs every rank in every pass
        ]
        return LaidOut(step, len(mine), micro_batches)

    def count_tokens(self, samples: Sequence[Sample], plan: Plan) -> list[int]:
        """Returns the tokens on one rank of each micro-batch of a step, for all ranks."""
        batches = ([samples[index] for index in indices] for indices in self._assign(samples, plan) if indices)
        return [-(-self.collator.count_positions(batch) // self.passes.mesh.sequence) for batch in batches]

    def _assign(self, samples: Sequence[Sample], plan: Plan) -> Assignment:
        mesh = self.passes.mesh
        tokens = 1 if self.passes.findings.alone else (plan.fill or plan.tokens) * mesh.sequence
        return plan_step(samples, self.collator, tokens, mesh.data_size, self.group_size)

    def _micro_batch(
        self, step: Step, indices: list[int], turn: int, plan: Plan, graph_sizes: Sequence[int]
    ) -> MicroBatch:
        samples = [step.samples[index] for index in indices]
        batch = self.collator(samples, step.weights[indices])
        paddings = (size * self.passes.mesh.sequence - batch.input_ids.numel() for size in graph_sizes)
        if padding := next((padding for padding in paddings if padding >= 0), 0):
            batch = one_row(batch, padding)
        shard = self.passes.shard(batch)
        if self.trimmed and not plan.tiled and not graph_sizes:  # a tile does not know its positions
            shard = with_outputs(shard)
        if plan.keeps_keys:
            shard = replace(shard, segments=replace(shard.segments, keeps_keys=True))
        return MicroBatch(
            indices=indices,
            samples=samples,
            shard=shard.to(self.passes.mesh.device),
            turn=turn,
            computed_tokens=shard.owners.numel() if indices else 0,
            padding_tokens=int((shard.owners < 0).sum()) if indices else 0,
        )
