"""Orders that follow scores: a static order of each epoch, and a curriculum.

Both choose within a group of sources. Sources without weights form one group, so their scores
decide across sources. With weights each source is a group by itself, so the shares hold as well.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from d3ds.config.order import OrderConfig
from d3ds.order.cursor import Cursor, as_candidates
from d3ds.order.shuffle import permute
from d3ds.order.source import Source
from d3ds.order.static import arrange
from d3ds_kernels.hashing import key_of

_PACING_STAIRS = 4


@dataclass(frozen=True)
class Group:
    """Sources whose samples are ranked together."""

    sources: Sequence[Source]
    first_ids: np.ndarray

    def drawable_ids(self, seed: int) -> np.ndarray:
        """Return the ids shuffled, or ties would favour the first source."""
        pairs = zip(self.first_ids, self.sources, strict=True)
        ids = np.concatenate([first + source.drawable_samples() for first, source in pairs])
        return ids[permute(np.arange(len(ids)), len(ids), key_of("ties", seed))]

    def split(self, ids: np.ndarray) -> list[np.ndarray]:
        """For each source, tell which of `ids` are its own."""
        owners = np.searchsorted(self.first_ids, ids, side="right") - 1
        return [owners == number for number in range(len(self.sources))]


class StaticOrder:
    """Trains the samples that a shuffle would draw in the rest of an epoch, arranged by score.

    A sample's rank comes from the arrangement of its whole group, so the pattern spans a run
    however short that is, and goes on through an amendment.
    """

    def __init__(self, scores: Callable[[], np.ndarray], settings: OrderConfig, seed: int) -> None:
        self._scores, self._settings, self._seed = scores, settings, seed
        self._queues: dict[str, tuple[object, np.ndarray]] = {}

    def take(
        self,
        group: Group,
        cursors: list[Cursor],
        count: int,
        pool: int,
        needs: Callable[[], np.ndarray],
        epochs: list[int] | None,
    ) -> tuple[np.ndarray, list[Cursor]]:
        """Offer `pool` ids for each of `count` slots. The cursors it returns have marked some.

        `needs` gives the samples that the stage will still draw from each source, these included.
        `epochs` are those of a joint epoch.
        """
        blocks, taken = [], np.zeros(len(cursors), np.int64)
        while True:
            pairs = list(zip(group.sources, cursors, strict=True))
            current = epochs or [cursor.first_open_epoch(source) for source, cursor in pairs]
            scan, ids = self._next_due(group, cursors, current, count * pool)
            if not len(ids):
                wanted = np.maximum(needs() - taken, count if epochs is None else 0)
                cursors = [
                    replace(cursor, horizon=cursor.place_after(source, epoch, int(n)), scan=0)
                    for (source, cursor), epoch, n in zip(pairs, current, wanted, strict=True)
                ]
                continue
            cursors = [replace(cursor, scan=scan) for cursor in cursors]
            blocks.append(as_candidates(ids, count, pool))
            if not (count := count - len(blocks[-1])):
                return np.concatenate(blocks), cursors
            for number, is_own in enumerate(group.split(ids)):
                samples = ids[is_own] - group.first_ids[number]
                cursors[number] = cursors[number].after(group.sources[number], samples)
                taken[number] += len(samples)

    def _next_due(
        self, group: Group, cursors: list[Cursor], epochs: list[int], count: int
    ) -> tuple[int, np.ndarray]:
        """Return the queue's first `count` due ids, and the index of the first."""
        queue, start, length = self._queue(group, cursors, epochs), cursors[0].scan, 2 * count
        while True:
            ids = queue[start : start + length]
            is_due = np.zeros(len(ids), bool)
            for number, is_own in enumerate(group.split(ids)):
                samples, source = ids[is_own] - group.first_ids[number], group.sources[number]
                is_due[is_own] = cursors[number].is_due(source, samples, epochs[number])
            due = np.flatnonzero(is_due)[:count]
            if len(due) == count or start + length >= len(queue):
                return start + int(due[0] if len(due) else 0), ids[due]
            length *= 2

    def _queue(self, group: Group, cursors: list[Cursor], epochs: list[int]) -> np.ndarray:
        """Return the ids that lie before their cursors' horizons, arranged."""
        spans = [range(epoch * c.size, c.horizon) for c, epoch in zip(cursors, epochs, strict=True)]
        name, version = group.sources[0].key, (spans, [cursor.shuffle for cursor in cursors])
        if not any(spans):
            return np.empty(0, np.int64)
        if self._queues.get(name, [None])[0] != version:
            ids = group.drawable_ids(key_of(self._seed, max(epochs)))
            is_drawn = np.zeros(len(ids), bool)
            for number, is_own in enumerate(group.split(ids)):
                samples = ids[is_own] - group.first_ids[number]
                places = cursors[number].places_of(samples, epochs[number])
                is_drawn[is_own] = places < spans[number].stop
            # Blocks and noise are given in places of the trained order, which skips the others.
            scale, settings = len(ids) / max(is_drawn.sum(), 1), self._settings
            jitter = settings.jitter and round(settings.jitter * scale)
            scaled = settings.model_copy(
                update={"jitter": jitter, "gumbel": settings.gumbel * scale}
            )
            order = arrange(self._scores()[ids], scaled, key_of("order", self._seed, max(epochs)))
            self._queues[name] = version, ids[order][is_drawn[order]]
        return self._queues[name][1]


class Curriculum:
    """Draws each batch afresh from a growing share of the samples, so samples can repeat."""

    def __init__(
        self, scores: Callable[[], np.ndarray], settings: OrderConfig, seed: int, steps: int
    ) -> None:
        self._scores, self._settings, self._seed, self._steps = scores, settings, seed, steps
        self._ranked: dict[str, np.ndarray] = {}

    def take(self, group: Group, step: int, count: int, pool: int) -> np.ndarray:
        """Offer `pool` ids for each of a step's `count` slots."""
        ranked = self._ranking(group)
        size = min(max(round(self._share(step) * len(ranked)), count), len(ranked))
        key = key_of("curriculum", self._seed, step, group.sources[0].key)
        places = np.arange(max(min(count * pool, size), count)) % size
        return as_candidates(ranked[permute(places, size, key)], count, pool)

    def _share(self, step: int) -> float:
        settings = self._settings
        progress = min(step / (settings.pacing_share * self._steps), 1)
        if settings.pacing == "root":
            progress = math.sqrt(progress)
        elif settings.pacing == "stepwise":
            progress = math.floor(progress * _PACING_STAIRS) / _PACING_STAIRS
        return settings.start_share + (1 - settings.start_share) * progress

    def _ranking(self, group: Group) -> np.ndarray:
        name = group.sources[0].key
        if name not in self._ranked:
            ids = group.drawable_ids(self._seed)
            lowest_first = (self._settings.method == "easy_to_hard") == self._settings.ascending
            scores = self._scores()[ids] * (1 if lowest_first else -1)
            self._ranked[name] = ids[np.argsort(scores, kind="stable")]
        return self._ranked[name]
