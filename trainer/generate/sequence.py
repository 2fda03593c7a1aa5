"""The host's record of the completions that are being generated."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from trainer.generate import choose
from trainer.generate.sampler import Answer, Request

# Gets each of this rank's new tokens with its request's index, and whether it is the completion's last.
Watcher = Callable[[int, int, bool], None]


@dataclass
class ActiveSequence:
    index: int
    request: Request
    generator: np.random.Generator
    noise: np.ndarray | None = None  # for its next token; None if it is greedy
    first_position: int = 0  # of its first generated token
    tokens: list[int] = field(default_factory=list)
    entropy: float = 0.0

    def get_step_inputs(self) -> tuple[int, int, int]:
        """Returns its last token, that token's position, and the number of tokens before it."""
        offset = len(self.tokens) - 1
        return self.tokens[-1], self.first_position + offset, len(self.request.prompt) + offset


@dataclass
class Completions:
    """Rows of a pass are given as a sequence each, or as None where a row's result is ignored."""

    requests: Sequence[Request]
    stops: Collection[int]
    vocabulary_size: int
    watch: Watcher | None
    answers: dict[int, Answer] = field(default_factory=dict)

    def start(self, index: int) -> ActiveSequence:
        sequence = ActiveSequence(index, self.requests[index], choose.generator(self.requests[index].seed))
        self._draw_noise(sequence)
        return sequence

    def stack_noise(self, rows: Sequence[ActiveSequence | None]) -> np.ndarray | None:
        """Returns the rows' noise for `choose.choose_tokens`, or None if all are greedy."""
        noise = [row.noise if row else None for row in rows]
        if all(values is None for values in noise):
            return None
        greedy = np.zeros(choose.get_noise_width(self.vocabulary_size), np.float32)
        return np.stack([greedy if values is None else values for values in noise])

    def extend(self, rows: Sequence[ActiveSequence | None], choices: Tensor) -> set[int]:
        """Appends each row's token from `choose.choose_tokens`, and returns the rows that have finished."""
        for sequence in filter(None, rows):  # before the synchronization, while the device is busy
            self._draw_noise(sequence)
        finished = set()
        for row, (sequence, value, entropy) in enumerate(zip(rows, *choices.tolist(), strict=True)):
            if sequence is None:
                continue
            token = int(value)
            sequence.tokens.append(token)
            sequence.entropy += entropy
            if token in self.stops or len(sequence.tokens) == sequence.request.max_tokens:
                finished.add(row)
                self.answers[sequence.index] = Answer(np.array(sequence.tokens), token in self.stops, sequence.entropy)
            if self.watch:
                self.watch(sequence.index, token, row in finished)
        return finished

    def _draw_noise(self, sequence: ActiveSequence) -> None:
        if temperature := sequence.request.temperature:
            sequence.noise = choose.draw_noise(sequence.generator, temperature, self.vocabulary_size)
