"""Random-swap refinement of a linear order."""

import numpy as np
from numba import njit

from d3ds_kernels.hashing import below, splitmix


@njit(cache=True, nogil=True)
def refine_by_swaps(advantage: np.ndarray, order: np.ndarray, swaps: int, key: np.uint64) -> None:
    """Try `swaps` random pairs of positions in `order`, and keep the swaps that lower the cost.

    `advantage` is antisymmetric, so turning a pair (a, b) round raises the cost by advantage[a, b].
    """
    size = len(order)
    for attempt in range(swaps):
        one = np.int64(below(splitmix(key, 2 * attempt), size))
        other = np.int64(below(splitmix(key, 2 * attempt + 1), size))
        left, right = min(one, other), max(one, other)
        early, late = order[left], order[right]
        change = advantage[early, late]
        for between in order[left + 1 : right]:
            change += advantage[early, between] - advantage[late, between]
        if change < 0:
            order[left], order[right] = late, early
