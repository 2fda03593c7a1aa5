"""What tasks that train on the model's own answers share. Their data is prompts."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trainer.batch import IGNORED, Sample
from trainer.generate.sampler import Answer, Request
from trainer.recipe import Recipe, require

TEMPERATURE = 1.0


def temperature(recipe: Recipe) -> float:
    chosen = recipe.generate.temperature
    require(chosen != 0, "generate.temperature is 0, and training needs answers that differ. Leave it unset.")
    return chosen or TEMPERATURE


def requests(recipe: Recipe, prompts: Sequence[Sample], step: int, answers: int) -> list[Request]:
    """An answer's randomness comes from the seed, the step, its prompt's place in it and its own number."""
    return [
        Request(
            prompt=prompt.input_ids[:-1],
            max_tokens=recipe.generate.max_tokens,
            temperature=temperature(recipe),
            seed=(recipe.seed, step, place, number),
            pictures=prompt.pictures,
        )
        for place, prompt in enumerate(prompts)
        for number in range(answers)
    ]


def answered(prompt: Sample, tokens: np.ndarray, **extras: float) -> Sample:
    """The very ids that were sampled, as targets. Text would not always tokenize back to them."""
    ids = prompt.input_ids[:-1]  # without the stop token that stands in for an answer
    return replace(
        prompt,
        input_ids=np.concatenate([ids, tokens]),
        labels=np.concatenate([np.full(len(ids), IGNORED), tokens]),
        extras={"weight": prompt.weight, **extras},
    )


def at_full_length(recipe: Recipe, prompts: Sequence[Sample], answers: int) -> list[Sample]:
    """The most work that the answers can be: all cut off, and no two alike."""
    length = recipe.generate.max_tokens
    return [answered(prompt, np.full(length, number)) for prompt in prompts for number in range(answers)]


def answer_metrics(answers: Sequence[Answer]) -> dict[str, float]:
    tokens = sum(len(answer.tokens) for answer in answers)
    return {
        "answer_length": tokens / len(answers),
        "cut_off": sum(not answer.stopped for answer in answers) / len(answers),
        "entropy": sum(answer.entropy for answer in answers) / max(tokens, 1),
    }
