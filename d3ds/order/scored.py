"""Orders that follow scores: a static order of each epoch, and a curriculum."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from d3ds.config.order import OrderConfig
from d3ds.order.base import Order
from d3ds.order.ramp import BatchSizes, Ramp
from d3ds.order.shuffle import permute
from d3ds.order.static import arrange
from d3ds_kernels.hashing import key_of

_PACING_STAIRS = 4


@dataclass(frozen=True)
class StaticOrder:
    """The very samples that `base` would draw in `steps` steps, rearranged within each epoch."""

    base: Order
    scores: Callable[[], np.ndarray]
    settings: OrderConfig
    steps: int
    batch_size: int
    seed: int
    ramp: Ramp = ()
    _latest: dict[int, np.ndarray] = field(default_factory=dict, init=False)

    @cached_property
    def sizes(self) -> BatchSizes:
        return BatchSizes(self.batch_size, self.ramp)

    @property
    def epoch(self) -> int | None:
        return self.base.epoch

    def batches(self, start: int, stop: int) -> np.ndarray:
        before = self.sizes.drawn_before
        length = self.epoch or before(self.steps)
        epochs, places = np.divmod(np.arange(before(start), before(stop)), length)
        ids = [self._arranged(int(n), length)[places[epochs == n]] for n in np.unique(epochs)]
        return np.concatenate(ids).reshape(-1, self.sizes.at(start))

    def _arranged(self, epoch: int, length: int) -> np.ndarray:
        if epoch not in self._latest:
            sizes = self.sizes
            first, end = epoch * length, min((epoch + 1) * length, sizes.drawn_before(self.steps))
            start, stop = sizes.step_of(first), sizes.step_of(end - 1) + 1
            drawn = sizes.draws(self.base, start, stop)
            ids = drawn[first - sizes.drawn_before(start) :][: end - first]
            order = arrange(self.scores()[ids], self.settings, key_of("order", self.seed, epoch))
            self._latest.clear()
            self._latest[epoch] = ids[order]
        return self._latest[epoch]


@dataclass(frozen=True)
class Curriculum:
    """Each batch is drawn afresh from a growing share of the samples, so samples can repeat."""

    ids: Callable[[], np.ndarray]
    scores: Callable[[], np.ndarray]
    settings: OrderConfig
    steps: int
    batch_size: int
    seed: int
    ramp: Ramp = ()
    epoch = None

    def share(self, step: int) -> float:
        progress = min(step / (self.settings.pacing_share * self.steps), 1)
        if self.settings.pacing == "root":
            progress = math.sqrt(progress)
        elif self.settings.pacing == "stepwise":
            progress = math.floor(progress * _PACING_STAIRS) / _PACING_STAIRS
        return self.settings.start_share + (1 - self.settings.start_share) * progress

    def batches(self, start: int, stop: int) -> np.ndarray:
        rows, batch_size = [], BatchSizes(self.batch_size, self.ramp).at(start)
        for step in range(start, stop):
            size = max(round(self.share(step) * len(self._ranked)), batch_size)
            key = key_of("curriculum", self.seed, step)
            rows.append(self._ranked[permute(np.arange(batch_size), size, key)])
        return np.array(rows)

    @cached_property
    def _ranked(self) -> np.ndarray:
        ids = self.ids()  # shuffled first, or ties would favour the first source
        ids = ids[permute(np.arange(len(ids)), len(ids), key_of("ties", self.seed))]
        lowest_first = (self.settings.method == "easy_to_hard") == self.settings.ascending
        return ids[np.argsort(self.scores()[ids] * (1 if lowest_first else -1), kind="stable")]
