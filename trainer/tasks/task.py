"""What differs between objectives. The defaults are those of supervised fine-tuning."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from trainer.batch import Sample, Step
from trainer.data.prepare import Data
from trainer.data.schema import Schema
from trainer.engine.annotator import Annotator
from trainer.engine.engine import Engine
from trainer.engine.loss import cross_entropy
from trainer.errors import UserError
from trainer.model.heads import Head
from trainer.model.network import Network
from trainer.parallel.mesh import Mesh
from trainer.recipe import Recipe, require
from trainer.tasks.policy import Policy
from trainer.tasks.reference import Reference
from trainer.tasks.review import Review

SampleLosses = Tensor | Mapping[str, Tensor]
LORA_RATE_FACTOR = 10
OPENING_TOKENS = 32  # of plain text, shown as its prompt


@dataclass(frozen=True)
class Shown:
    """A sample as a report shows it."""

    prompt: list[int]
    answer: list[int]  # the first one
    label: str | None = None  # stands in place of the answer


class Task:
    """Subclass this for an objective of your own, and name the subclass in `Trainer.task_class`."""

    name: ClassVar[str] = "sft"
    schema: Schema = Schema()
    head: Head = Head()

    # For a recipe that does not set them
    lr = 2e-5
    betas = (0.9, 0.999)
    epochs = 1

    metric_names: tuple[str, ...] = ("token_accuracy",)  # what an evaluation logs beside the loss
    lower_is_better: tuple[str, ...] = ("loss", "kl", "mae", "rmse")
    prediction_width = 1  # the numbers that `predict` gives for each target
    needs_fp32 = False  # half precision cannot hold the outputs, so neither the run nor its export defaults to it
    uses_reference = False  # the loss compares with the starting model, through `self.reference`
    keeps_dropout = True
    has_eval_loss = True
    on_policy = False  # its data is prompts, and `step` makes samples of the model's own answers
    cuts_samples = True  # a piece of a sample is a sample, so text can be split or joined into blocks

    # A method `sample_loss(log_probs, samples)` here makes the loss one over whole samples.
    sample_loss: Callable[..., SampleLosses] | None = None

    def __init__(self, recipe: Recipe, adapters: bool = False) -> None:
        """`adapters` says that the model has adapters which the recipe does not name."""
        recipe.data.check_weights()
        if not self.cuts_samples:
            require(recipe.batch.mode != "blocks", f"batch.mode blocks cannot do task {self.name}; use pack.")
            require(recipe.batch.overlong != "split", f"Task {self.name} cannot split samples; use truncate.")
        lr = recipe.optim.lr
        if lr is None:
            lr = self.default_lr(adapters or recipe.model.lora is not None)
        self.recipe = replace(recipe, optim=replace(recipe.optim, lr=lr, betas=recipe.optim.betas or self.betas))
        self.reference = Reference()

    def default_lr(self, adapters: bool) -> float:
        return round(self.lr * LORA_RATE_FACTOR, 9) if adapters else self.lr

    def adapt(self, config: PretrainedConfig, data: Data | None) -> None:
        """Runs before the weights load, with the source's config. A model that only predicts has no data."""

    def initialise(self, model: PreTrainedModel) -> None:
        """Runs on a model that the trainer has just loaded, to give a new head its starting values."""

    def units(self, model: PreTrainedModel) -> dict[str, float]:
        """By name, the size of parameters that are far from the usual. The default optimizer's steps follow it."""
        return {}

    def prepare_model(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, classes: list[str]) -> None:
        """Runs on the built model, whoever built it."""
        if self.uses_reference or not self.keeps_dropout:  # it would put noise between the model and itself
            for module in model.modules():
                if isinstance(module, nn.Dropout):
                    module.p = 0.0
                if isinstance(getattr(module, "attention_dropout", None), float):
                    module.attention_dropout = 0.0

    def check(self, tokenizer: PreTrainedTokenizerBase, longest: int, scored: bool) -> None:
        """Refuses what cannot work, before any weights load. `scored` says whether answers can be scored."""

    def annotator(self, network: Network, mesh: Mesh, longest: int) -> Annotator | None:
        """Another model, whose values the token loss reads."""
        return None

    def expected(self, drawn: Step) -> Sequence[Sample]:
        """The samples that the memory plan must reckon with for a step of the data."""
        return drawn.samples

    def step(self, drawn: Step, number: int, policy: Policy) -> Step:
        """What trains, from a step of the data."""
        return drawn

    def expects_gradient(self, metrics: Mapping[str, Any]) -> bool:
        """Whether a step with these metrics should have a gradient. `no_signal` is the fraction of it that cannot."""
        return metrics.get("no_signal") != 1

    def progress(self) -> Review:
        """What the report shows of the latest step."""
        return Review()

    def start(self, engine: Engine, groups: Iterable[Sequence[Sample]]) -> None:
        """Runs with the starting weights, even in a resumed run. `groups` are all that the run will meet."""
        if self.uses_reference:
            self.reference.compute(engine, groups, Path(self.recipe.output_dir, "reference.json").expanduser())

    def token_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """[n, vocabulary] logits and [n] token ids to [n] losses."""
        return cross_entropy(logits, targets)

    def target_counts(self, samples: Sequence[Sample]) -> np.ndarray:
        return np.array([self.schema.target_mask(sample).sum() for sample in samples])

    def target_weights(self, samples: Sequence[Sample]) -> np.ndarray:
        """The weight in the loss of each of a sample's targets. `samples` are a whole step, or a whole evaluation."""
        counts = self.target_counts(samples)
        copies = np.array([sample.weight for sample in samples])
        if self.recipe.train.loss_average == "sample":
            return copies / (counts * copies.sum())
        return copies / (counts @ copies)

    def evaluated(self, samples: Sequence[Sample], policy: Policy) -> Sequence[Sample]:
        """What the evaluation loss is taken on, from one source's samples."""
        return samples

    def predict(self, logits: Tensor, targets: Tensor) -> Tensor | None:
        """[n] or [n, prediction_width] numbers that an evaluation sums over each sample's targets, for `metrics`."""
        return None if self.sample_loss else logits.max(1).indices == targets  # on the CPU, faster than argmax

    def metrics(self, predictions: np.ndarray, samples: Sequence[Sample]) -> dict[str, float]:
        """What an evaluation logs beside the loss, from [samples, prediction_width] predictions."""
        if self.sample_loss:
            return {}
        copies = np.array([sample.weight for sample in samples])
        return {"token_accuracy": float(predictions[:, 0] @ copies / (self.target_counts(samples) @ copies))}

    def sample_metrics(self, predictions: np.ndarray, samples: Sequence[Sample]) -> dict[str, np.ndarray]:
        """Each sample's value of the metrics that are weighted means over samples."""
        return {}

    def review(self, predictions: np.ndarray, samples: Sequence[Sample]) -> Review:
        """What the report and the end of a run show of an evaluation."""
        return Review()

    def answers(self, engine: Engine, samples: Sequence[Sample]) -> list[dict[str, Any]]:
        """For a head that generates no text: the fields, `prediction` among them, that each sample's record gains."""
        raise UserError(f"Task {self.name} does not define answers(), so it cannot predict.")

    def show(self, sample: Sample, classes: list[str]) -> Shown:
        """Plain text has no prompt, so its opening serves as one."""
        trained = np.append(self.schema.target_mask(sample), False)
        start = int(trained.argmax())
        if trained[1:-1].all():
            start = max(min(len(sample) // 2, OPENING_TOKENS), 1)
        end = start + int(trained[start:].argmin())
        return Shown(sample.input_ids[:start].tolist(), sample.input_ids[start:end].tolist())
