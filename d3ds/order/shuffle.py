"""Shuffles that keep no table: a keyed permutation gives the sample at any place, and back."""

from functools import lru_cache

import numpy as np

from d3ds_kernels.hashing import key_of
from d3ds_kernels.permutation import feistel

_ROUNDS = 8


def permute(places: np.ndarray, size: int, key: int, inverse: bool = False) -> np.ndarray:
    """Apply a random permutation of range(size), or its inverse, to `places`."""
    result = places.astype(np.int64)
    half = max(2, ((int(size) - 1).bit_length() + 1) // 2)
    feistel(result, int(size), half, _round_keys(key), inverse)
    return result


def shuffled(places: np.ndarray, size: int, key: int) -> np.ndarray:
    """Return the items at `places` in an endless series of shuffles of range(size)."""
    epochs, items = np.divmod(places, size)
    for epoch in np.unique(epochs).tolist():
        within = epochs == epoch
        items[within] = permute(items[within], size, key_of(key, epoch))
    return items


def shuffled_batches(size: int, batch_size: int, steps: int, seed: int) -> np.ndarray:
    """Return the first batches of a plain shuffle of range(size), as [steps, batch_size]."""
    ids = shuffled(np.arange(steps * batch_size), size, key_of("shuffle", seed))
    return ids.reshape(steps, batch_size)


@lru_cache(4096)
def _round_keys(key: int) -> np.ndarray:
    return np.array([key_of(key, number) for number in range(_ROUNDS)], np.uint64)
