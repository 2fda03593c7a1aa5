"""Which requests run together, and how their prompts are read. Arithmetic on token ids, without a model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainer.batch import distinct_ids
from trainer.generate.sampler import Request

SHORTEST_PREFIX = 8  # tokens that are worth a pass of their own
LONG_PREFIX = 64  # tokens that may be worth batches of their own
USUAL_ANSWER = 64  # tokens


@dataclass(frozen=True)
class Abilities:
    """What a model's cache is right for."""

    caches: bool = False
    continues: bool = False  # several tokens at once can follow cached ones
    pads: bool = False  # padding before a text is harmless
    gaps_within: float = 0  # so is padding inside a text, in rows up to this long
    token_bytes: float = 0  # of cache
    state_bytes: float = 0  # of cache for a row, whatever its length


@dataclass(frozen=True)
class Limits:
    rows: int
    bytes: float
    ridge: int  # a pass takes as long as if it had this many more tokens, since it must read the weights
    activation_bytes: float  # for each token of a pass
    score_bytes: float  # for each pair of a query and a key
    logit_bytes: float  # for each row
    padded_length: float  # past this many columns, a row's positions depend on its neighbours or run out


@dataclass(frozen=True)
class Group:
    """Requests that run together."""

    indices: list[int]
    prefix: int  # tokens that all prompts begin with, which are read once
    # The rest of the prompts is read in one padded pass. If not, that pass ends with the shortest prompt, and the
    # longer ones are read on token by token while the others answer.
    padded: bool


def share_of_rank(requests: Sequence[Request], rank: int, ranks: int) -> list[int]:
    """Equal prompts stay on one rank, unless that leaves a rank idle."""
    sets = group_by_prompt(requests, range(len(requests)))
    if len(sets) < ranks:
        order = [index for same in sets for index in same]
        return order[len(order) * rank // ranks : len(order) * (rank + 1) // ranks]
    return [index for same in sets[rank::ranks] for index in same]


def plan_groups(requests: Sequence[Request], indices: Sequence[int], able: Abilities, limits: Limits) -> list[Group]:
    texts = [index for index in indices if not requests[index].pictures]
    seeing = [index for index in indices if requests[index].pictures]
    return _text_groups(requests, texts, able, limits) + _picture_groups(requests, seeing, able, limits)


def _picture_groups(requests: Sequence[Request], indices: list[int], able: Abilities, limits: Limits) -> list[Group]:
    """Each prompt is read whole in one pass, which a picture needs. Without padding, only equal ones run together."""
    sets = group_by_prompt(requests, indices)
    columns = max((len(requests[index].prompt) + requests[index].max_tokens for index in indices), default=0)
    if sets and able.pads and columns <= limits.padded_length:
        sets = [[index for same in sets for index in same]]
    unshared = replace(able, gaps_within=0)
    batches = (members for order in sets for members in _within_limits(requests, order, unshared, limits))
    return [Group(members, prefix=0, padded=True) for members in batches]


def _text_groups(requests: Sequence[Request], indices: list[int], able: Abilities, limits: Limits) -> list[Group]:
    families = _families(requests, indices, limits.ridge) if able.continues else [list(indices)]
    groups = []
    for family in filter(None, families):
        order = [index for same in group_by_prompt(requests, family) for index in same]
        for members in _within_limits(requests, order, able, limits):
            groups.append(_group(requests, members, able, limits))
    return groups


def get_prompt_key(request: Request) -> bytes:
    return np.asarray(distinct_ids(request.prompt, request.pictures), np.int64).tobytes()


def group_by_prompt(requests: Sequence[Request], indices: Sequence[int]) -> list[list[int]]:
    """The requests of each prompt, from the longest prompt to the shortest."""
    sets: dict[bytes, list[int]] = {}
    for index in indices:
        sets.setdefault(get_prompt_key(requests[index]), []).append(index)
    return [sets[key] for key in sorted(sets, key=len, reverse=True)]


def _common(prompts: Sequence[np.ndarray]) -> int:
    """The tokens that all begin with. Each keeps at least its last to itself."""
    length = min(map(len, prompts)) - 1
    for prompt in prompts[1:]:
        differs = np.flatnonzero(prompt[:length] != prompts[0][:length])
        length = int(differs[0]) if len(differs) else length
    return length


def _families(requests: Sequence[Request], indices: Sequence[int], ridge: int) -> list[list[int]]:
    """Sets of requests whose own long prefix saves more than answering them apart costs; and last, all others."""
    if not indices:
        return []
    sets = sorted(group_by_prompt(requests, indices), key=lambda same: get_prompt_key(requests[same[0]]))
    prompts = [requests[same[0]].prompt for same in sets]
    by_all = _common(prompts)
    borders = [n for n in range(1, len(sets)) if _common(prompts[n - 1 : n + 1]) < by_all + LONG_PREFIX]
    families = []
    others = []
    for start, end in zip([0, *borders], [*borders, len(sets)], strict=True):
        members = [index for same in sets[start:end] for index in same]
        saved = (end - start - 1) * (_common(prompts[start:end]) - by_all)
        if saved > ridge * min(requests[members[0]].max_tokens, USUAL_ANSWER):
            families.append(members)
        else:
            others += members
    return [*families, others]


def _within_limits(
    requests: Sequence[Request], order: list[int], able: Abilities, limits: Limits
) -> Iterator[list[int]]:
    """`order` starts with the longest prompt. One request always runs, whatever it needs."""
    prefix = _common([requests[index].prompt for index in order]) if able.gaps_within == np.inf else 0
    answer = max(requests[index].max_tokens for index in order)
    while order:
        prompt = len(requests[order[0]].prompt)
        read = prompt - prefix if able.caches else prompt + answer
        cache = (prompt + answer) * able.token_bytes + 2 * able.state_bytes
        work = read * (limits.activation_bytes + (prompt + answer) * limits.score_bytes) + limits.logit_bytes
        most = max(min(int(limits.bytes / (cache + work)), limits.rows), 1)
        batches = -(-len(order) // most)
        rows = -(-len(order) // batches)
        yield order[:rows]
        order = order[rows:]


def _group(requests: Sequence[Request], members: list[int], able: Abilities, limits: Limits) -> Group:
    prompts = [requests[same[0]].prompt for same in group_by_prompt(requests, members)]
    prefix = _common(prompts) if able.continues and len(prompts) > 1 else 0
    prefix = prefix if prefix >= SHORTEST_PREFIX else 0
    columns = len(prompts[0]) + max(requests[index].max_tokens for index in members)
    if not able.pads or columns > limits.padded_length:
        return Group(members, prefix, padded=False)
    if columns <= able.gaps_within:
        return Group(members, prefix, padded=True)
    further_passes = len(prompts[0]) - len(prompts[-1])
    if prefix * (len(prompts) - 1) > further_passes * (limits.ridge + len(members) - len(prompts)):
        return Group(members, prefix, padded=False)
    return Group(members, 0, padded=True)
