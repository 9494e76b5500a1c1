"""Shuffles that keep no table: a keyed permutation gives the sample at any place."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from d3ds.order.ramp import BatchSizes, Ramp
from d3ds_kernels.hashing import key_of

_FEISTEL_ROUNDS = 8
_SCANNED_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Shuffle:
    """Every sample once per epoch, in a new order each time. A batch may span two epochs."""

    size: int
    batch_size: int
    seed: int
    ramp: Ramp = ()

    @cached_property
    def sizes(self) -> BatchSizes:
        return BatchSizes(self.batch_size, self.ramp)

    @property
    def epoch(self) -> int:
        return self.size

    def batches(self, start: int, stop: int) -> np.ndarray:
        draws = np.arange(self.sizes.drawn_before(start), self.sizes.drawn_before(stop))
        return self.at(draws).reshape(-1, self.sizes.at(start))

    def allowed(self) -> np.ndarray:
        return np.arange(self.size)

    def at(self, draws: np.ndarray) -> np.ndarray:
        return draw(draws, self.size, key_of("shuffle", self.seed))

    def places_in(self, epoch: int, ids: np.ndarray) -> np.ndarray:
        """Where in that epoch these samples are drawn."""
        return permute(ids, self.size, key_of(key_of("shuffle", self.seed), epoch), inverse=True)


class ShuffleRest:
    """The samples of one source that a `Shuffle` of many has yet to draw in its current epoch.

    It goes through a shuffle of the source, and passes over the samples that were drawn. It keeps
    only a count for each block that it has seen, so it needs no table either.

    Args:
        drawn: How many samples `shuffle` has drawn in all.
        ids: The source's.
        first: How many of them it has drawn, over all epochs.
    """

    def __init__(self, shuffle: Shuffle, drawn: int, ids: range, first: int) -> None:
        self._shuffle, self._ids = shuffle, ids
        self._epoch, self._place = divmod(drawn, shuffle.size)
        self._starts = [first]
        self.end = (self._epoch + 1) * len(ids)
        """The source's first draw of the next epoch."""

    def at(self, draws: np.ndarray) -> np.ndarray:
        """The samples, numbered within the source, of its draws from `first` until `end`."""
        while len(draws) and self._starts[-1] <= draws.max():
            self._starts.append(self._starts[-1] + len(self._block(len(self._starts) - 1)))
        blocks, samples = np.searchsorted(self._starts, draws, side="right") - 1, draws.copy()
        for block in np.unique(blocks).tolist():
            within = blocks == block
            samples[within] = self._block(block)[draws[within] - self._starts[block]]
        return samples

    def _block(self, number: int) -> np.ndarray:
        size, start = len(self._ids), number * _SCANNED_AT_ONCE
        assert start < size, "the ledger does not follow the shuffle"
        key = key_of("rest", self._shuffle.seed, self._ids.start)
        samples = permute(np.arange(start, min(start + _SCANNED_AT_ONCE, size)), size, key)
        places = self._shuffle.places_in(self._epoch, self._ids.start + samples)
        return samples[places >= self._place]


@dataclass(frozen=True)
class UnmixedShuffle:
    """A shuffle of batches that each hold one source only. The sources' ids follow one another."""

    samples: Sequence[int]
    """Of each source."""
    batch_size: int
    seed: int
    epoch = None  # what does not fill a batch waits for the source's next one
    ramp = ()

    @cached_property
    def sizes(self) -> BatchSizes:
        return BatchSizes(self.batch_size, self.ramp)

    def batches(self, start: int, stop: int) -> np.ndarray:
        per_round = np.array(self.samples) // self.batch_size
        first_slots, steps = np.cumsum([0, *per_round]), np.arange(start, stop)
        slots = draw(steps, int(first_slots[-1]), key_of("batches", self.seed))
        ids = np.empty((len(steps), self.batch_size), np.int64)
        for part, size in enumerate(self.samples):
            own = (first_slots[part] <= slots) & (slots < first_slots[part + 1])
            numbers = (
                steps[own] // first_slots[-1] * per_round[part] + slots[own] - first_slots[part]
            )
            draws = numbers[:, None] * self.batch_size + np.arange(self.batch_size)
            places = draw(draws.ravel(), size, key_of("part", self.seed, part))
            ids[own] = sum(self.samples[:part]) + places.reshape(draws.shape)
        return ids


def draw(draws: np.ndarray, size: int, key: int) -> np.ndarray:
    """The items at these places of an endless run of shuffles of range(size)."""
    epochs, places = np.divmod(draws, size)
    for epoch in np.unique(epochs):
        within = epochs == epoch
        places[within] = permute(places[within], size, key_of(key, int(epoch)))
    return places


def permute(places: np.ndarray, size: int, key: int, inverse: bool = False) -> np.ndarray:
    """A keyed permutation of range(size): a Feistel network, applied until it lands inside."""
    half = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = [np.uint64(key_of(key, round_)) for round_ in range(_FEISTEL_ROUNDS)]
    result = places.astype(np.uint64)
    outside = np.ones(len(result), dtype=bool)
    while outside.any():
        left, right = result[outside] >> half, result[outside] & mask
        if inverse:  # the same rounds backwards, on swapped halves
            left, right = right, left
        for round_key in reversed(keys) if inverse else keys:
            mixed = (right + round_key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ (mixed >> np.uint64(32)) & mask
        result[outside] = right << half | left if inverse else left << half | right
        outside = result >= size
    return result.astype(np.int64)
