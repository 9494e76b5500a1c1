"""Tokens a second for each GPU, and the share of its peak that the model's arithmetic takes."""

from typing import Any

import numpy as np

from d3ds.devices import peak_flops
from d3ds.job.job import Job
from d3ds.model.flops import Flops


class Speedometer:
    """Adds up the steps since this start. Padding, repeats, probes and recomputing are no work."""

    def __init__(self, engine: Any, job: Job) -> None:
        has_16_bits = engine.bfloat16_enabled() or engine.fp16_enabled()
        self._peak = peak_flops() if has_16_bits else None
        self._flops, self._ranks = Flops.of(job.skeleton), job.ranks
        self._totals = np.zeros(3)
        self._read = self._totals.copy()

    def add(
        self, sizes: np.ndarray, shared: int, targets: float, seconds: float
    ) -> dict[str, float]:
        """Return the figures of a step whose samples have these `Corpus.lengths`."""
        tokens, pairs = sizes.sum(axis=0, dtype=np.float64)
        flops = self._flops.total(tokens - shared, targets, pairs * (1 - (shared / tokens) ** 2))
        step = np.array([tokens, flops, seconds])
        self._totals += step
        return self._figures(step)

    def since_last_reading(self) -> dict[str, float]:
        recent, self._read = self._totals - self._read, self._totals.copy()
        return self._figures(recent)

    def since_start(self) -> dict[str, float]:
        return self._figures(self._totals)

    def _figures(self, totals: np.ndarray) -> dict[str, float]:
        tokens, flops, seconds = totals.tolist()
        if seconds <= 0:
            return {}
        figures = {"tokens_per_second_per_gpu": tokens / seconds / self._ranks}
        return figures | ({"mfu": flops / seconds / self._ranks / self._peak} if self._peak else {})
