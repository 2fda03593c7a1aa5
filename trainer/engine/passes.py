"""One micro-batch through the model, on one rank or sharded over several."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.batch import Batch
from trainer.data.batching.collate import one_row
from trainer.engine import loss
from trainer.engine.pictures import with_pictures
from trainer.model import probe
from trainer.model.network import Hidden, Network
from trainer.model.vision.probe import probe_pictures
from trainer.parallel import exchange
from trainer.parallel.mesh import Mesh, group_of
from trainer.recipe import require


class Losses(NamedTuple):
    """This rank's part of a micro-batch's."""

    samples: Tensor  # [samples] each one's summed token loss
    balance: Tensor  # weighted


@dataclass(frozen=True)
class Passes:
    findings: probe.Findings
    mesh: Mesh

    @classmethod
    def probed(cls, plain: Network, mesh: Mesh, longest: int) -> "Passes":
        """On the fastest path that the model is right on. All ranks call this."""
        passes = cls(probe.probe(plain, longest, mesh.all_gather), mesh)
        require(
            not plain.head.predicts_next or not mesh.any(probe.reads_future_tokens(passes.findings)),
            f"{type(plain.stock).__name__} is bidirectional: each position sees the token that a next-token loss asks "
            "it to predict. Choose a causal model for model.name, or use --task classify or regress.",
        )
        if plain.vision:
            findings = probe_pictures(passes.findings, plain.vision, passes.shard, passes.sum_shards, mesh.all_gather)
            passes = cls(findings, mesh)
        if mesh.sequence > 1:
            group_of(mesh.sequence)  # later, not every rank may come to ask for it
            obstacle = passes.findings.obstacle
            if not obstacle:
                shard = passes.shard(probe.collated(passes.network))
                if mesh.any(not probe.agrees(passes.network, shard, passes.sum_shards)):
                    obstacle = "its sharded logits differ from its own"
            require(not obstacle, f"This model cannot be sharded by sequence: {obstacle}. Set parallel.sequence to 1.")
        return passes

    @property
    def network(self) -> Network:
        return self.findings.network

    @property
    def lockstep(self) -> bool:
        """Whether ranks meet inside a micro-batch."""
        return self.mesh.sequence > 1 or self.network.sharded

    def sum_shards(self, tensor: Tensor) -> Tensor:
        return exchange.sum_shards(self.mesh, tensor)

    def shard(self, batch: Batch) -> Batch:
        """This rank's part of a batch, still on the host."""
        shard = self._own_part(batch)
        return with_pictures(batch, shard, self.network.vision) if batch.has_pictures else shard

    def _own_part(self, batch: Batch) -> Batch:
        if not self.network.packed:
            problem = f"This model cannot be packed: {self.findings.obstacle}. Collate with pad_to_longest."
            require(len(batch.weights) <= len(batch.input_ids), problem)
            return batch
        if self.mesh.sequence == 1:
            return one_row(batch)
        return exchange.shard(batch, self.mesh, self.findings.key_heads, self.findings.causal)

    def backward(
        self,
        shard: Batch,
        token_losses: loss.TokenLoss,
        chunk: int,
        *,
        scale: float = 1.0,
        body: Callable[[Batch], Hidden] | None = None,
        reweigh: Callable[[Tensor], Tensor] | None = None,
        around_body: AbstractContextManager[None] | None = None,
    ) -> Losses:
        """Adds `scale` times the shard's gradient to the parameters.

        Args:
            chunk: Targets whose logits exist at once.
            body: Stands in for `Network.hidden`.
            reweigh: Turns the samples' summed losses into their weights, for a loss that is no sum over tokens.
            around_body: Entered for the body's backward pass, which comes last.
        """
        network = self.network
        targets = shard.targets
        count = len(shard.weights)
        if network.sharded:
            scale *= self.mesh.size  # FSDP averages, and ranks must add up
        results = []

        def forward() -> Tensor:
            hidden = (body or network.hidden)(shard)
            features = network.features(shard, hidden.states, self.sum_shards)
            weights = shard.weights
            if reweigh and count:
                losses = loss.measure(network.logits, token_losses, features, targets, chunk)
                weights = reweigh(self.sum_shards(targets.total(losses, count))[:, 0]).float()
            weights = targets.weigh(weights) * scale
            losses, grad = loss.backward(network.logits, token_losses, features, targets, weights, chunk)
            balance = grad.new_zeros(())
            if hidden.balance_loss is not None:  # it counts as much as the micro-batch's targets do
                balance = hidden.balance_loss * targets.weigh(shard.weights).sum()
            results.append(Losses(targets.total(losses, count)[:, 0], balance.detach()))
            if network.sharded and not features.requires_grad:
                features.requires_grad_()  # FSDP reduces the head's gradient only at the end of this backward pass
            return (features * grad).sum() + balance * scale  # has the loss's gradient

        stand_in = network.whole(forward)
        if stand_in.requires_grad:  # unless only the head trains
            with network.attending(network.packed, shard.segments), around_body or nullcontext():
                stand_in.backward()
        return results[0]

    @torch.no_grad()
    def measure(self, shard: Batch, of: loss.TokenLoss, chunk: int) -> Tensor:
        """This rank's part of each sample's sums of `of(logits, tokens)`, as [samples, k]."""
        network = self.network

        def forward() -> Tensor:
            features = network.features(shard, network.hidden(shard).states, self.sum_shards)
            return loss.measure(network.logits, of, features, shard.targets, chunk)

        return shard.targets.total(network.whole(forward), len(shard.weights))
