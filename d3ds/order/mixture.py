"""Sources mixed by weight, in exact arithmetic, so that any step can be found at once."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from math import floor

import numpy as np

from d3ds.order.ramp import BatchSizes, Ramp
from d3ds.order.shuffle import ShuffleRest, draw
from d3ds_kernels.hashing import key_of


@dataclass(frozen=True)
class MixtureComponent:
    """One source of a mixture, read as an endless run of shuffles."""

    key: str
    """Seeds its shuffles. The same data has the same key in every stage."""
    first_id: int
    size: int
    weight: float
    """Its share of the stage's own samples."""
    earlier_weight: float = 0
    """Its share of the samples that replay earlier stages."""
    drawn: int = 0
    """How far earlier stages have read it."""
    kept: np.ndarray | None = None
    """The `size` places of the source that a selection leaves."""
    waiting: Sequence[int] = ()
    """Samples, numbered within the source, that an amendment put back. They take its next draws."""
    rest: ShuffleRest | None = None
    """What it has left of an epoch that began as a shuffle of all sources."""

    def ids(self, places: np.ndarray) -> np.ndarray:
        return self.first_id + (places if self.kept is None else self.kept[places])

    def draws(self, start: int, stop: int, seed: int) -> np.ndarray:
        """The ids of these of its draws, counted from `drawn`."""
        waiting = self.first_id + np.array(self.waiting[start:stop], np.int64)
        draws = self.drawn + np.arange(start + len(waiting), stop)
        key = key_of("stream", seed, self.key)
        places = draw(draws, max(self.size, 1), key)
        if self.rest is not None:
            within = draws < self.rest.end
            places[within] = self.rest.at(draws[within])
        return np.concatenate([waiting, self.ids(places)])


@dataclass(frozen=True)
class Mixture:
    """Sources mixed by weight. Any run of steps has each one's share to within a few samples."""

    components: Sequence[MixtureComponent]
    batch_size: int
    seed: int
    replay: float = 0
    blend_steps: int = 0
    changes: Sequence[tuple[int, Sequence[float]]] = ()
    """Later blocks of steps: each one's first step, and the components' weights from there on."""
    ramp: Ramp = ()

    @cached_property
    def sizes(self) -> BatchSizes:
        return BatchSizes(self.batch_size, self.ramp)

    @property
    def epoch(self) -> int | None:
        by_size = all(s.weight == s.size and not s.earlier_weight for s in self.components)
        return (
            sum(component.size for component in self.components)
            if by_size and not self.changes
            else None
        )

    def allowed(self) -> np.ndarray:
        """The ids that a selection leaves."""
        return np.concatenate([each.ids(np.arange(each.size)) for each in self.components])

    def own_samples(self, steps: int) -> int:
        """How many samples of the first `steps` steps do not replay earlier stages."""
        total = self.sizes.drawn_before(steps)
        if not any(component.earlier_weight for component in self.components):
            return total
        earlier = sum(
            (self._earlier_steps(own.stop) - self._earlier_steps(own.start))
            * self.sizes.at(own.start)
            for own in self.sizes.stretches(0, steps)
        )
        return total - floor(earlier)

    def counts(self, steps: int) -> list[int]:
        """How many samples the first `steps` steps draw from each component."""
        earlier = self.sizes.drawn_before(steps) - self.own_samples(steps)
        block = bisect_right(self._blocks, steps, key=lambda entry: entry[0]) - 1
        own_counts = self._own_counts(*self._blocks[block], steps)
        earlier_counts = apportion(earlier, [s.earlier_weight for s in self.components])
        return [a + b for a, b in zip(own_counts, earlier_counts, strict=True)]

    def batches(self, start: int, stop: int) -> np.ndarray:
        return self.by_counts(np.array([self.counts(step) for step in range(start, stop + 1)]))

    def by_counts(self, counts: np.ndarray) -> np.ndarray:
        """The batches between these rows, each of which has the components' draws so far."""
        ids, steps = [], []
        for component, count in zip(self.components, counts.T, strict=True):
            ids.append(component.draws(count[0], count[-1], self.seed))
            steps.append(np.repeat(np.arange(len(counts) - 1), np.diff(count)))
        by_step = np.argsort(np.concatenate(steps), kind="stable")
        size = counts[1].sum() - counts[0].sum() if len(counts) > 1 else self.batch_size
        return np.concatenate(ids)[by_step].reshape(-1, size)

    @cached_property
    def _blocks(self) -> list[tuple[int, Sequence[float], list[int]]]:
        """Each block's first step and weights, and the components' own counts before it."""
        blocks: list[tuple[int, Sequence[float], list[int]]]
        blocks = [
            (0, [component.weight for component in self.components], [0] * len(self.components))
        ]
        for step, weights in self.changes:
            blocks.append((step, weights, self._own_counts(*blocks[-1], step)))
        return blocks

    def _own_counts(
        self, first: int, weights: Sequence[float], before: list[int], steps: int
    ) -> list[int]:
        since = apportion(self.own_samples(steps) - self.own_samples(first), weights)
        return [a + b for a, b in zip(before, since, strict=True)]

    def _earlier_steps(self, steps: int) -> Fraction:
        """The integral of the earlier stages' share, which falls linearly from 1 to `replay`."""
        replay, blended = Fraction(str(self.replay)), min(steps, self.blend_steps)
        blend = blended - Fraction(blended**2, 2 * self.blend_steps) if blended else 0
        return replay * steps + (1 - replay) * blend


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Split `total` by weight, in exact arithmetic, so that no count ever falls as it grows."""
    if len(weights) == 1 or total == 0:
        return [total] + [0] * (len(weights) - 1)
    half = len(weights) // 2
    left, right = Fraction(sum(weights[:half])), Fraction(sum(weights[half:]))
    to_left = floor(total * left / (left + right) + Fraction(1, 2))
    return apportion(to_left, weights[:half]) + apportion(total - to_left, weights[half:])
