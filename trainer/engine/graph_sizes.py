"""Chooses the token counts for which CUDA graphs are captured. Arithmetic on lengths."""

from collections import Counter
from collections.abc import Iterable
from itertools import pairwise

ALIGNMENT = 32  # tokens
MAX_PADDING_RATIO = 0.05  # of the sampled micro-batches' tokens
MAX_SIZE_RATIO = 1.5  # between neighbouring sizes, which bounds the padding of a micro-batch that was not sampled


def align_size(token_count: int) -> int:
    return token_count + -token_count % ALIGNMENT


def choose_graph_sizes(token_counts: Iterable[int], min_tokens: int | None, max_tokens: int) -> tuple[int, ...]:
    """Returns few sizes, in ascending order, to which the sampled `token_counts` pad within `MAX_PADDING_RATIO`.

    The sizes reach up to `max_tokens` and, if it is given, down to `min_tokens`.
    """
    token_counts = list(token_counts)
    usage = Counter(map(align_size, token_counts))
    budget = (1 + MAX_PADDING_RATIO) * sum(token_counts) - sum(usage.elements())
    sizes = sorted({*usage, align_size(max_tokens)})
    while len(sizes) > 1:
        padding, size, larger = min((usage[size] * (larger - size), size, larger) for size, larger in pairwise(sizes))
        if padding > budget:
            break
        budget -= padding
        usage[larger] += usage.pop(size, 0)
        sizes.remove(size)
    lower_bound = min(sizes[0], min_tokens or sizes[0])
    chosen = [sizes.pop()]
    while sizes or chosen[-1] > MAX_SIZE_RATIO * lower_bound:
        filler = min(align_size(int(chosen[-1] / MAX_SIZE_RATIO)), chosen[-1] - ALIGNMENT)
        if sizes and sizes[-1] >= filler:
            filler = sizes.pop()
        if filler <= 0:
            break
        chosen.append(filler)
    return tuple(reversed(chosen))
