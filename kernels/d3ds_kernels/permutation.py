"""A keyed permutation that needs no table: a Feistel network, repeated until it lands in range."""

import numpy as np
from numba import njit

_BLOCK = 512  # values that go through each round together, so that their products overlap in time


@njit(cache=True, nogil=True)
def feistel(values: np.ndarray, size: int, half: int, keys: np.ndarray, inverse: bool) -> None:
    """Permute `values` in place within range(size), which fits in `2 * half` bits.

    The inverse runs the same rounds backwards, on swapped halves.
    """
    bits = np.uint64(half)
    mask = (np.uint64(1) << bits) - np.uint64(1)
    if inverse:
        keys = keys[::-1].copy()
    high, low = np.empty(_BLOCK, np.uint64), np.empty(_BLOCK, np.uint64)
    left, right = (low, high) if inverse else (high, low)
    for start in range(0, len(values), _BLOCK):
        waiting = np.arange(start, min(start + _BLOCK, len(values)))
        count = len(waiting)
        while count:
            for n in range(count):
                value = np.uint64(values[waiting[n]])
                high[n], low[n] = value >> bits, value & mask
            for key in keys:
                for n in range(count):
                    mixed = (right[n] + key) * np.uint64(0x9E3779B97F4A7C15)
                    mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
                    left[n], right[n] = right[n], left[n] ^ ((mixed >> np.uint64(32)) & mask)
            done, count = count, 0
            for n in range(done):
                value, index = (high[n] << bits) | low[n], waiting[n]
                values[index], waiting[count] = value, index
                count += value >= np.uint64(size)
