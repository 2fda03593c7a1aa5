"""What the tasks that judge a whole text share: the head, and how its outputs are read."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from trainer.batch import Sample
from trainer.engine.engine import Engine
from trainer.model.heads import ClassHead
from trainer.model.network import unwrapped
from trainer.recipe import Recipe
from trainer.tasks.task import Task


def task_name(config: PretrainedConfig) -> str | None:
    """The task that a trained model does, if it judges whole texts."""
    if not any(name.endswith("ForSequenceClassification") for name in config.architectures or ()):
        return None
    one_number = config.num_labels == 1 and config.problem_type != "multi_label_classification"
    return "regress" if one_number else "classify"


def output_layer(model: PreTrainedModel) -> tuple[str, nn.Linear]:
    """The linear layer that gives the logits, and its name. With adapters, the copy that trains."""
    body = set(unwrapped(model).base_model.modules())
    layers = [
        (name, module)
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and module not in body and module.out_features == model.config.num_labels
    ]
    return layers[-1]


class Classifier(Task):
    """A sample has one target, at its first position."""

    head = ClassHead()
    lr = 5e-5
    betas = (0.9, 0.98)  # gradients shrink fast, and a long memory of the early ones would damp the later steps
    epochs = 3
    cuts_samples = False

    problem_type: str  # tells transformers which loss and which function of the logits apply
    placeholders: Mapping[str, Any]  # extras that the loss reads, for a text without a label

    def __init__(self, recipe: Recipe, adapters: bool = False) -> None:
        super().__init__(recipe, adapters)
        self.classes: list[str] = []  # the name of each logit
        self.new_head = False

    def name_outputs(self, config: PretrainedConfig, classes: list[str]) -> None:
        self.classes = classes
        self.prediction_width = len(classes)
        self.new_head = task_name(config) is None or config.num_labels != len(classes)

    def prepare_model(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, classes: list[str]) -> None:
        self.head.configure(model.config, self.classes)
        model.config.problem_type = self.problem_type
        if getattr(model.config, "pad_token_id", None) is None:  # a decoder finds a row's last token by it
            pad = tokenizer.pad_token_id
            model.config.pad_token_id = tokenizer.eos_token_id if pad is None else pad

    def predict(self, logits: Tensor, targets: Tensor) -> Tensor:
        return logits

    def logits(self, engine: Engine, samples: Sequence[Sample]) -> Tensor:
        """[samples, classes], whatever labels the samples have."""
        unlabelled = [
            Sample(sample.input_ids, self.head.probe_labels(sample.input_ids), {**sample.extras, **self.placeholders})
            for sample in samples
        ]
        objective = engine.objective  # its `predict` may reduce the logits to what the metrics need
        engine.objective = replace(objective, predict=lambda logits, _: logits, prediction_width=len(self.classes))
        try:
            return engine.score(unlabelled).predictions
        finally:
            engine.objective = objective


def copies_of(samples: Sequence[Sample]) -> np.ndarray:
    return np.array([sample.weight for sample in samples])
