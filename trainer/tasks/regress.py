"""Regression: a number for each text.

The model predicts in the label's own units from the first step, so an export needs no conversion. What standardised
labels would give comes from scaling the loss, the head's starting weights and the head's steps instead.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from trainer.batch import Sample
from trainer.data.prepare import Data
from trainer.engine.engine import Engine
from trainer.recipe import Recipe, require
from trainer.tasks.classifier import Classifier, copies_of, output_layer, task_name
from trainer.tasks.label_schemas import Values
from trainer.tasks.review import Review, Table
from trainer.tasks.task import Shown

BANDS = 5  # of the labels' range, in the report
BF16_SPREADS = 16  # this many standard deviations from 0, bf16's numbers are up to an eighth of one apart
FP16_SAFE = (1e-2, 1e3)  # sizes of label at which the head's weights and outputs are well inside fp16's range


def _power_of_ten(size: float) -> float:
    return 10.0 ** round(math.log10(size))


def _values(samples: Sequence[Sample]) -> np.ndarray:
    return np.array([sample.extras["value"] for sample in samples], float)


class Regress(Classifier):
    name = "regress"
    schema = Values()
    problem_type = "regression"
    placeholders = {"value": 0.0}  # noqa: RUF012
    metric_names = ("mae", "rmse", "r2", "pearson")

    def __init__(self, recipe: Recipe, adapters: bool = False) -> None:
        super().__init__(recipe, adapters)
        self._mean = 0.0
        self._unit = 1.0  # the power of ten nearest to the labels' standard deviation

    def adapt(self, config: PretrainedConfig, data: Data | None) -> None:
        self.name_outputs(config, ["value"])
        if data is None or not data.train:
            require(task_name(config) == self.name, f"{config.name_or_path} is no regressor. Train it first.")
            self._unit = getattr(config, "label_unit", 1.0)
            self.needs_fp32 = getattr(config, "label_needs_fp32", False)
            return
        samples = [data.train[index] for index in range(len(data.train))]
        values = _values(samples)
        copies = copies_of(samples)
        require(np.ptp(values) > 0, f"Every training label is {values[0]:g}, which leaves nothing to learn.")
        self._mean = float(np.average(values, weights=copies))
        spread = math.sqrt(np.average((values - self._mean) ** 2, weights=copies))
        self._unit = _power_of_ten(spread)
        fits_fp16 = FP16_SAFE[0] <= spread and np.abs(values).max() <= FP16_SAFE[1]
        self.needs_fp32 = abs(self._mean) > BF16_SPREADS * spread or not fits_fp16

    def _head_unit(self, has_bias: bool) -> float:
        """A decoder's head has no bias, so its weights must reach the mean too."""
        return self._unit if has_bias else _power_of_ten(math.hypot(self._mean, self._unit))

    @torch.no_grad()
    def initialise(self, model: PreTrainedModel) -> None:
        if self.new_head:
            _, layer = output_layer(model)
            layer.weight.mul_(self._head_unit(layer.bias is not None))
            if layer.bias is not None:
                layer.bias.fill_(self._mean)

    def units(self, model: PreTrainedModel) -> dict[str, float]:
        name, layer = output_layer(model)
        return {full: self._head_unit(layer.bias is not None) for full, _ in layer.named_parameters(name)}

    def prepare_model(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, classes: list[str]) -> None:
        super().prepare_model(model, tokenizer, classes)
        model.config.label_unit = self._unit  # so that the export's loss can be compared with the run's
        model.config.label_needs_fp32 = self.needs_fp32

    def token_loss(self, logits: Tensor, targets: Tensor, value: Tensor) -> Tensor:  # type: ignore[override]
        return ((logits[:, 0] - value) / self._unit).square()

    def metrics(self, predictions: np.ndarray, samples: Sequence[Sample]) -> dict[str, float]:
        true = _values(samples)
        copies = copies_of(samples)
        errors = predictions[:, 0] - true
        squared_error = np.average(errors**2, weights=copies)
        (true_variance, covariance), (_, predicted_variance) = np.cov(true, predictions[:, 0], aweights=copies, ddof=0)
        spreads = math.sqrt(true_variance * predicted_variance)
        return {
            "mae": float(np.average(np.abs(errors), weights=copies)),
            "rmse": math.sqrt(squared_error),
            "r2": float(1 - squared_error / true_variance) if np.ptp(true) else 0.0,
            "pearson": float(covariance / spreads) if np.ptp(true) and np.ptp(predictions) else 0.0,
        }

    def sample_metrics(self, predictions: np.ndarray, samples: Sequence[Sample]) -> dict[str, np.ndarray]:
        return {"mae": np.abs(predictions[:, 0] - _values(samples))}

    def review(self, predictions: np.ndarray, samples: Sequence[Sample]) -> Review:
        true = _values(samples)
        copies = copies_of(samples)
        bands = np.searchsorted(np.quantile(true, np.arange(1, BANDS) / BANDS), true)
        rows: list[list[str | int | float]] = []
        for band in np.unique(bands):
            inside = bands == band
            columns = (true[inside], predictions[inside, 0], np.abs(predictions[inside, 0] - true[inside]))
            means = [float(np.average(column, weights=copies[inside])) for column in columns]
            rows.append([f"{true[inside].min():,g} to {true[inside].max():,g}", int(inside.sum()), *means])
        table = Table("Errors by label", ["Labels", "Records", "Mean label", "Mean prediction", "Mean error"], rows)
        remarks = []
        if np.ptp(true) and self.metrics(predictions, samples)["r2"] <= 0:
            remarks.append("The model does no better than always predicting the mean. Train longer, or raise optim.lr.")
        return Review([table], remarks=remarks)

    def answers(self, engine: Engine, samples: Sequence[Sample]) -> list[dict[str, Any]]:
        values = self.logits(engine, samples)[:, 0].tolist()
        return [{"prediction": float(f"{value:.8g}")} for value in values]  # fp32 holds no more digits

    def show(self, sample: Sample, classes: list[str]) -> Shown:
        return Shown(sample.input_ids.tolist(), [], self.schema.label(sample, classes))
