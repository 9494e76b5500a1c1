"""A batch size that grows over the first steps, as arithmetic on steps and draws."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from d3ds.order.base import Order

Ramp = Sequence[tuple[int, int]]
"""Each size before the full one, after the step at which it ends. Steps count from 0."""


class BatchSizes:
    """The samples that each step draws: those of `ramp`, and then `full` for good."""

    def __init__(self, full: int, ramp: Ramp = ()) -> None:
        self._firsts = [0, *(end for end, _ in ramp)]
        self._sizes = [*(size for _, size in ramp), full]
        draws = (
            (end - first) * size for first, (end, size) in zip(self._firsts, ramp, strict=False)
        )
        self._drawn = list(accumulate(draws, initial=0))

    def at(self, step: int) -> int:
        return self._sizes[bisect_right(self._firsts, step) - 1]

    def drawn_before(self, step: int) -> int:
        n = bisect_right(self._firsts, step) - 1
        return self._drawn[n] + (step - self._firsts[n]) * self._sizes[n]

    def step_of(self, draw: int) -> int:
        """The step that takes this draw."""
        n = bisect_right(self._drawn, draw) - 1
        return self._firsts[n] + (draw - self._drawn[n]) // self._sizes[n]

    def stretches(self, start: int, stop: int) -> list[range]:
        """These steps, cut wherever the size changes."""
        cuts = [first for first in self._firsts if start < first < stop]
        return list(map(range, [start, *cuts], [*cuts, stop])) if start < stop else []

    def draws(self, order: Order, start: int, stop: int) -> np.ndarray:
        """The sample ids of these steps, end to end. One call of `batches` has one size."""
        rows = (order.batches(steps.start, steps.stop) for steps in self.stretches(start, stop))
        return np.concatenate([batches.ravel() for batches in rows])


@dataclass(frozen=True)
class OneSize:
    """The steps of a ramped order that share a batch size, as a planner takes them."""

    order: Order
    sizes: BatchSizes
    first_step: int
    run_steps: int
    """The length of the whole order. The planner is stopped at the next change of size."""

    @property
    def epoch(self) -> int | None:
        return self.order.epoch

    @property
    def epoch_offset(self) -> int:
        """The planner counts draws as if every step had had this size."""
        step, own = self.first_step, getattr(self.order, "epoch_offset", 0)
        return own + self.sizes.drawn_before(step) - step * self.sizes.at(step)

    def batches(self, start: int, stop: int) -> np.ndarray:
        return self.order.batches(start, stop)
