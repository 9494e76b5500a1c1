"""`schedule.pool`: several candidates for each slot of an order, of which one will be trained.

The order only says which source each slot takes, so weights, epochs and steps stay as they are.
The candidates are samples of that source which have not been trained in its current epoch.
"""

import base64
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from numcodecs import Zstd

from d3ds.errors import D3dsError
from d3ds.order.base import Order
from d3ds.order.mixture import Mixture, MixtureComponent
from d3ds.order.ramp import OneSize
from d3ds.order.shuffle import Shuffle, permute
from d3ds.order.steered import Steered
from d3ds_kernels.hashing import key_of

ABSENT = -1
"""In place of a candidate, where a source has too few left. The first is never absent."""

_LONGEST_SCAN = 1 << 22


def pooled_sources(order: Order, sizes: Sequence[int]) -> Sequence[MixtureComponent]:
    """The sources that a pool over `order` draws from. `sizes` are the dataset's, if it has any."""
    if isinstance(order, OneSize):
        return pooled_sources(order.order, sizes)
    if isinstance(order, Mixture | Steered):
        return order.components
    if not isinstance(order, Shuffle):
        raise D3dsError(
            "schedule.pool needs a shuffle or a mixture of map-style data. Leave it out with an "
            "iterable dataset, an order by scores or of your own, or unmixed_batches"
        )
    sizes = list(sizes) or [order.size]
    firsts = np.cumsum([0, *sizes]).tolist()
    return [MixtureComponent("", firsts[n], size, size) for n, size in enumerate(sizes)]


class Pool:
    """Offers `size` candidates for each slot. It counts each sample's turns, in a byte each."""

    def __init__(self, sources: Sequence[MixtureComponent], size: int, seed: int) -> None:
        self._sources, self._size, self._seed = sources, size, seed
        self._firsts = np.array([source.first_id for source in sources])
        self.restore(None)

    def candidates(self, slots: np.ndarray, planned: Sequence[np.ndarray] = ()) -> np.ndarray:
        """[L, size * B] for the batches [L, B]. Slot j has every B-th column from j on.

        `planned` are windows that come before, and that `count` has not been given yet.
        """
        found, owners = np.empty((slots.size, self._size), np.int64), self._owners(slots)
        with ExitStack() as uncount:
            for batches in planned:
                self.count(batches)
                uncount.callback(self.count, batches, -1)
            for number in np.unique(owners).tolist():
                own = owners == number
                found[own] = np.concatenate(list(self._offers(number, int(own.sum()))))
        return found.reshape(*slots.shape, -1).transpose(0, 2, 1).reshape(len(slots), -1)

    def count(self, batches: np.ndarray, times: int = 1) -> None:
        np.add.at(self._turns, batches.ravel().astype(np.int64), np.int8(times))
        self._totals += times * np.bincount(self._owners(batches), minlength=len(self._totals))

    def state(self) -> dict[str, Any]:
        packed = base64.b64encode(Zstd(level=1).encode(self._turns))
        return {"turns": packed.decode(), "totals": self._totals.tolist()}

    def restore(self, state: dict[str, Any] | None) -> None:
        last_ids = [each.ids(np.array([each.size - 1]))[0] for each in self._sources if each.size]
        self._turns = np.zeros(max(last_ids) + 1, np.int8)
        self._totals = np.zeros(len(self._sources), np.int64)
        if state is not None:  # an amendment may have added sources since
            turns = np.frombuffer(Zstd().decode(base64.b64decode(state["turns"])), np.int8)
            self._turns = np.append(turns, self._turns[len(turns) :])
            self._totals[: len(state["totals"])] = state["totals"]

    def _owners(self, batches: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._firsts, batches.ravel(), side="right") - 1

    def _offers(self, number: int, slots: int) -> Iterator[np.ndarray]:
        """Rows of candidates for these slots of one source: a block for each epoch they reach."""
        epoch, trained = divmod(int(self._totals[number]), self._sources[number].size)
        while slots:
            # Past all that earlier windows were offered: it comes again after the rest has.
            due = self._due(number, epoch, trained * self._size, slots * self._size)
            taken = min(slots, len(due))
            padded = np.pad(due, (0, taken * self._size - len(due)), constant_values=ABSENT)
            yield padded.reshape(self._size, taken).T
            slots, epoch, trained = slots - taken, epoch + 1, 0

    def _due(self, number: int, epoch: int, start: int, wanted: int) -> np.ndarray:
        """Samples that have yet to be trained in `epoch`, in its shuffle from `start` on."""
        source, key = self._sources[number], key_of("pool", self._seed, number, epoch)
        found, scanned, length = np.empty(0, np.int64), 0, wanted
        while len(found) < wanted and scanned < source.size:
            places = start + np.arange(scanned, min(scanned + length, source.size))
            ids = source.ids(permute(places % source.size, source.size, key))
            ahead = self._turns[ids] - np.array(epoch).astype(np.int8)  # both wrap round alike
            found = np.append(found, ids[ahead <= 0])
            scanned, length = scanned + length, min(2 * length, _LONGEST_SCAN)
        return found[:wanted]
