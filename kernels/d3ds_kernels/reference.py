"""The sketch in plain Python, one element at a time: the definition that the kernels must match."""

from collections.abc import Iterable

import numpy as np

_WORD = 2**64


def _splitmix(key: int, index: int) -> int:
    x = (key + (index + 1) * 0x9E3779B97F4A7C15) % _WORD
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9 % _WORD
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB % _WORD
    return x ^ (x >> 31)


def sign(key: int, index: int) -> int:
    block, lane = divmod(index, 64)
    return -1 if _splitmix(key, 2 * block) >> lane & 1 else 1


def bucket(key: int, index: int, dim: int) -> int:
    block, lane = divmod(index, 64)
    first = (_splitmix(key, 2 * block + 1) >> 32) * dim >> 32
    return (first + lane) % dim


def sketch(values: Iterable[float], key: int, start: int, dim: int) -> np.ndarray:
    """Sketch `values`, which are elements `start`, `start + 1`, ... of one parameter."""
    result = np.zeros(dim)
    for index, value in enumerate(values, start):
        result[bucket(key, index, dim)] += sign(key, index) * float(value)
    return result
