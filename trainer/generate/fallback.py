"""Generates in padded batches through transformers' cache, for models and lengths that cannot run packed."""

from collections.abc import Callable

from torch import Tensor

from trainer.batch import Picture
from trainer.generate import choose
from trainer.generate.plan import Group
from trainer.generate.rows import Rows
from trainer.generate.sampler import Request
from trainer.generate.sequence import Completions
from trainer.model.network import Network


def run_group(
    network: Network, completions: Completions, group: Group, cached: bool, before_pass: Callable[[], object]
) -> None:
    """Completes the requests of `group`. Unless `cached`, each pass reads the whole texts again."""
    sequences = list(map(completions.start, group.indices))
    requests = [sequence.request for sequence in sequences]
    lengths = [len(request.prompt) for request in requests]
    capacity = max(lengths) + max(request.max_tokens for request in requests)
    column = max(lengths) if group.padded else min(lengths)
    rows = Rows(network, capacity, cached, before_pass)
    features = _read_prompts(rows, requests, group.prefix, column)
    while True:
        generating = [row for row, sequence in enumerate(sequences) if len(sequence.request.prompt) <= column]
        finished = set()
        if chosen := [sequences[row] for row in generating]:
            logits = choose.compute_next_logits(network, features[generating])
            choices = choose.choose_tokens(logits, completions.stack_noise(chosen))
            finished = {generating[index] for index in completions.extend(chosen, choices)}
        if len(finished) == len(sequences):
            return
        kept = _close_gaps(len(sequences), finished)
        rows.select(kept)
        sequences = [sequences[row] for row in kept]
        features = rows.read([sequence.tokens[-1:] or [sequence.request.prompt[column]] for sequence in sequences])
        column += 1


def _read_prompts(rows: Rows, requests: list[Request], prefix: int, end: int) -> Tensor:
    """Reads the prefix once, and the rest of equal prompts once, up to `end`. Leaves a row for each prompt."""
    if prefix:
        rows.read([requests[0].prompt[:prefix]])
    places: dict[tuple[tuple[int, ...], tuple[Picture, ...]], int] = {}
    rests = [(tuple(request.prompt[prefix:end].tolist()), request.pictures) for request in requests]
    copies = [places.setdefault(rest, len(places)) for rest in rests]
    rows.select([0] * len(places))
    rows.pictures = [pictures for _, pictures in places]
    features = rows.read([ids for ids, _ in places])
    rows.select(copies)
    return features[copies]


def _close_gaps(count: int, finished: set[int]) -> list[int]:
    """The unfinished rows, in the order that moves the fewest: the last ones take the places of the finished."""
    left = count - len(finished)
    movers = (place for place in range(left, count) if place not in finished)
    return [next(movers) if place in finished else place for place in range(left)]
