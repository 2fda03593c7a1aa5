"""The engine's passes, for a training loop of your own."""

import os
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel

from trainer.batch import Batch
from trainer.engine import loss
from trainer.engine.passes import Passes
from trainer.model.heads import head_of
from trainer.model.network import Network, unwrapped
from trainer.parallel.gradients import Gradients
from trainer.parallel.mesh import connect, mesh_of
from trainer.parallel.place import broadcast

CHUNK = 1024  # targets whose logits exist at once


class SequenceParallel:
    """Shards each row over `size` neighbouring ranks, which must all be given the same batch.

    `model` is a transformers or PEFT model on its device. `dtype` is the precision to compute in, and `max_length`
    the longest sample to come. Call `backward` for each micro-batch, then `reduce_gradients` once.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        size: int = 1,
        *,
        dtype: torch.dtype | None = None,
        max_length: int | None = None,
        balance_loss: float | None = None,
    ) -> None:
        plain = Network.plain(model, head_of(unwrapped(model)), dtype, balance_loss)
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
            connect(cpu=plain.device.type == "cpu")
        self.mesh = mesh_of(plain.device, size)
        broadcast(model, self.mesh)
        longest = max_length or getattr(plain.config, "max_position_embeddings", 0)
        self.passes = Passes.probed(plain, self.mesh, longest)
        self._gradients = Gradients(model, self.mesh)

    def shard(self, batch: Batch) -> Batch:
        """This rank's part of a batch, on its device."""
        return self.passes.shard(batch).to(self.mesh.device)

    def backward(self, batch: Batch, token_loss: loss.TokenLoss = loss.cross_entropy) -> Tensor:
        """Adds this rank's part of the batch's gradient to the parameters, and returns the whole batch's loss."""
        shard = self.shard(batch)
        losses = self.passes.backward(shard, partial(loss.token_losses, token_loss), CHUNK)
        return self.passes.sum_shards((losses.samples * shard.weights).sum() + losses.balance).float()

    def reduce_gradients(self) -> None:
        """Sums every trainable parameter's gradient over all ranks."""
        self._gradients.reduce()
