"""Random-swap refinement of a linear order."""

import numpy as np
from numba import njit

from d3ds_kernels.hashing import below, splitmix


@njit(cache=True, nogil=True)
def refine_by_swaps(advantage: np.ndarray, order: np.ndarray, swaps: int, key: np.uint64) -> None:
    """Try `swaps` random pairs of positions in `order`, and keep the swaps that lower the cost.

    `advantage` is antisymmetric, so turning a pair (a, b) round raises the cost by advantage[a, b].
    Few swaps are kept, so running sums price each in constant time, and only those kept cost more.
    """
    size, rounding = len(order), 1e-12 * np.abs(advantage).max()
    before = np.zeros((size + 1, size))  # [p, a]: a's advantage over the items before index p
    for position in range(size):
        before[position + 1] = before[position] - advantage[order[position]]
    for attempt in range(swaps):
        one = below(splitmix(key, 2 * attempt), size)
        other = below(splitmix(key, 2 * attempt + 1), size)
        left, right = min(one, other), max(one, other)
        early, late = np.uint64(order[left]), np.uint64(order[right])
        change = before[right, early] - before[left, early]
        change -= before[right, late] - before[left, late]  # which includes the pair itself
        if change < -rounding:
            order[left], order[right] = late, early
            for position in range(np.int64(left) + 1, np.int64(right) + 1):
                for item in range(size):
                    before[position, item] += advantage[early, item] - advantage[late, item]
