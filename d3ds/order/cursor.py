"""A source's cursor: which of its samples have been trained, and which come next.

Each epoch shuffles the source anew. The shuffles lie end to end, so place p is in epoch p // size.
A cursor marks the places that have been trained. It is told of samples and not of places, so it
stays right whatever a policy, a pool or an amendment did to their order.

A sample is *due* in an epoch if its place there is unmarked, it may be drawn, and none of its
tokens was trained in that epoch under another cut or seed.
"""

import base64
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Self

import numpy as np
from pyroaring import BitMap64

from d3ds.data.samples.parts import Cut
from d3ds.order.shuffle import permute
from d3ds.order.source import Source
from d3ds.rows import SHIFTS, row_ids, samples_of, shift_of_epoch, shifts_of
from d3ds_kernels.hashing import key_of

ABSENT = -1
"""Fills a slot's candidates where its source has too few left. The first is never absent."""

_SHORTEST_SCAN, LONGEST_SCAN = 64, 1 << 20
_PLACES_IN_AN_ESTIMATE = 1 << 16


@dataclass(frozen=True)
class Cursor:
    """The trained samples of one source. It is immutable, so a planner can draw ahead of it."""

    seed: int
    """The seed of the run that made it."""
    shuffle: int
    """The key of its shuffles."""
    size: int
    cut: Cut = field(default_factory=Cut)
    epoch: int = 0
    """It moves on once nothing is due in it and a sample of the next one has been trained."""
    offset: int = 0
    """All places before this one are marked."""
    ahead: BitMap64 = field(default_factory=BitMap64)
    """The marked places after `offset`. They are few, except with a pool, scores or a subset."""
    reserved: range = range(0)
    """Places that finer cuts leave alone, so that a later stage finds whole samples there."""
    shifted: range = range(0)
    """The epochs in which the samples are shifted along the text. Never the first."""
    others: tuple["Cursor", ...] = ()
    """The source's cursors under other cuts or seeds, while they hold places of this epoch."""
    trained: int = 0
    """How many samples this run has taken from the source."""
    trained_earlier: int = 0
    """How many of those were taken before the current stage."""
    scan: int = 0
    """Where the next search for due samples begins."""
    horizon: int = 0
    """For an order by scores: the end of the places whose samples it arranges."""

    def take(self, source: Source, count: int, pool: int = 1) -> tuple[np.ndarray, Self]:
        """Offer `pool` due samples for each of `count` slots, as [count, pool]. It marks nothing.

        The search goes round the epoch, so a sample that a pool has passed over is offered again
        once all others have been. The last samples of an epoch have no rivals.
        """
        blocks, epoch, scan = [], self.epoch, self.scan
        while count:
            first, end = self.open_places(epoch)
            goes_round = (pool > 1 or source.subset is not None) and first <= scan < end
            start, wanted = scan if goes_round else first, count * pool
            found = chain(
                self.due(source, range(start, end), wanted),
                self.due(source, range(first, start), wanted),
            )
            places, samples = _first(found, wanted)
            if len(samples):
                rows = row_ids(samples, shifts=self.shift_in(epoch))
                blocks.append(as_candidates(rows, count, pool))
                count, scan = count - len(blocks[-1]), int(places[-1]) + 1
            epoch += 1
        return np.concatenate(blocks), replace(self, scan=scan)

    def after(self, source: Source, rows: np.ndarray, may_repeat: bool = False) -> Self:
        """Mark each of `rows` in the first epoch that has its shift, and has not had it.

        With `may_repeat`, as for a curriculum, nothing is marked beyond the current epoch.
        """
        if not self.shifted:
            return self._marked(source, rows, self.epoch, may_repeat)._compacted(source)
        cursor, shifts, epochs = self, shifts_of(rows), range(self.epoch, self.epoch + SHIFTS)
        for shift in np.flatnonzero(np.bincount(shifts)):
            epoch = next((e for e in epochs if self.shift_in(e) == shift), self.epoch)
            cursor = cursor._marked(source, samples_of(rows[shifts == shift]), epoch, may_repeat)
        return cursor._compacted(source)

    def shift_in(self, epoch: int) -> int:
        return shift_of_epoch(epoch) if epoch in self.shifted else 0

    def _marked(self, source: Source, samples: np.ndarray, epoch: int, may_repeat: bool) -> Self:
        ahead, trained = self.ahead.copy(), self.trained + len(samples)
        (samples, turns), offset = np.unique(samples, return_counts=True), self.offset
        while len(samples):
            places = self.places_of(samples, epoch)
            is_new = ~self._is_marked(places) & ~self._is_overlapped(source, places, samples)
            new = places[is_new]
            if len(new) and (new.min(), new.max()) == (offset, offset + len(new) - 1):
                offset += len(new)  # the usual case, which needs no bitmap
            else:
                ahead |= as_bitmap(new)
            turns = turns * (not may_repeat) - is_new
            samples, turns, epoch = samples[turns > 0], turns[turns > 0], epoch + 1
        return replace(self, offset=offset, ahead=ahead, trained=trained)

    def skip(self, source: Source, count: int, estimate: bool = False) -> Self:
        """Pass over the next `count` due samples, in a time that does not grow with the epochs."""
        cursor = replace(self, trained=self.trained + count)
        while count > (left := cursor.left(source, cursor.epoch, estimate)):
            count -= left
            epoch = cursor.epoch + 1 + (count - 1) // source.drawable
            reserved = (other.reserved.start // other.size for other in cursor.others)
            epoch = min([epoch, *(later for later in reserved if later > cursor.epoch)])
            count -= (epoch - cursor.epoch - 1) * source.drawable
            cursor = cursor.at_epoch(epoch)
        return cursor._at_offset(cursor.place_after(source, cursor.epoch, count, estimate))

    def left(self, source: Source, epoch: int, estimate: bool = False) -> int:
        """Count the samples that are due in `epoch`. An estimate takes bounded time."""
        first, end = self.open_places(epoch)
        if first >= end:
            return 0
        if self.others or source.subset is not None:
            step = self.stride(estimate)
            chunks = self.due(source, range(first, end, step), LONGEST_SCAN)
            return step * sum(len(places) for places, _ in chunks)
        excluded = np.count_nonzero(~self._is_marked(self.places_of(source.excluded, epoch)))
        return end - first - self.ahead.range_cardinality(first, end) - int(excluded)

    def place_after(self, source: Source, epoch: int, count: int, estimate: bool = False) -> int:
        """Return the place after the next `count` due samples of `epoch`, or that epoch's end."""
        first, end = self.open_places(epoch)
        if not count or not (self.ahead or self.others or source.drawable < self.size):
            return min(first + count, end)
        step = self.stride(estimate)
        count = -(-count // step)
        for places, _ in self.due(source, range(first, end, step), count):
            if count <= len(places):
                return int(places[count - 1]) + 1
            count -= len(places)
        return end

    def first_open_epoch(self, source: Source) -> int:
        """Return the first epoch in which a sample is due."""
        return self.epoch if self._has_due(source) else self.epoch + 1

    def due(
        self, source: Source, places: range, expected: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the due places among those of one epoch, with their samples, in growing chunks."""
        for free, samples in self._free(source, places, expected):
            is_kept = source.is_in_subset(samples)
            yield free[is_kept], samples[is_kept]

    def is_due(self, source: Source, samples: np.ndarray, epoch: int) -> np.ndarray:
        """Tell which of these drawable samples are due in `epoch`."""
        places = self.places_of(samples, epoch)
        return ~self._is_marked(places) & ~self._is_overlapped(source, places, samples)

    def places_of(self, samples: np.ndarray, epoch: int) -> np.ndarray:
        key = key_of(self.shuffle, epoch)
        return epoch * self.size + permute(samples, self.size, key, inverse=True)

    def samples_at(self, places: np.ndarray, epoch: int) -> np.ndarray:
        return permute(places - epoch * self.size, self.size, key_of(self.shuffle, epoch))

    def is_reserved(self, places: np.ndarray) -> np.ndarray:
        return (self.reserved.start <= places) & (places < self.reserved.stop)

    def open_places(self, epoch: int) -> tuple[int, int]:
        """Return the first place of `epoch` that may be unmarked, and that epoch's end."""
        return max(self.offset, epoch * self.size), (epoch + 1) * self.size

    def stride(self, estimate: bool) -> int:
        """Return the distance between the places that a count looks at."""
        return -(-self.size // _PLACES_IN_AN_ESTIMATE) if estimate else 1

    def switched_to(self, new: "Cursor") -> "Cursor":
        """Go on under the cut and seed of the fresh cursor `new`, and remember what was trained."""
        cursors = [replace(self, others=()), *self.others]
        same = (cursor for cursor in cursors if (cursor.cut, cursor.seed) == (new.cut, new.seed))
        current = next(same, new)
        others = tuple(cursor for cursor in cursors if cursor is not current)
        counts: dict[str, Any] = {"trained": self.trained, "trained_earlier": self.trained_earlier}
        return replace(current, others=others, **counts).at_epoch(self.epoch)

    def shares_epoch_with_another_cut(self) -> bool:
        """Tell whether samples of another length have been trained in the current epoch."""
        return any(other.cut != self.cut and other.has_marks(self.epoch) for other in self.others)

    def to_json(self) -> dict[str, Any]:
        ahead = self.ahead.copy()
        ahead.run_optimize()
        return vars(self) | {
            "cut": list(self.cut),
            "ahead": base64.b64encode(ahead.serialize()).decode(),
            "reserved": [self.reserved.start, self.reserved.stop],
            "shifted": [self.shifted.start, self.shifted.stop],
            "others": [other.to_json() for other in self.others],
        }

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        parsed: dict[str, Any] = {
            "cut": Cut(*values["cut"]),
            "ahead": BitMap64.deserialize(base64.b64decode(values["ahead"])),
            "reserved": range(*values["reserved"]),
            "shifted": range(*values["shifted"]),
            "others": tuple(map(cls.from_json, values["others"])),
        }
        return cls(**values | parsed)

    def _has_due(self, source: Source) -> bool:
        chunks = self.due(source, range(*self.open_places(self.epoch)), 1)
        return any(len(places) for places, _ in chunks)

    def _free(
        self, source: Source, span: range, expected: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Like `due`, but with the samples outside a subset, which a later stage may train."""
        epoch, length = span.start // self.size, max(expected, _SHORTEST_SCAN)
        while span:
            chunk, span = span[: min(length, LONGEST_SCAN)], span[min(length, LONGEST_SCAN) :]
            places, length = np.arange(chunk.start, chunk.stop, chunk.step), 2 * length
            if self.ahead.range_cardinality(chunk.start, chunk.stop):
                places = _places_in(BitMap64(chunk) - self.ahead)
            samples = self.samples_at(places, epoch)
            if self.others or len(source.excluded):
                is_out = source.is_excluded(samples) | self._is_overlapped(source, places, samples)
                places, samples = places[~is_out], samples[~is_out]
            yield places, samples

    def _is_marked(self, places: np.ndarray) -> np.ndarray:
        is_marked = places < self.offset
        if self.ahead and (found := as_bitmap(places) & self.ahead):
            is_marked |= np.isin(places, _places_in(found))
        return is_marked

    def _is_overlapped(self, source: Source, places: np.ndarray, samples: np.ndarray) -> np.ndarray:
        """Tell which samples, at places of one epoch, share a token that another cursor holds."""
        found = np.zeros(len(samples), bool)
        for other in self.others if len(samples) else ():
            rows, theirs = np.arange(len(samples)), samples
            if other.cut != self.cut:
                assert source.overlaps is not None
                rows, theirs = source.overlaps(samples, self.cut, other.cut)
            their_places = other.places_of(theirs, int(places[0]) // self.size)
            is_held = other._is_marked(their_places) | other.is_reserved(their_places)
            if other.cut < self.cut:  # it has passed over our reserved places, not trained them
                is_held &= ~self.is_reserved(places[rows])
            found[rows[is_held]] = True
        return found

    def _compacted(self, source: Source) -> Self:
        """Move the epoch and the offset past all that is done, so that `ahead` stays small."""
        cursor = self
        while cursor.has_marks(cursor.epoch + 1) and not cursor._has_due(source):
            cursor = cursor.at_epoch(cursor.epoch + 1)
        if not cursor.ahead:
            return cursor
        first, end = cursor.open_places(cursor.epoch)
        end = min(end, cursor.ahead.max() + 1)
        free = (
            int(places[0])
            for places, _ in cursor._free(source, range(first, end), 1)
            if len(places)
        )
        return cursor._at_offset(next(free, end))

    def _at_offset(self, offset: int) -> Self:
        ahead = self.ahead
        if ahead and ahead.min() < offset:
            ahead = ahead.copy()
            ahead.remove_range(0, offset)
        return replace(self, offset=max(offset, self.offset), ahead=ahead)

    def at_epoch(self, epoch: int) -> Self:
        """Mark all places of earlier epochs."""
        others = (other.at_epoch(epoch) for other in self.others)
        held = tuple(o for o in others if o.has_marks(epoch) or o.reserved.stop > epoch * o.size)
        return replace(self, epoch=epoch, others=held)._at_offset(epoch * self.size)

    def first_untouched_epoch(self) -> int:
        """Return the first epoch from which on no cut or seed has marked or reserved a place."""
        cursors = (self, *self.others)
        ends = (
            max(c.offset, c.reserved.stop, c.ahead.max() + 1 if c.ahead else 0) for c in cursors
        )
        return max(-(-end // cursor.size) for end, cursor in zip(ends, cursors, strict=True))

    def has_marks(self, epoch: int) -> bool:
        """Tell whether it has marked a place of `epoch` or of a later one."""
        return max(self.offset - 1, self.ahead.max() if self.ahead else -1) >= epoch * self.size


def as_candidates(samples: np.ndarray, count: int, pool: int) -> np.ndarray:
    """Deal `samples` to up to `count` slots, as [slots, pool]. The earliest come first in each."""
    slots = min(count, len(samples))
    padded = np.full(slots * pool, ABSENT)
    padded[: len(samples)] = samples
    return padded.reshape(pool, slots).T


def _first(chunks: Iterator[tuple[np.ndarray, np.ndarray]], count: int) -> np.ndarray:
    """Join pairs of arrays until they hold `count` entries, as [2, up to count]."""
    found, missing = [np.empty((2, 0), np.int64)], count
    for pair in chunks:
        found.append(np.stack(pair))
        if (missing := missing - len(pair[0])) <= 0:
            break
    return np.concatenate(found, axis=1)[:, :count]


def as_bitmap(places: np.ndarray) -> BitMap64:
    return BitMap64(array("Q", np.sort(places).astype(np.uint64).tobytes()), optimize=False)


def _places_in(bitmap: BitMap64) -> np.ndarray:
    return np.asarray(bitmap.to_array()).astype(np.int64)
