"""What a model predicts from its body's hidden states: the next token, or a class for the whole sample."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from trainer.batch import IGNORED, Batch


class Head:
    """A language model's: each position predicts the next label."""

    name = "tokens"  # as checkpoints record it
    auto_class = "AutoModelForCausalLM"
    peft_task = "CAUSAL_LM"
    pipeline = "text-generation"
    predicts_next = True  # so it can generate, and samples can share a prefix
    token_inputs: tuple[str, ...] = ()  # the extras that go to a model which takes them

    def configure(self, config: PretrainedConfig, classes: Sequence[str]) -> None:
        """Shapes the head in a config, before the model is built."""

    def starts_fresh(self, model: PreTrainedModel, parameter: str) -> bool:
        """Whether a parameter may be missing from the weight files."""
        return False

    def modules_to_save(self, model: PreTrainedModel) -> list[str]:
        """The modules that train whole beside adapters."""
        return []

    def width(self, config: PretrainedConfig) -> int:
        """The logits of one target."""
        return config.vocab_size

    def probe_labels(self, input_ids: np.ndarray) -> np.ndarray:
        return input_ids.copy()

    def reads_every_position(self, config: PretrainedConfig) -> bool:
        return False

    def features(
        self, config: PretrainedConfig, batch: Batch, hidden: Tensor, sum_shards: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """[positions, width] hidden states to the [targets, width] that the head reads."""
        return hidden.index_select(0, batch.targets.positions)

    def body_output(self, body: nn.Module, features: Tensor) -> dict[str, Any]:
        """The fields of a body's output from which the model's own code makes one row of logits for each target."""
        return {"last_hidden_state": features[None]}

    def target_logits(self, batch: Batch, logits: Tensor) -> Tensor:
        """The targets' rows, out of all that the whole model gave for a batch."""
        return logits.index_select(0, batch.targets.positions)

    def aligned(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The stock model's logits for one sample, and the sample's labels, row for row."""
        return logits[0, :-1], labels[1:]


class ClassHead(Head):
    """A classifier's: the first position stands for the sample, and its label is the class."""

    name = "class"
    auto_class = "AutoModelForSequenceClassification"
    peft_task = "SEQ_CLS"
    pipeline = "text-classification"
    predicts_next = False
    token_inputs = ("token_type_ids",)

    def configure(self, config: PretrainedConfig, classes: Sequence[str]) -> None:
        config.id2label = dict(enumerate(classes))
        config.label2id = {name: index for index, name in enumerate(classes)}

    def starts_fresh(self, model: PreTrainedModel, parameter: str) -> bool:
        return "pooler" in parameter or not parameter.startswith(f"{model.base_model_prefix}.")

    def modules_to_save(self, model: PreTrainedModel) -> list[str]:
        outside = {name: child for name, child in model.named_children() if child is not model.base_model}
        names = [name for name, child in outside.items() if list(child.parameters())]
        if getattr(model.base_model, "pooler", None) is not None:
            names.append("pooler")
        return names

    def width(self, config: PretrainedConfig) -> int:
        return config.num_labels

    def probe_labels(self, input_ids: np.ndarray) -> np.ndarray:
        labels = np.full_like(input_ids, IGNORED)
        labels[0] = 0
        return labels

    def reads_every_position(self, config: PretrainedConfig) -> bool:
        return getattr(config, "classifier_pooling", None) == "mean"

    def features(
        self, config: PretrainedConfig, batch: Batch, hidden: Tensor, sum_shards: Callable[[Tensor], Tensor]
    ) -> Tensor:
        if not self.reads_every_position(config):
            return super().features(config, batch, hidden, sum_shards)
        # The last column counts a sample's tokens, and the first row takes the padding.
        counted = torch.cat([hidden, torch.ones_like(hidden[:, :1])], dim=1).float()
        sums = counted.new_zeros(len(batch.weights) + 1, counted.shape[1])
        sums = sum_shards(sums.index_add(0, batch.owners.flatten() + 1, counted))
        totals, counts = sums[batch.targets.samples + 1].split([hidden.shape[1], 1], dim=1)
        return (totals / counts).to(hidden.dtype)

    def body_output(self, body: nn.Module, features: Tensor) -> dict[str, Any]:
        output = {"last_hidden_state": features[:, None]}
        pooler = getattr(body, "pooler", None)
        if pooler is not None:
            output["pooler_output"] = pooler(features[:, None])
        return output

    def target_logits(self, batch: Batch, logits: Tensor) -> Tensor:
        return logits.index_select(0, batch.targets.samples)

    def aligned(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return logits, labels[:1]


def head_of(model: PreTrainedModel) -> Head:
    """The head that a ready model has."""
    if any(kind.__name__.endswith("ForSequenceClassification") for kind in type(model).__mro__):
        return ClassHead()
    return Head()
