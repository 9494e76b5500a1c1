"""Turning weights into whole numbers of samples, so that rounding errors never add up.

The sources are the leaves of a binary tree. Each node splits its samples between its two halves,
and carries the fraction that it rounded away, its phase, on to the next split. So any run of steps
has each source's share to within a few samples, even while the weights change.
"""

import numpy as np

_BITS = 32
_ONE = 1 << _BITS


def first_phases(sources: int) -> list[int]:
    """Return phases that round to the nearest."""
    return [_ONE // 2] * sources


def split(totals: np.ndarray, weights: np.ndarray, phases: list[int]) -> np.ndarray:
    """Split each of the ascending `totals` by weight, as [totals, sources].

    No count falls as the total grows. `phases` is moved on past the last total, in place.
    """
    if totals[-1] >= 1 << (62 - _BITS):
        totals = totals.astype(object)
    counts = np.zeros((len(totals), len(weights)), totals.dtype)

    def descend(first: int, end: int, totals: np.ndarray) -> None:
        if end - first == 1:
            counts[:, first] = totals
        elif totals[-1]:
            middle = (first + end) // 2
            left, right = weights[first:middle].sum(), weights[middle:end].sum()
            scaled = phases[middle] + totals * round(float(left / (left + right)) * _ONE)
            phases[middle] = int(scaled[-1]) % _ONE
            descend(first, middle, scaled >> _BITS)
            descend(middle, end, totals - (scaled >> _BITS))

    descend(0, len(weights), totals)
    return counts
