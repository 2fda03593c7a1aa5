"""Trains an adapter to emit its base model's stop token, since PEFT never reads an adapter's generation config."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel

from trainer.batch import IGNORED, Sample
from trainer.data.render.tokenizer import model_path
from trainer.recipe import ModelConfig


def load_base_stop_tokens(base: ModelConfig, config: PretrainedConfig, model: PreTrainedModel | None) -> list[int]:
    """Returns the ids at which `generate` stops by default: for `model` if it is given, and otherwise for `base`."""
    if model is not None:
        generation_config = getattr(model, "generation_config", None)
    else:
        try:
            generation_config = GenerationConfig.from_pretrained(model_path(base), revision=base.revision)
        except OSError:  # no generation_config.json
            generation_config = GenerationConfig.from_model_config(config)
    stop_tokens = getattr(generation_config, "eos_token_id", None)
    return [] if stop_tokens is None else np.atleast_1d(stop_tokens).tolist()


def append_base_stop_token(
    sample: Sample, turn_stop_tokens: Collection[int], base_stop_tokens: Sequence[int], max_length: int
) -> Sample:
    """Replaces what follows the last target with the base's stop token, if the last turn ends on another token.

    The new target gets the last target's extras. A sample without room for it within `max_length` is unchanged.
    """
    target_positions = np.flatnonzero(sample.labels != IGNORED)
    targets = sample.labels[target_positions]
    trained_stops = targets[np.isin(targets, list(turn_stop_tokens))]
    length = int(target_positions[-1]) + 1
    if not len(trained_stops) or trained_stops[-1] in base_stop_tokens or length >= max_length:
        return sample
    prefix = sample.take(slice(length))
    token_extras = {name: np.append(values, values[-1]) for name, values in prefix.token_extras.items()}
    return replace(
        prefix,
        input_ids=np.append(prefix.input_ids, base_stop_tokens[0]),
        labels=np.append(prefix.labels, base_stop_tokens[0]),
        extras={**prefix.extras, **token_extras},
    )
