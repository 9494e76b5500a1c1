"""The hash behind every sketch. It is part of the store's format: changing it needs a version.

A parameter is cut into aligned blocks of 64 elements. Block `b` of the parameter with key `key`
takes outputs `2b` and `2b + 1` of the SplitMix64 sequence that starts at `key`. Bit `j` of the
first is the sign of element `j` (set means minus). The second picks the block's first bucket.
"""

import hashlib

import numpy as np
from numba import njit

BLOCK = 64


def key_of(*parts: int | str) -> int:
    """Hash seeds and names to a 64-bit key that is the same on every machine."""
    text = "\0".join(str(part) for part in parts)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


@njit(cache=True, inline="always")
def splitmix(key: np.uint64, index: int) -> np.uint64:
    x = key + np.uint64(index + 1) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@njit(cache=True, inline="always")
def below(word: np.uint64, limit: int) -> np.uint64:
    """Map the top half of a random word to [0, limit), without a division."""
    return ((word >> np.uint64(32)) * np.uint64(limit)) >> np.uint64(32)
