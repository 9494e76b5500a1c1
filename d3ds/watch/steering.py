"""Scoring how much each source's trained samples help the target, for `mix.steer`."""

from typing import Any

import numpy as np
import torch
from torch.nn.functional import cosine_similarity

from d3ds.backends.ranks import sum_over_ranks
from d3ds.data.digest import digest_of
from d3ds.order.steering import Steering
from d3ds.watch.watcher import WatchedStep, Watcher
from d3ds_kernels.hashing import key_of

PROBE_SHARE = 0.05
"""Target samples that are probed, for each sample that is trained."""
_LEAST_GAP, _GAP_SHARE = 4, 1 / 32  # steps between probes, and their share of the steps so far
_KEPT_OF_DIRECTION = 0.8


class Scorer:
    """A listener that scores each sample by the cosine of its sketch with the target's.

    An inner product would favour the sources with large gradients, whatever the target.

    The target's direction is a moving average of probes. They start small and frequent, and grow
    to one whole batch, which keeps every rank busy. Scores are standardised within their step, so
    that one rate suits any model.
    """

    def __init__(
        self, watcher: Watcher, steering: Steering, target: str, batch_size: int, seed: int
    ) -> None:
        self._watcher, self._batch_size, self._seed = watcher, batch_size, seed
        self._direction = torch.zeros(watcher.projection.dim)
        self._first_step = self._next_probe = 0
        self._steering, steering.target = steering, digest_of(target, watcher.projection.dim)

    def follow(self, first_step: int) -> None:
        """Note which window is being trained. A new one starts new sums."""
        if first_step != self._first_step:
            self._steering.sums[:], self._steering.counts[:] = 0, 0
        self._first_step = first_step

    def __call__(self, watched: WatchedStep) -> None:
        sketches, counts = watched.sketches, watched.source_counts
        self._direction = self._direction.to(sketches.device)
        if watched.step >= self._next_probe:
            self._probe(watched.step)
        cosines = (
            cosine_similarity(sketches, self._direction[None], eps=1e-20).cpu().double().numpy()
        )
        own = np.append(np.bincount(watched.sources, cosines, len(counts)), cosines @ cosines)
        totals = sum_over_ranks(own, sketches.device)
        sums, mean, square = (
            totals[:-1],
            totals[:-1].sum() / counts.sum(),
            totals[-1] / counts.sum(),
        )
        if square - mean**2 > 1e-4 * square:  # else they differ by rounding alone
            self._steering.sums[:] += (sums - mean * counts) / np.sqrt(square - mean**2)
            self._steering.counts[:] += counts

    def _probe(self, step: int) -> None:
        gap = int(np.clip(step * _GAP_SHARE, _LEAST_GAP, round(1 / PROBE_SHARE)))
        samples = max(round(PROBE_SHARE * gap * self._batch_size), 1)
        found = self._watcher.target_direction(samples, key_of("target", self._seed, step) % 2**32)
        unit = torch.nan_to_num(found / found.norm(), 0, 0, 0)  # fp16 may overflow
        self._direction = self._direction.lerp(unit, 1 - _KEPT_OF_DIRECTION)
        self._next_probe = step + gap

    def state(self) -> dict[str, Any]:
        return {
            "first_step": self._first_step,
            "next_probe": self._next_probe,
            "direction": self._direction.tolist(),
            "sums": self._steering.sums.tolist(),
            "counts": self._steering.counts.tolist(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """An amendment may have added sources, and `watch_dim` may have changed."""
        self._first_step = state["first_step"]
        if len(state["direction"]) == len(self._direction):
            self._direction, self._next_probe = (
                torch.tensor(state["direction"]),
                state["next_probe"],
            )
        for name in ("sums", "counts"):
            values = getattr(self._steering, name)
            values[:] = np.pad(state[name], (0, len(values) - len(state[name])))
