"""What the trainer asks of whatever generates its answers. An inference server could stand behind this."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from trainer.batch import Picture


@dataclass(frozen=True)
class Request:
    prompt: np.ndarray  # token ids
    max_tokens: int
    temperature: float = 0.0  # 0 is greedy
    seed: tuple[int, ...] = ()  # with the model, the only thing that the answer's randomness depends on
    pictures: tuple[Picture, ...] = ()


@dataclass(frozen=True)
class Answer:
    tokens: np.ndarray  # with the stop token, if it came
    stopped: bool  # or else it was cut off
    entropy: float = 0.0  # in nats, summed over the distributions that the tokens were drawn from


class Sampler(Protocol):
    def __call__(self, requests: Sequence[Request]) -> list[Answer]:
        """From the model's present weights. All ranks ask alike, and all get every answer."""
        ...
