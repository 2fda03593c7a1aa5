"""Classification: each text has one class or, if the data gives lists, any number of them."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from trainer.batch import Sample
from trainer.data.prepare import Data
from trainer.data.store.tally import listing
from trainer.engine.engine import Engine
from trainer.engine.loss import TokenLoss, cross_entropy
from trainer.recipe import Recipe, require
from trainer.tasks.class_scores import ClassScores
from trainer.tasks.classifier import Classifier, copies_of, output_layer, task_name
from trainer.tasks.label_schemas import Classes, classes_of
from trainer.tasks.review import Review
from trainer.tasks.task import Shown

SEVERAL = "multi_label_classification"
DECIMALS = 6  # of a probability that `predict` writes
MAX_STORED_LOGITS = 256  # for each evaluation sample with a single label; past that, only the top index is stored
MAX_LISTED_CLASSES = 20  # in a remark


def _balancing(frequencies: np.ndarray, several: bool) -> Tensor:
    """Weights that make the classes count alike or, with several labels, the texts with and without each."""
    seen = np.where(frequencies > 0, frequencies, 1.0)
    return torch.from_numpy(np.maximum((1 - seen) / seen, 1.0) if several else 1 / seen)


class Classify(Classifier):
    name = "classify"
    schema = Classes()
    problem_type = "single_label_classification"
    placeholders = {"classes": ()}  # noqa: RUF012
    metric_names: tuple[str, ...] = ("accuracy", "macro_f1")

    def __init__(self, recipe: Recipe, adapters: bool = False) -> None:
        super().__init__(recipe, adapters)
        self._frequencies: np.ndarray | None = None  # [classes] the share of the training data that has each
        self._balance: Tensor | None = None  # [classes] the weight of having each

    @property
    def several(self) -> bool:
        """Whether a text can have several classes."""
        return self.problem_type == SEVERAL

    def adapt(self, config: PretrainedConfig, data: Data | None) -> None:
        if data is None or not data.train:
            require(task_name(config) == self.name, f"{config.name_or_path} is no classifier. Train it first.")
            self.name_outputs(config, [config.id2label[number] for number in range(config.num_labels)])
            several = config.problem_type == SEVERAL
            if self.recipe.classify.balance and getattr(config, "class_weights", None):
                self._balance = torch.tensor(config.class_weights, dtype=torch.float64)
        else:
            self.name_outputs(config, data.classes)
            several = "classes" in data.train[0].extras
            if several or self.recipe.classify.balance:
                self._frequencies = self._count(data)
                self._balance = _balancing(self._frequencies, several) if self.recipe.classify.balance else None
        if several:
            self.problem_type = SEVERAL
            self.metric_names = ("accuracy", "macro_f1", "micro_f1")
        elif len(self.classes) > MAX_STORED_LOGITS:
            self.prediction_width = 1

    def prepare_model(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, classes: list[str]) -> None:
        super().prepare_model(model, tokenizer, classes)
        if self._balance is not None:  # so that the export's loss can be compared with the run's
            model.config.class_weights = self._balance.tolist()
        elif hasattr(model.config, "class_weights"):
            del model.config.class_weights

    def predict(self, logits: Tensor, targets: Tensor) -> Tensor:
        return logits.argmax(dim=1) if self.prediction_width == 1 else logits

    def _count(self, data: Data) -> np.ndarray:
        counts = np.zeros(len(self.classes))
        total = 0.0
        for index in range(len(data.train)):
            sample = data.train[index]
            counts[list(classes_of(sample))] += sample.weight
            total += sample.weight
        return counts / total

    @torch.no_grad()
    def initialise(self, model: PreTrainedModel) -> None:
        """Each of several classes starts at its frequency, or else the early steps would only learn to say no."""
        if self.new_head and self.several and not self.recipe.classify.balance:
            _, layer = output_layer(model)
            if layer.bias is not None:
                layer.bias.copy_(torch.tensor(self._frequencies).logit(eps=1e-6))

    def start(self, engine: Engine, groups: Iterable[Sequence[Sample]]) -> None:
        if self.several and self._balance is not None:  # a copy in each call of the loss would make the host wait
            self._balance = self._balance.to(engine.mesh.device)

    @property
    def token_loss(self) -> TokenLoss:  # type: ignore[override]
        """A property, since a loss names the extras that it reads, and the two differ in them."""
        return self._binary_cross_entropy if self.several else cross_entropy

    def _binary_cross_entropy(self, logits: Tensor, targets: Tensor, classes: Tensor) -> Tensor:
        """`classes` is [n, most]: each text's class numbers, then -100."""
        present = (classes[:, :, None] == torch.arange(logits.shape[1], device=logits.device)).any(dim=1)
        pos_weight = None if self._balance is None else self._balance.to(logits)
        losses = binary_cross_entropy_with_logits(logits, present.float(), pos_weight=pos_weight, reduction="none")
        return losses.mean(dim=1)

    def target_weights(self, samples: Sequence[Sample]) -> np.ndarray:
        weights = copies_of(samples)
        if self._balance is not None and not self.several:
            weights = weights * self._balance.numpy()[[sample.labels[0] for sample in samples]]
        return weights / weights.sum()

    def _select_classes(self, predictions: np.ndarray) -> list[frozenset[int]]:
        """`predictions` are [samples, classes] logits, or the [samples, 1] indices that `predict` returns."""
        if self.several:
            return [frozenset(np.flatnonzero(row > 0).tolist()) for row in predictions]
        indices = predictions[:, 0].astype(int) if predictions.shape[1] == 1 else predictions.argmax(axis=1)
        return [frozenset([index]) for index in indices.tolist()]

    def _scores(self, predictions: np.ndarray, samples: Sequence[Sample]) -> ClassScores:
        true = [frozenset(classes_of(sample)) for sample in samples]
        return ClassScores(self.classes, true, self._select_classes(predictions), copies_of(samples))

    def metrics(self, predictions: np.ndarray, samples: Sequence[Sample]) -> dict[str, float]:
        metrics = self._scores(predictions, samples).metrics()
        return {name: metrics[name] for name in self.metric_names}

    def sample_metrics(self, predictions: np.ndarray, samples: Sequence[Sample]) -> dict[str, np.ndarray]:
        return {"accuracy": self._scores(predictions, samples).right.astype(float)}

    def review(self, predictions: np.ndarray, samples: Sequence[Sample]) -> Review:
        scores = self._scores(predictions, samples)
        mistakes = scores.count_mistakes()
        tables = [table for table in (scores.most_confused(mistakes), scores.by_class()) if table.rows]
        missing = scores.never_predicted()
        present = [f"{name} ({count:,g})" for name, count in missing.items() if count]
        absent = [name for name, count in missing.items() if not count]
        remarks = []
        if present:
            cure = "Train longer" if self.recipe.classify.balance else "Set classify.balance true, train longer"
            remarks.append(
                f"Never predicted, though evaluation records have the class: {listing(present, MAX_LISTED_CLASSES)}. "
                f"{cure}, or add training records."
            )
        if absent:
            untested = listing(absent, MAX_LISTED_CLASSES)
            remarks.append(f"Never predicted, and in no evaluation record, so untested: {untested}.")
        return Review(tables, scores.confusion_plot(mistakes), remarks)

    def answers(self, engine: Engine, samples: Sequence[Sample]) -> list[dict[str, Any]]:
        logits = self.logits(engine, samples)
        probabilities = logits.sigmoid() if self.several else logits.softmax(dim=1)
        ranking = logits.argsort(dim=1, descending=True, stable=True)
        ranked_names = np.array(self.classes, object)[ranking.numpy()].tolist()
        ranked_probabilities = probabilities.gather(1, ranking).round(decimals=DECIMALS).tolist()
        counts = map(len, self._select_classes(logits.numpy()))
        return [
            {
                "prediction": names[:count] if self.several else names[0],
                "probabilities": dict(zip(names, values, strict=True)),
            }
            for names, values, count in zip(ranked_names, ranked_probabilities, counts, strict=True)
        ]

    def show(self, sample: Sample, classes: list[str]) -> Shown:
        return Shown(sample.input_ids.tolist(), [], self.schema.label(sample, classes))
