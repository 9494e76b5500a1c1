"""Sources: which samples a step holds before any policy orders them, by random access.

A source never looks at the world size or the micro-batch size, and keeps no per-sample table.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from math import floor
from typing import Protocol

import numpy as np

from d3ds_kernels.hashing import key_of

_FEISTEL_ROUNDS = 8


class Source(Protocol):
    @property
    def epoch(self) -> int | None:
        """After how many samples each has been drawn once, where that is so."""

    def batches(self, start: int, stop: int) -> np.ndarray:
        """The sample ids [stop - start, batch size] of these steps, counted from 0."""


@dataclass(frozen=True)
class Shuffle:
    """Every sample once per epoch, in a new order each time. A batch may span two epochs."""

    size: int
    batch_size: int
    seed: int

    @property
    def epoch(self) -> int:
        return self.size

    def batches(self, start: int, stop: int) -> np.ndarray:
        draws = np.arange(start * self.batch_size, stop * self.batch_size)
        return self.at(draws).reshape(-1, self.batch_size)

    def at(self, draws: np.ndarray) -> np.ndarray:
        return _draw(draws, self.size, key_of("shuffle", self.seed))


@dataclass(frozen=True)
class UnmixedShuffle:
    """A shuffle of batches that each hold one part only. The parts' ids follow one another."""

    sizes: Sequence[int]
    batch_size: int
    seed: int
    epoch = None  # what does not fill a batch waits for the part's next one

    def batches(self, start: int, stop: int) -> np.ndarray:
        per_round = np.array(self.sizes) // self.batch_size
        first_slots, steps = np.cumsum([0, *per_round]), np.arange(start, stop)
        slots = _draw(steps, int(first_slots[-1]), key_of("batches", self.seed))
        ids = np.empty((len(steps), self.batch_size), np.int64)
        for part, size in enumerate(self.sizes):
            own = (first_slots[part] <= slots) & (slots < first_slots[part + 1])
            numbers = (
                steps[own] // first_slots[-1] * per_round[part] + slots[own] - first_slots[part]
            )
            draws = numbers[:, None] * self.batch_size + np.arange(self.batch_size)
            places = _draw(draws.ravel(), size, key_of("part", self.seed, part))
            ids[own] = sum(self.sizes[:part]) + places.reshape(draws.shape)
        return ids


@dataclass(frozen=True)
class Stream:
    """One part of a dataset, read as an endless run of shuffles."""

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
    """The `size` places of the part that a selection leaves."""

    def ids(self, places: np.ndarray) -> np.ndarray:
        return self.first_id + (places if self.kept is None else self.kept[places])


@dataclass(frozen=True)
class Mixture:
    """Streams mixed by weight. Any run of steps has each one's share to within a few samples."""

    streams: Sequence[Stream]
    batch_size: int
    seed: int
    replay: float = 0
    blend_steps: int = 0
    changes: Sequence[tuple[int, Sequence[float]]] = ()
    """Later blocks of steps: each one's first step, and the streams' weights from there on."""

    @property
    def epoch(self) -> int | None:
        by_size = all(s.weight == s.size and not s.earlier_weight for s in self.streams)
        return sum(stream.size for stream in self.streams) if by_size and not self.changes else None

    def own_samples(self, steps: int) -> int:
        """How many samples of the first `steps` steps do not replay earlier stages."""
        return steps * self.batch_size - floor(self._earlier_steps(steps) * self.batch_size)

    def counts(self, steps: int) -> list[int]:
        """How many samples the first `steps` steps draw from each stream."""
        total = steps * self.batch_size
        earlier = total - self.own_samples(steps)
        block = bisect_right(self._blocks, steps, key=lambda entry: entry[0]) - 1
        own_counts = self._own_counts(*self._blocks[block], steps)
        earlier_counts = _apportion(earlier, [s.earlier_weight for s in self.streams])
        return [a + b for a, b in zip(own_counts, earlier_counts, strict=True)]

    def batches(self, start: int, stop: int) -> np.ndarray:
        counts = np.array([self.counts(step) for step in range(start, stop + 1)])
        ids, steps = [], []
        for stream, count in zip(self.streams, counts.T, strict=True):
            draws = stream.drawn + np.arange(count[0], count[-1])
            key = key_of("stream", self.seed, stream.key)
            ids.append(stream.ids(_draw(draws, max(stream.size, 1), key)))
            steps.append(np.repeat(np.arange(stop - start), np.diff(count)))
        by_step = np.argsort(np.concatenate(steps), kind="stable")
        return np.concatenate(ids)[by_step].reshape(-1, self.batch_size)

    @cached_property
    def _blocks(self) -> list[tuple[int, Sequence[float], list[int]]]:
        """Each block's first step and weights, and the streams' own counts before it."""
        blocks: list[tuple[int, Sequence[float], list[int]]]
        blocks = [(0, [stream.weight for stream in self.streams], [0] * len(self.streams))]
        for step, weights in self.changes:
            blocks.append((step, weights, self._own_counts(*blocks[-1], step)))
        return blocks

    def _own_counts(
        self, first: int, weights: Sequence[float], before: list[int], steps: int
    ) -> list[int]:
        since = _apportion(self.own_samples(steps) - self.own_samples(first), weights)
        return [a + b for a, b in zip(before, since, strict=True)]

    def _earlier_steps(self, steps: int) -> Fraction:
        """The integral of the earlier stages' share, which falls linearly from 1 to `replay`."""
        if not any(stream.earlier_weight for stream in self.streams):
            return Fraction(0)
        replay, blended = Fraction(str(self.replay)), min(steps, self.blend_steps)
        ramp = blended - Fraction(blended**2, 2 * self.blend_steps) if blended else 0
        return replay * steps + (1 - replay) * ramp


def window_end(start: int, length: int, batch_size: int, epoch: int | None) -> int:
    """The step after the window that begins at `start`.

    No window crosses the end of an epoch, so no order can move a sample into another epoch.
    A batch that spans two epochs is a window by itself.
    """
    if epoch is None:
        return start + length
    epoch_end = (start * batch_size // epoch + 1) * epoch
    return min(start + length, max(epoch_end // batch_size, start + 1))


def count_windows(start: int, stop: int, length: int, batch_size: int, epoch: int | None) -> int:
    windows = 0
    while start < stop:
        stretch = window_end(start, stop - start, batch_size, epoch) - start
        windows, start = windows + -(-stretch // length), start + stretch
    return windows


def _apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Split `total` by weight, in exact arithmetic, so that no count ever falls as it grows."""
    if len(weights) == 1 or total == 0:
        return [total] + [0] * (len(weights) - 1)
    half = len(weights) // 2
    left, right = Fraction(sum(weights[:half])), Fraction(sum(weights[half:]))
    to_left = floor(total * left / (left + right) + Fraction(1, 2))
    return _apportion(to_left, weights[:half]) + _apportion(total - to_left, weights[half:])


def _draw(draws: np.ndarray, size: int, key: int) -> np.ndarray:
    """The items at these places of an endless run of shuffles of range(size)."""
    epochs, places = np.divmod(draws, size)
    for epoch in np.unique(epochs):
        within = epochs == epoch
        places[within] = permute(places[within], size, key_of(key, int(epoch)))
    return places


def permute(places: np.ndarray, size: int, key: int) -> np.ndarray:
    """A keyed permutation of range(size): a Feistel network, applied until it lands inside."""
    half = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = [np.uint64(key_of(key, round_)) for round_ in range(_FEISTEL_ROUNDS)]
    result = places.astype(np.uint64)
    outside = np.ones(len(result), dtype=bool)
    while outside.any():
        left, right = result[outside] >> half, result[outside] & mask
        for round_key in keys:
            mixed = (right + round_key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ (mixed >> np.uint64(32)) & mask
        result[outside] = left << half | right
        outside = result >= size
    return result.astype(np.int64)
