"""The segments in which a picture's tokens see all of that picture, and all that comes before it."""

import numpy as np
import torch

from trainer.batch import Segments, TwoWay
from trainer.data.batching.collate import segments


def two_way(
    whole: Segments, in_picture: np.ndarray, queries: np.ndarray, keys: np.ndarray, windows: tuple[int | None, ...]
) -> TwoWay | None:
    """None if the kernel gets no query of a picture.

    Args:
        whole: The segments of the whole row.
        in_picture: For each of the row's positions.
        queries: The positions whose queries the attention kernel gets, in its order.
        keys: The same for its keys, which are all of the row's.
    """
    query_at = np.full(len(keys), -1)
    query_at[queries] = np.arange(len(queries))
    key_at = np.argsort(keys)
    gather = np.arange(len(keys)) if whole.gather is None else whole.gather.numpy()
    chosen = []
    paths = []
    starts = []
    longest = 0
    for path, shared in zip(np.split(gather, np.cumsum(whole.keys)[:-1]), whole.starts, strict=True):
        for first, last in _runs(in_picture[path[shared:]]) + shared:
            longest = max(longest, int(last - first))
            for begin, end in _runs(query_at[path[first:last]] >= 0) + first:
                chosen.append(query_at[path[begin:end]])
                paths.append(key_at[path[:last]])
                starts.append(int(begin))
    if not chosen:
        return None
    own = segments(list(map(len, chosen)), list(map(len, paths)), torch.from_numpy(np.concatenate(paths)), starts)
    return TwoWay(torch.from_numpy(np.concatenate(chosen)), own, windows, longest)


def _runs(flags: np.ndarray) -> np.ndarray:
    """[runs, 2] where each run of true values starts and ends."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
