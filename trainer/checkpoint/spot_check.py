"""Whether a written model is the one that was trained, judged by its outputs on a few training samples."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainer.batch import IGNORED, Sample
from trainer.checkpoint.format import Checkpoint
from trainer.console import say
from trainer.errors import first_line
from trainer.model.heads import Head
from trainer.model.network import Network, evaluating
from trainer.model.patches import Patches
from trainer.state import Job

SAMPLES = 4
TOKENS = 256  # of each
LEAST_KEPT = 0.95
# Two ways to compute one log-probability differ by less than this, in the root mean square.
NOISE = {torch.float32: 1e-4, torch.float16: 0.015, torch.bfloat16: 0.1}
GROSS_ERROR = 0.25


@dataclass(frozen=True)
class Verdict:
    kept: float  # the share of training's change to the outputs that the written model has
    error: float  # the root mean square of its difference from the trained model
    within_noise: bool  # of the run's own arithmetic, which may then be all that `kept` measures
    falls_short: bool

    def __str__(self) -> str:
        if self.within_noise:
            return f"matches the trained one within the run's precision (outputs off by {self.error:.2g})"
        return f"keeps {self.kept:.0%} of what training changed (outputs off by {self.error:.2g})"


@dataclass(frozen=True)
class SpotCheck:
    """Outputs are the targets' log-probabilities, or the logits of a head that predicts no tokens."""

    samples: list[dict[str, list[int]]]
    starting: list[float] | None
    trained: list[float] | None = None

    @classmethod
    def stored_in(cls, checkpoint: Checkpoint) -> "SpotCheck | None":
        return cls(**checkpoint.state["spot_check"]) if "spot_check" in checkpoint.state else None

    @classmethod
    def before_training(cls, job: Job, network: Network) -> "SpotCheck":
        """All ranks call this and `after_training`. The first one's result counts."""
        samples = [_shortened(job.data.train[index]) for index in job.order.indices(1)[:SAMPLES]]
        return cls(samples, cls(samples, None)._live_outputs(job, network))

    def after_training(self, job: Job, network: Network) -> "SpotCheck":
        return replace(self, trained=self._live_outputs(job, network))

    def _live_outputs(self, job: Job, network: Network) -> list[float] | None:
        if job.mesh.rank and not network.sharded:
            return None
        try:
            with evaluating(network.model):
                return self._outputs(network)
        except Exception as error:  # a check is no reason to lose a run
            say(f"The export will not be checked, since the model did not run on its own: {first_line(error)}")
            return None
        finally:
            if network.sharded:
                network.stock.reshard()

    def outputs_of(self, model: PreTrainedModel, head: Head, dtype: torch.dtype, device: torch.device) -> list[float]:
        """Of a model on the host. The device holds one layer of it at a time."""
        network = Network.plain(model.eval(), head, dtype)
        try:
            with _layer_by_layer(model, dtype, device):
                return self._outputs(replace(network, device=device))
        except RuntimeError:  # no room, or code that reads a weight outside its layer
            with _layer_by_layer(model, dtype, torch.device("cpu")):
                return self._outputs(replace(network, device=torch.device("cpu")))

    @torch.no_grad()
    def _outputs(self, network: Network) -> list[float]:
        outputs = []
        for sample in self.samples:
            input_ids = torch.tensor([sample["input_ids"]], device=network.device)
            with network.as_stock():
                logits = network.stock(input_ids=input_ids, **network.options()).logits
            if network.head.predicts_next:
                logits, labels = network.head.aligned(logits, torch.tensor(sample["labels"], device=network.device))
                targets = labels != IGNORED
                outputs.append(-nn.functional.cross_entropy(logits[targets].float(), labels[targets], reduction="none"))
            else:
                outputs.append(logits.flatten().float())
        return torch.cat(outputs).tolist()

    def judge(self, written: list[float], compute_dtype: torch.dtype) -> Verdict:
        """Unbiased rounding adds noise, but only a loss along training's own direction loses what was learnt."""
        trained = torch.tensor(self.trained, dtype=torch.float64)
        change = trained - torch.tensor(self.starting, dtype=torch.float64)
        error = trained - torch.tensor(written, dtype=torch.float64)
        lost = float(error @ change / (change @ change)) if change.any() else 1.0
        chance = 2 * _rms(error - lost * change) / max(float(change.norm()), 1e-30)  # two standard errors
        biased = abs(lost) > max(1 - LEAST_KEPT, chance)
        gross = not _rms(error) <= max(GROSS_ERROR, _rms(change) / 2)  # or not finite
        within_noise = _rms(error) <= NOISE[compute_dtype]
        return Verdict(1 - lost, _rms(error), within_noise, falls_short=(biased or gross) and not within_noise)


def _rms(values: Tensor) -> float:
    return float(values.norm()) / math.sqrt(len(values))


def _shortened(sample: Sample) -> dict[str, list[int]]:
    """To a stretch around its first target."""
    start = 0
    if len(sample) > TOKENS:
        start = max(int((sample.labels != IGNORED).argmax()) - TOKENS // 2, 0)
    stretch = slice(start, start + TOKENS)
    return {"input_ids": sample.input_ids[stretch].tolist(), "labels": sample.labels[stretch].tolist()}


@contextmanager
def _layer_by_layer(model: nn.Module, dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Each layer has its weights on the device, and at least as precise as `dtype`, only while it runs."""
    at_rest = {parameter: parameter.data for parameter in model.parameters()}

    def fetch(parameters: list[nn.Parameter], *_: object) -> None:
        for parameter in parameters:
            wider = torch.promote_types(parameter.dtype, dtype) if parameter.is_floating_point() else None
            parameter.data = parameter.data.to(device, wider)

    def release(parameters: list[nn.Parameter], *_: object) -> None:
        for parameter in parameters:
            parameter.data = at_rest[parameter]

    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    with Patches() as patches:
        for module, parameters in _units(model):
            patches.hook(module.register_forward_pre_hook(partial(fetch, parameters)))
            patches.hook(module.register_forward_hook(partial(release, parameters)))
        try:
            yield
        finally:
            release(list(at_rest))


def _units(module: nn.Module, whole: bool = False) -> Iterator[tuple[nn.Module, list[nn.Parameter]]]:
    """Layers and adapted modules count whole, since they may read a child's weight without calling the child."""
    if whole or hasattr(module, "base_layer"):
        yield module, list(module.parameters())
        return
    yield module, list(module.parameters(recurse=False))
    for child in module.children():
        yield from _units(child, whole=isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList))
