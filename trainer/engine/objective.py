"""What the engine minimises, whichever task or subclass has defined it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trainer.batch import Sample, Step, on_device
from trainer.engine.annotator import Annotator
from trainer.engine.loss import TokenLoss, unreduced

SampleLoss = Callable[[Tensor, Sequence[Sample]], Tensor | Mapping[str, Tensor]]


def extras_read(token_loss: TokenLoss) -> tuple[str, ...]:
    """A loss asks for extras by naming them as parameters, after the logits and the targets."""
    parameters = list(inspect.signature(token_loss).parameters.values())[2:]
    named = (p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    return tuple(parameter.name for parameter in named if parameter.default is parameter.empty)


@dataclass(frozen=True)
class Objective:
    token_loss: TokenLoss
    sample_loss: SampleLoss | None  # of the samples' summed log-probabilities: one loss for each group
    predict: Callable[[Tensor, Tensor], Tensor | None]
    group_size: int
    prediction_width: int = 1
    annotator: Annotator | None = None

    @property
    def sample_extras(self) -> tuple[str, ...]:
        """Those that the token loss reads from the samples."""
        return tuple(name for name in extras_read(self.token_loss) if name != self.annotation)

    @property
    def annotation(self) -> str | None:
        """The one, if any, that it reads from the annotator."""
        if self.annotator and self.annotator.name in inspect.signature(self.token_loss).parameters:
            return self.annotator.name
        return None

    def shares(self, step: Step) -> np.ndarray:
        """Each group's share of the mean that a `sample_loss` is."""
        copies = step.copies[:: self.group_size]
        return copies / copies.sum()

    def terms(self, losses: Tensor, samples: Sequence[Sample]) -> Mapping[str, Tensor]:
        """The `sample_loss` of summed token losses under "loss", beside whatever else it logs."""
        assert self.sample_loss
        result = self.sample_loss(-losses, samples)
        terms = result if isinstance(result, Mapping) else {"loss": result}
        unreduced("sample_loss", terms.get("loss"), len(samples) // self.group_size)
        return terms

    def loss(self, losses: Tensor, step: Step, indices: Sequence[int]) -> Tensor:
        """The part of the step's loss that some whole groups make up, from their samples' summed token losses."""
        if self.sample_loss is None:
            weights = step.weights[list(indices)]
        else:
            weights = self.shares(step)[np.array(indices[:: self.group_size]) // self.group_size]
            losses = self.terms(losses, [step.samples[index] for index in indices])["loss"]
        return (losses * on_device(torch.from_numpy(weights).to(losses.dtype), losses.device)).sum()

    @torch.no_grad()
    def metrics(self, losses: Tensor, step: Step, device: torch.device) -> dict[str, float]:
        """From the [samples] summed token losses of a step, or of an evaluation, on the host."""
        if self.sample_loss is None:
            return {"loss": float(losses.numpy() @ step.weights)}
        shares = self.shares(step)
        metrics = {}
        for name, term in self.terms(losses.float().to(device), step.samples).items():
            values = term.double().flatten().cpu().numpy()
            per_group = len(values) // len(shares)
            weights = shares.repeat(per_group) if per_group * len(shares) == len(values) else None
            metrics[name] = float(np.average(values, weights=weights))
        return metrics
