"""Statistics of an advantage matrix S and of the order solved from it. Each is NaN if S is 0."""

import math

import numpy as np

from d3ds.policies.solvers import cost


def diagnose(advantage: np.ndarray, order: np.ndarray) -> dict[str, float]:
    return {
        "violation_removed": violation_removed(advantage, order),
        "sort_share": sort_share(advantage),
        "cyclic_triples": cyclic_triples(advantage),
    }


def violation_removed(advantage: np.ndarray, order: np.ndarray) -> float:
    """Return the share of the shuffled order's cost that `order` removes."""
    return 1 - _ratio(cost(advantage, order), cost(advantage, np.arange(len(order))))


def sort_share(advantage: np.ndarray) -> float:
    """Return the share of S's sum of squares that the best fit S[i, j] = c[i] - c[j] explains."""
    exact = advantage.astype(np.float64)
    scores = exact.mean(axis=1)
    return _ratio(np.square(scores[:, None] - scores).sum(), np.square(exact).sum())


def cyclic_triples(advantage: np.ndarray) -> float:
    """Return the share of triples of batches that form a cycle. Pure noise gives a quarter."""
    before = (advantage > 0).astype(np.float64)
    triples = math.comb(len(advantage), 3) * bool(before.any())
    return _ratio(np.sum(before @ before * before.T) / 3, triples)


def cosine(first: np.ndarray, second: np.ndarray) -> float:
    return _ratio(np.vdot(first, second), np.linalg.norm(first) * np.linalg.norm(second))


def _ratio(part: float | np.floating, whole: float | np.floating) -> float:
    return float(part / whole) if whole else math.nan
