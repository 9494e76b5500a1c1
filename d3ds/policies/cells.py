"""Balancing by tokens: give each sample the time at which it best cancels its neighbours' noise.

The window is cut into cells of time, and then each cell is cut again, down to a few steps. The
first cut also chooses which sample of each slot of a pool is trained.
"""

from collections.abc import Iterator

import numpy as np

from d3ds.order.shuffle import permute
from d3ds.policies import token_counts as counts
from d3ds.policies.base import Plan
from d3ds.window import Window
from d3ds_kernels import balance as kernels
from d3ds_kernels.cells import CELLS, assign_cells, new_table
from d3ds_kernels.hashing import key_of

_RESIDENT_TOKENS = 1 << 26  # 4 bytes each; more are planned in stretches
_SLOTS_PER_READ = 64
_SHORTEST_CUT = 4  # steps; the optimizer's momentum hides the order within fewer
_LENGTH_WEIGHT = 0.25  # beside the counts. Without it, a pool would favour long samples
_WHOLE_WEIGHT = 0.5  # of matching the pool's mean. Without it, unusual samples are passed over


def plan_cells(window: Window, decay: float) -> Plan:
    """Column `k * B + j` of the window is the k-th candidate for slot j."""
    size, pool = window.batch_size, window.oversample
    candidates = window.samples.reshape(len(window), pool, size).transpose(0, 2, 1)
    members, places, first = [], [], 0
    for stretch in _stretches(candidates, window):
        seed = key_of("cells", window.seed, first)
        slots, member = np.divmod(_Cutter(stretch, size, decay, seed).order(pool), pool)
        members.append(member[np.argsort(slots)])
        places.append(first + slots)
        first += len(slots)
    selection = np.concatenate(members).reshape(-1, size) * size + np.arange(size)
    grouping = np.concatenate(places).reshape(-1, size)
    return Plan(grouping=grouping, selection=selection if pool > 1 else None)


def _stretches(candidates: np.ndarray, window: Window) -> Iterator[counts.Features]:
    """The features of as many whole steps as may be held at once."""
    steps = -(-_SLOTS_PER_READ // window.batch_size)
    held: list[counts.Features] = []
    targets = 0
    for start in range(0, len(candidates), steps):
        chunks = list(counts.read_chunks(candidates[start : start + steps].ravel(), window.tokens))
        held, targets = held + chunks, targets + counts.targets_in(chunks)
        if targets >= _RESIDENT_TOKENS or start + steps >= len(candidates):
            stretch, held, targets = counts.joined(held), [], 0
            yield stretch


class _Cutter:
    """Orders the sequences of one stretch."""

    def __init__(self, features: counts.Features, batch_size: int, decay: float, seed: int) -> None:
        self._batch_size, self._decay, self._seed = batch_size, decay, seed
        self._sequences, targets = len(features[1]) - 1, max(features[0].shape[1], 1)
        moments = counts.no_moments()
        kernels.add_moments(*features, *moments)
        metric, mean = counts.metric_of(moments, self._sequences, targets)
        mean_square = float((metric * mean * mean).sum())
        with_mean, inverse_norm = kernels.geometry(*features, metric, mean)
        lengths = np.diff(features[1])
        excess = (lengths - lengths.mean()) / (lengths.std() or 1)
        excess *= np.sqrt(_LENGTH_WEIGHT * np.mean(inverse_norm**-2))
        self._counts = (*features, metric, mean_square, with_mean, inverse_norm, excess)
        self._table = new_table(metric.shape)

    def order(self, pool: int) -> np.ndarray:
        """One of each `pool` consecutive sequences, in training order."""
        return self._cut(np.arange(self._sequences).reshape(-1, pool), self._seed)

    def _cut(self, choices: np.ndarray, key: int) -> np.ndarray:
        steps, has_choice = len(choices) / self._batch_size, choices.shape[1] > 1
        # Around a ring, so that all cells are alike and no kind of sample drifts to an end.
        apart = np.abs(np.arange(CELLS)[:, None] - np.arange(CELLS))
        nearness = self._decay ** (np.minimum(apart, CELLS - apart) * steps / CELLS)
        nearness = nearness.astype(np.float32) + np.float32(_WHOLE_WEIGHT * has_choice)
        shuffled = choices[permute(np.arange(len(choices)), len(choices), key)]
        kept, cells = assign_cells(*self._counts, shuffled, nearness, self._table)
        if steps / CELLS <= _SHORTEST_CUT:
            return kept[np.argsort(cells, kind="stable")]
        parts = (kept[cells == cell, None] for cell in range(CELLS))
        return np.concatenate([self._cut(part, key_of(key, n)) for n, part in enumerate(parts)])
