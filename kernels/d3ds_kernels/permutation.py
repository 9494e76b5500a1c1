"""A keyed permutation that needs no table: a Feistel network, repeated until it lands in range."""

import numpy as np
from numba import njit


@njit(cache=True, nogil=True)
def feistel(values: np.ndarray, size: int, half: int, keys: np.ndarray, inverse: bool) -> None:
    """Permute `values` in place within range(size), which fits in `2 * half` bits.

    The inverse runs the same rounds backwards, on swapped halves.
    """
    bits = np.uint64(half)
    mask = (np.uint64(1) << bits) - np.uint64(1)
    if inverse:
        keys = keys[::-1].copy()
    for index in range(len(values)):
        value = np.uint64(values[index])
        while True:
            left, right = value >> bits, value & mask
            if inverse:
                left, right = right, left
            for key in keys:
                mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
                mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
                left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
            value = (right << bits) | left if inverse else (left << bits) | right
            if value < np.uint64(size):
                break
        values[index] = value
