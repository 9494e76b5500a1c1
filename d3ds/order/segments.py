"""Segments: the stretches of a stage with one batch size, context and set of weights.

A ramp of the batch or the context, `mix.at` and a blend between stages each add segments.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import groupby, pairwise
from typing import Any, TypeVar

import numpy as np

from d3ds.config.train import RampConfig
from d3ds.errors import D3dsError

T = TypeVar("T")
ByStep = Sequence[tuple[int, T]]
"""A value that changes: each entry is a step, counted from 0, and the value from there on."""

ENDLESS = 2**60
_ONE_SOURCE = ((0, np.ones(1)),)
_MOST_SIZES = 1000
_BLOCKS_PER_CHANGE = 50


@dataclass(frozen=True)
class Segment:
    """The settings that hold from `first_step` until the next segment."""

    first_step: int
    batch_size: int
    weights: np.ndarray
    """Each source's weight among the stage's own samples."""
    replay: Fraction
    """The share of the samples that replays earlier stages."""
    pieces: int
    """How many rows each sample is cut into."""


class Segments:
    """All segments of a stage. The last one has no end."""

    def __init__(
        self,
        batch_sizes: ByStep[int],
        weights: ByStep[np.ndarray] = _ONE_SOURCE,
        replay: ByStep[Fraction] = ((0, Fraction(0)),),
        pieces: ByStep[int] = ((0, 1),),
    ) -> None:
        settings: tuple[ByStep[Any], ...] = (batch_sizes, weights, replay, pieces)
        self._firsts = sorted({step for each in settings for step, _ in each})
        self._segments = [
            Segment(step, *(value_at(each, step) for each in settings)) for step in self._firsts
        ]
        self.batch_sizes, self.pieces = without_repeats(batch_sizes), without_repeats(pieces)
        self._resizes = sorted({step for step, _ in [*self.batch_sizes, *self.pieces]})

    def at(self, step: int) -> Segment:
        return self._segments[bisect_right(self._firsts, step) - 1]

    def between(self, start: int, stop: int) -> Iterator[tuple[Segment, int]]:
        """Yield each segment that these steps lie in, with how many of them it holds."""
        for number in range(bisect_right(self._firsts, start) - 1, bisect_left(self._firsts, stop)):
            end = min([stop, *self._firsts[number + 1 : number + 2]])
            if end > start:
                yield self._segments[number], end - start
            start = end

    def of_one_size(self, start: int, stop: int) -> list[range]:
        """Cut these steps wherever the batch size or the context changes."""
        cuts = [step for step in self._resizes if start < step < stop]
        return list(map(range, [start, *cuts], [*cuts, stop])) if start < stop else []

    def samples(self, start: int, stop: int) -> int:
        """Count the samples that these steps train on."""
        return sum(segment.batch_size * steps for segment, steps in self.between(start, stop))

    def step_after(self, start: int, samples: int | Fraction, own_only: bool = False) -> int:
        """Return the first step by which `samples` have been trained since `start`."""
        for segment, steps in self.between(start, ENDLESS):
            per_step = segment.batch_size * (1 - segment.replay if own_only else 1)
            if samples <= steps * per_step:
                return start + max(-(-samples // per_step), 0)
            start, samples = start + steps, samples - steps * per_step
        return ENDLESS


def value_at(values: ByStep[T], step: int) -> T:
    return values[bisect_right(values, step, key=lambda entry: entry[0]) - 1][1]


def without_repeats(values: ByStep[int]) -> list[tuple[int, int]]:
    """Keep the entries that change the value."""
    return [(next(same)[0], size) for size, same in groupby(values, lambda entry: entry[1])]


def ramped_sizes(
    ramp: RampConfig | None, batch_size: int, sample_tokens: Fraction, key: str
) -> list[tuple[int, int]]:
    """Return the batch sizes by step. Each has an equal share of the ramp's steps, or tokens."""
    if ramp is None:
        return [(0, batch_size)]
    sizes = range(ramp.start, batch_size, ramp.increment or ramp.start)
    if len(sizes) > _MOST_SIZES:
        raise D3dsError(
            f"{key}: {len(sizes):,} sizes are more than the limit of {_MOST_SIZES:,}. "
            "Raise its increment."
        )
    by_step, step, spent = [], 0, Fraction(0)
    for number, size in enumerate(sizes, 1):
        due = Fraction((ramp.steps or ramp.tokens or 0) * number, len(sizes))
        per_step = 1 if ramp.steps else size * sample_tokens
        if (steps := round((due - spent) / per_step)) > 0:
            by_step.append((step, size))
            step, spent = step + steps, spent + steps * per_step
    return [*by_step, (step, batch_size)]


def replay_shares(replay: float, blend_steps: int) -> list[tuple[int, Fraction]]:
    """Return the share of earlier stages by step: it falls from 1 to `replay` over the blend."""
    final = Fraction(str(replay))
    blend = [(step, 1 - (1 - final) * way) for step, way in linear_blocks(0, blend_steps)]
    return [*blend, (blend_steps, final)]


def linear_blocks(start: int, stop: int) -> list[tuple[int, Fraction]]:
    """Cut a linear change into blocks. Each is its first step, and how far along its middle is."""
    edges = np.unique(np.linspace(start, stop, _BLOCKS_PER_CHANGE + 1).astype(int)).tolist()
    return [(a, Fraction(a + b - 2 * start, 2 * (stop - start))) for a, b in pairwise(edges)]
