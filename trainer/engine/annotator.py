"""What a loss reads from another model, computed for each micro-batch just before its own pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from trainer.batch import IGNORED, Batch, Rows, Sample
from trainer.engine import loss
from trainer.engine.memory import Sizes
from trainer.engine.passes import Passes
from trainer.model.network import Network
from trainer.parallel.gradients import local


class Annotator(Protocol):
    @property
    def name(self) -> str:
        """Of the loss's parameter that takes the values."""
        ...

    def __call__(self, passes: Passes, samples: Sequence[Sample], shard: Batch, chunk: int) -> Rows:
        """A row for each of the shard's targets."""
        ...

    def alone(self, sample: Sample) -> Tensor:
        """The same for one sample's targets, through the stock model. `verify` compares with this."""
        ...

    def planned(self, sizes: Sizes) -> Sizes:
        """With its own memory added."""
        ...


@torch.no_grad()
def logits_alone(network: Network, sample: Sample) -> Tensor:
    """[targets, vocabulary] from the stock model."""
    trained = torch.tensor(sample.labels[1:] != IGNORED, device=network.device)
    with network.as_stock():
        logits = network.stock(**network.stock_inputs(sample)).logits
    network.whole(lambda: None)  # FSDP shards the weights again
    return logits[0, :-1][trained]


class StartingModel:
    """Each target's log-probability under the starting weights. Only those that train are held twice."""

    name = "reference"

    def __init__(self, network: Network, temperature: float) -> None:
        self._network = network
        self._temperature = temperature
        self._trained = [parameter for parameter in network.model.parameters() if parameter.requires_grad]
        self._other = [local(parameter.detach()).clone() for parameter in self._trained]

    @torch.no_grad()
    def __call__(self, passes: Passes, samples: Sequence[Sample], shard: Batch, chunk: int) -> Tensor:
        network = passes.network

        def forward() -> Tensor:
            features = network.features(shard, network.hidden(shard).states, passes.sum_shards)
            return loss.measure(network.logits, self._log_probs, features, replace(shard.targets, extras={}), chunk)

        with self._swapped_in():
            return network.whole(forward)[:, 0]

    def alone(self, sample: Sample) -> Tensor:
        tokens = torch.tensor(sample.labels[1:], device=self._network.device)
        with self._swapped_in():
            return self._log_probs(logits_alone(self._network, sample), tokens[tokens != IGNORED])

    def planned(self, sizes: Sizes) -> Sizes:
        return replace(sizes, resident=sizes.resident + sum(weight.nbytes for weight in self._other))

    def _log_probs(self, logits: Tensor, tokens: Tensor) -> Tensor:
        return -loss.cross_entropy(logits.float() / self._temperature, tokens)

    @contextmanager
    def _swapped_in(self) -> Iterator[None]:
        vision = self._network.vision
        swapped_count = 0
        try:
            for index in range(len(self._trained)):
                self._swap(index)
                swapped_count += 1
            with vision.features.other_weights() if vision else nullcontext():
                yield
        finally:  # also after running out of memory halfway, since the trained weights are saved then
            for index in range(swapped_count):
                self._swap(index)

    def _swap(self, index: int) -> None:
        """In place, since CUDA graphs and FSDP know the weights by their addresses."""
        weight = local(self._trained[index].detach())
        previous = weight.clone()
        weight.copy_(self._other[index])
        self._other[index] = previous
