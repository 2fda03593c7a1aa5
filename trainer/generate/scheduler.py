"""Continuous batching: waiting requests take the slots of finished ones."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from trainer.generate import choose
from trainer.generate.decoder import Decoder
from trainer.generate.plan import get_prompt_key
from trainer.generate.sampler import Request
from trainer.generate.sequence import ActiveSequence, Completions

REFILL_FRACTION = 0.25  # of the slots must be free, since a prefill takes as long as several decoding steps
LENGTH_SLACK = 256  # tokens; attending over this many unused columns costs less than a batch of its own


def get_total_length(request: Request) -> int:
    return len(request.prompt) + request.max_tokens


def select_similar_lengths(requests: Sequence[Request], indices: Sequence[int]) -> list[int]:
    """Returns those of `indices` that fill about half of the longest one's slot, or more."""
    capacity = max(get_total_length(requests[index]) for index in indices)
    return [index for index in indices if get_total_length(requests[index]) + LENGTH_SLACK >= capacity / 2]


def run_requests(decoder: Decoder, completions: Completions, indices: Sequence[int], prefill_tokens: int) -> None:
    """Completes the requests at `indices`. The host synchronizes once for each prefill and each decoding step."""
    requests = completions.requests
    waiting = deque(sorted(indices, key=lambda index: get_prompt_key(requests[index])))  # shared prefixes are adjacent
    active: dict[int, ActiveSequence] = {}  # by slot
    while waiting or active:
        free_count = decoder.slot_count - len(active)
        if waiting and free_count >= min(len(waiting), REFILL_FRACTION * decoder.slot_count):
            slots = [slot for slot in range(decoder.slot_count) if slot not in active][: len(waiting)]
            sequences = [completions.start(waiting.popleft()) for _ in slots]
            prefilled = decoder.prefill([sequence.request for sequence in sequences], slots, prefill_tokens)
            for sequence, position in zip(sequences, prefilled.next_positions, strict=True):
                sequence.first_position = position
            logits = choose.compute_next_logits(decoder.network, prefilled.features)
            choices = choose.choose_tokens(logits, completions.stack_noise(sequences))
            finished = completions.extend(sequences, choices)
            active |= {slot: sequences[row] for row, slot in enumerate(slots) if row not in finished}
        else:
            rows = _compact(decoder, active)
            inputs = np.array([(0, 0, 0) if row is None else row.get_step_inputs() for row in rows]).T.copy()
            for slot in completions.extend(rows, decoder.step(inputs, completions.stack_noise(rows))):
                del active[slot]


def _compact(decoder: Decoder, active: dict[int, ActiveSequence]) -> list[ActiveSequence | None]:
    """Moves sequences down into the rows of the next step, and returns each row's sequence, or None if it is idle."""
    row_count = decoder.get_row_count(len(active))
    if sources := [slot for slot in active if slot >= row_count]:
        destinations = [slot for slot in range(row_count) if slot not in active][: len(sources)]
        decoder.move(sources, destinations)
        active |= {destination: active.pop(source) for source, destination in zip(sources, destinations, strict=True)}
    return [active.get(slot) for slot in range(row_count)]
