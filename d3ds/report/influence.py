"""Which source should go before which, from matrices that compare batches.

One antisymmetric M is fitted to S = P M P' in all windows at once, where P holds the sources'
shares in each batch. So a window may have fewer batches than the run has sources.
"""

from dataclasses import dataclass

import numpy as np

from d3ds.report.windows import OrderedWindow

_MOST_GROUPS = 16  # of windows, for the jackknife
_FEWEST_GROUPS = 4


@dataclass(frozen=True)
class Influence:
    """The fitted influence between sources. Both arrays are [sources, sources]."""

    between: np.ndarray
    """M, in units of a window's RMS of S: positive if the row goes first, NaN if unknown."""
    is_steady: np.ndarray
    """Whether the windows agree on the sign, at 95% for all pairs together."""


def source_influence(windows: list[OrderedWindow]) -> Influence | None:
    """Fit M by least squares, with jackknife errors. Returns None if no pair is determined."""
    usable = [(w.fine_shares, w.advantage) for w in windows if w.fine_shares is not None]
    usable = [(shares, advantage) for shares, advantage in usable if advantage.any()]
    if not usable or (count := usable[0][0].shape[1]) < 2:
        return None
    rows, columns = np.triu_indices(count, 1)
    groups = min(len(usable), _MOST_GROUPS)
    # The normal equations of each group of windows, with one unknown for each pair.
    left, right = np.zeros((groups, len(rows), len(rows))), np.zeros((groups, len(rows)))
    for number, (shares, advantage) in enumerate(usable):
        gram, scale = shares.T @ shares, np.sqrt(np.mean(np.square(advantage, dtype=np.float64)))
        first, second, group = gram[rows], gram[columns], number * groups // len(usable)
        left[group] += first[:, rows] * second[:, columns] - first[:, columns] * second[:, rows]
        right[group] += (shares.T @ advantage @ shares)[rows, columns] / scale
    size = max(np.abs(shares.T @ shares).max() for shares, _ in usable) ** 2
    fitted = _solve(left.sum(axis=0), right.sum(axis=0), size)
    if np.isnan(fitted).all():
        return None
    between, is_steady = np.full((count, count), np.nan), np.zeros((count, count), bool)
    between[rows, columns], between[columns, rows] = fitted, -fitted
    if groups >= _FEWEST_GROUPS:
        from scipy.special import stdtrit

        others = zip(left.sum(axis=0) - left, right.sum(axis=0) - right, strict=True)
        error = np.std([_solve(*equations, size) for equations in others], axis=0) * np.sqrt(
            groups - 1
        )
        steady = abs(fitted) > error * stdtrit(groups - 1, 1 - 0.025 / len(rows))
        is_steady[rows, columns] = is_steady[columns, rows] = steady
    return Influence(between, is_steady)


def _solve(left: np.ndarray, right: np.ndarray, size: float) -> np.ndarray:
    """Solve by pseudo-inverse, with NaN for undetermined unknowns. `size` scales the cut-off."""
    values, vectors = np.linalg.eigh(left)
    is_kept = values > 1e-11 * size
    basis = vectors[:, is_kept]
    solution = basis @ (right @ basis / values[is_kept])
    return np.where(np.square(basis).sum(axis=1) > 0.999, solution, np.nan)
