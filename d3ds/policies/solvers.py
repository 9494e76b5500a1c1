"""Solvers of the linear ordering problem: put i before j wherever S[i, j] > 0, as far as can be."""

from collections.abc import Callable

import numpy as np

from d3ds.config.policies import SolverName
from d3ds_kernels.hashing import key_of
from d3ds_kernels.insertion import iterate_insertion
from d3ds_kernels.swaps import refine_by_swaps

_SWAPS_PER_PAIR = 20
_MOST_SWAPS = 2_000_000
_SEARCH_READS = 200_000_000  # work is counted, not timed, so that a seed fixes the result


def solve(advantage: np.ndarray, solver: SolverName, seed: int = 0) -> np.ndarray:
    """Return an order of low `cost`. The matrix need not be antisymmetric."""
    gains = np.maximum(advantage.astype(np.float64), 0)
    return SOLVERS[solver](np.ascontiguousarray(gains - gains.T), seed)


def cost(advantage: np.ndarray, order: np.ndarray) -> float:
    """Return the sum of the positive S[i, j] whose j is placed before i."""
    ordered = advantage[np.ix_(order, order)].astype(np.float64)
    return float(np.tril(np.maximum(ordered, 0), -1).sum())


def _row_sum(advantage: np.ndarray, seed: int) -> np.ndarray:
    return np.argsort(-advantage.sum(axis=1), kind="stable")


def swaps_for(size: int) -> int:
    return min(_SWAPS_PER_PAIR * size * (size - 1) // 2, _MOST_SWAPS)


def _rsr(advantage: np.ndarray, seed: int) -> np.ndarray:
    """Random-swap refinement: from the row sums' order, keep each swap that lowers the cost."""
    order = _row_sum(advantage, seed)
    refine_by_swaps(advantage, order, swaps_for(len(order)), np.uint64(key_of("rsr", seed)))
    return order


def _greedy_insertion(advantage: np.ndarray, seed: int) -> np.ndarray:
    """Insert each item where it costs least among those already placed. Ties go last."""
    order: list[int] = []
    for item in range(len(advantage)):
        cost_at = np.concatenate([[0], np.cumsum(advantage[item, order])])
        order.insert(len(order) - int(np.argmin(cost_at[::-1])), item)
    return np.array(order, dtype=np.int64)


def _search(advantage: np.ndarray, seed: int) -> np.ndarray:
    """Iterated local search: move each item to its best place until none moves, then perturb."""
    sweeps = min(max(_SEARCH_READS // len(advantage) ** 2, 100), 20 * len(advantage) ** 2)
    key = np.uint64(key_of("search", seed))
    return iterate_insertion(advantage, _row_sum(advantage, seed), sweeps, key)


SOLVERS: dict[SolverName, Callable[[np.ndarray, int], np.ndarray]] = {
    "rsr": _rsr,
    "row_sum": _row_sum,
    "greedy_insertion": _greedy_insertion,
    "search": _search,
}
