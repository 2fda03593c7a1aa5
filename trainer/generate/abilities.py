"""Checks each short cut of generation against the model's own forward pass over a whole text."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, CacheLayerMixin

from trainer.generate.plan import Abilities
from trainer.generate.rows import Rows
from trainer.model import probe
from trainer.model.network import Network

LENGTH = 12
PREFIX = 4
PADDING = 3
STATES = ("conv_states", "recurrent_states")


def find_abilities(findings: probe.Findings) -> Abilities:
    """All ranks call this, without gradients and inside the network's `whole` and `as_stock`."""
    network = findings.network
    long, other = (sample.input_ids for sample in probe.samples(network, [LENGTH - PREFIX] * 2, PREFIX))
    short = other[:-PADDING]
    alone = [network.logits(Rows(network, LENGTH, cached=False).read([text])) for text in (long, other, short)]
    even = _Trial(network, [long, other], torch.cat(alone[:2]))
    uneven = _Trial(network, [long, short], torch.cat(alone[::2]))

    cache = even.cache(prefix=0)
    if cache is None:
        return Abilities()
    attends = [layer for layer in cache.layers if isinstance(layer, CacheLayerMixin) and layer.get_seq_length()]
    key_bytes = sum(states[0].nbytes for layer in attends for states in (layer.keys, layer.values))
    state_bytes = sum(state[0].nbytes for name in STATES for state in _states(cache, name))
    windows = [getattr(layer, "sliding_window", math.inf) for layer in attends]
    windows.append(getattr(network.config, "attention_chunk_size", None) or math.inf)

    pads = not findings.alone and uneven.cache(prefix=0) is not None
    # A window or a recurrence would count the padding. No short text shows that, in half precision least of all.
    gaps = pads and network.packed and not state_bytes and uneven.cache(PREFIX) is not None
    return Abilities(
        caches=True,
        continues=gaps or (even.cache(PREFIX) is not None and _reads_states(network, long)),
        pads=pads,
        gaps_within=min(windows) if gaps else 0,
        token_bytes=key_bytes / min(LENGTH, *windows),
        state_bytes=state_bytes,
    )


@dataclass(frozen=True)
class _Trial:
    network: Network
    texts: list[np.ndarray]
    expected: Tensor  # [texts, vocabulary] the logits that each gives alone

    def cache(self, prefix: int) -> Cache | None:
        """What reading the texts as generation does leaves behind, if that ends on the expected logits."""
        rows = Rows(self.network, LENGTH)
        order = [1, 0, 0]
        try:
            if prefix:
                rows.read([self.texts[0][:prefix]])
            rows.select([0, 0])
            rows.read([text[prefix:-2] for text in self.texts])
            rows.select(order)
            rows.read([self.texts[index][-2:-1] for index in order])
            found = self.network.logits(rows.read([self.texts[index][-1:] for index in order])).float()
        except torch.OutOfMemoryError:
            raise
        except Exception:  # any model can arrive here
            return None
        return rows.cache if probe.is_close(self.network, found, self.expected[order].float()) else None


def _reads_states(network: Network, text: np.ndarray) -> bool:
    """Whether several new tokens go on from the cached states. A state can matter less than rounding; NaN cannot."""
    for name in STATES:
        rows = Rows(network, len(text))
        rows.read([text[:PREFIX]])
        poisoned = [state.fill_(math.nan) for state in _states(rows.cache, name)]
        if poisoned and not rows.read([text[PREFIX : PREFIX + 2]]).isnan().any():
            return False
    return True


def _states(cache: Cache, name: str) -> Iterator[Tensor]:
    for layer in cache.layers:
        states = getattr(layer, name, None)
        for state in states.values() if isinstance(states, dict) else [states]:
            if state is not None:
                yield state
