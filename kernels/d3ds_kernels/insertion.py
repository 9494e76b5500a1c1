"""Iterated insertion search for a linear order. `advantage` is antisymmetric throughout."""

import numpy as np
from numba import njit

from d3ds_kernels.hashing import below, splitmix

_KICK_SWAPS = 7
_PATIENCE = 300  # kicks without a new best, after which a worse order is taken up too


@njit(cache=True, nogil=True)
def iterate_insertion(
    advantage: np.ndarray, start: np.ndarray, sweeps: int, key: np.uint64
) -> np.ndarray:
    """Descend to a local optimum, perturb it by random swaps, and repeat. Return the best order."""
    size, rounding = len(start), 1e-12 * np.abs(advantage).max()
    best, current, trial = start.copy(), start.copy(), start.copy()
    best_cost = current_cost = trial_cost = 0.0  # relative to the start
    draws = fruitless = 0
    while sweeps > 0:
        change = -np.inf
        while change < 0 and sweeps > 0:
            change, sweeps = _sweep(advantage, trial, rounding), sweeps - 1
            trial_cost += change
        fruitless += 1
        if trial_cost < best_cost - size * rounding:
            best[:], best_cost, fruitless = trial, trial_cost, 0
        if trial_cost <= current_cost + size * rounding or fruitless % _PATIENCE == 0:
            current[:], current_cost = trial, trial_cost
        trial[:], trial_cost = current, current_cost
        for _ in range(_KICK_SWAPS):
            one = np.int64(below(splitmix(key, draws), size))
            other = np.int64(below(splitmix(key, draws + 1), size))
            trial_cost += _move(advantage, trial, one, other)
            trial_cost += _move(advantage, trial, other + np.sign(one - other), one)
            draws += 2
    return best


@njit(cache=True, nogil=True)
def _sweep(advantage: np.ndarray, order: np.ndarray, rounding: float) -> float:
    """Move each item to its best position, and return the change in cost."""
    total = 0.0
    for item in order.copy():
        row, source = advantage[item], 0
        # The cost of each gap between items, relative to the gap before the first.
        running = least = current = 0.0
        gap = 0
        for position in range(len(order)):
            other = np.uint64(order[position])
            if other == np.uint64(item):
                source, current = position, running
            running += row[other]
            if running < least:
                least, gap = running, position + 1
        if least < current - rounding:
            total += _move(advantage, order, source, gap - (gap > source))
    return total


@njit(cache=True, nogil=True)
def _move(advantage: np.ndarray, order: np.ndarray, source: int, target: int) -> float:
    item, direction, change = order[source], 1 if target > source else -1, 0.0
    for position in range(source, target, direction):
        order[position] = order[position + direction]
        change += direction * advantage[item, order[position]]
    order[target] = item
    return change
