"""From logits to the next tokens, on the device. Each request's randomness comes from its own host generator.

Gumbel-max picks a block of the vocabulary and then a token in it, which takes hundreds of random numbers where one
stage takes a vocabulary's worth. Inverting the cumulative sum would take one, but there the rounding that comes with
another batch moves thousands of borders, and changes completions.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from trainer.batch import on_device
from trainer.model.network import Network

BLOCK = 256  # tokens of the vocabulary
NEVER = -80.0  # a log-probability that is never drawn, and whose exponential is no slow subnormal number
CACHED_LOGITS = 2**18  # the CPU takes rows a few at a time, since touching new memory costs more than the arithmetic


def generator(seed: tuple[int, ...]) -> np.random.Generator:
    return np.random.default_rng([len(seed), *seed])  # NumPy would take (1,) and (1, 0) for the same seed


def get_noise_width(vocabulary_size: int) -> int:
    return 1 + math.ceil(vocabulary_size / BLOCK) + BLOCK


def draw_noise(source: np.random.Generator, temperature: float, vocabulary_size: int) -> np.ndarray:
    """Returns one row's inputs to `choose_tokens`: the temperature, then Gumbel noise for blocks and for tokens."""
    noise = np.empty(get_noise_width(vocabulary_size), np.float32)
    noise[0] = temperature
    noise[1:] = -np.log(source.standard_exponential(len(noise) - 1))
    return noise


def compute_next_logits(network: Network, features: Tensor) -> Tensor:
    logits = network.logits(features)
    if network.vision:  # in a completion this token would ask for features that no image gives
        logits[:, network.vision.processor.placeholder].fill_(-torch.inf)
    return logits


def choose_tokens(logits: Tensor, noise: Tensor | np.ndarray | None) -> Tensor:
    """Returns [2, rows] in float64: the tokens, and the entropies of the distributions that they were drawn from.

    `logits` is [rows, vocabulary]. A row is greedy, with an entropy of 0, without `noise` or at a temperature of 0.
    """
    greedy = logits.max(1).indices.double()  # on the CPU, faster than argmax
    greedy = torch.stack([greedy, torch.zeros_like(greedy)])
    if noise is None:
        return greedy
    noise = on_device(torch.as_tensor(noise), logits.device)
    row_count = max(CACHED_LOGITS // logits.shape[1], 1) if logits.is_cpu else len(logits)
    drawn = torch.cat(list(map(_draw_tokens, logits.split(row_count), noise.split(row_count))), dim=1)
    return torch.where(noise[:, 0] > 0, drawn, greedy)


def _draw_tokens(logits: Tensor, noise: Tensor) -> Tensor:
    row_count, vocabulary_size = logits.shape
    block_count = math.ceil(vocabulary_size / BLOCK)
    temperatures, block_noise, token_noise = noise.split([1, block_count, BLOCK], dim=1)
    scaled = logits.float() - logits.amax(1, keepdim=True)
    scaled = scaled.div_(torch.where(temperatures > 0, temperatures, 1.0)).clamp_(min=NEVER)
    if vocabulary_size % BLOCK:
        scaled = pad(scaled, (0, -vocabulary_size % BLOCK), value=NEVER)
    blocks = scaled.view(row_count, block_count, BLOCK)
    masses = blocks.exp()
    block_masses = masses.sum(2)
    block = (block_masses.log() + block_noise).argmax(1)
    within = blocks[torch.arange(row_count, device=logits.device), block]
    total = block_masses.sum(1)
    tokens = block * BLOCK + (within + token_noise).argmax(1)
    entropies = total.log() - masses.mul_(blocks).sum((1, 2)) / total
    return torch.stack([tokens.double(), entropies.double()])
