"""`policy: replay`: another run's order as this run's."""

from collections import deque
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.errors import D3dsError
from d3ds.order.base import Draw, Order
from d3ds.order.segments import Segments
from d3ds.order.state import OrderState
from d3ds.rows import pieces_in, samples_of
from d3ds.store.identity import check_identity
from d3ds.store.reader import Store, find_root

_SHARED_KEYS = ("samples", "data", "the content of the data")


class ReplayedOrder(Order):
    """Draws what another run's store holds, and keeps the cursors of this run's `own` order.

    The model, the seed and the window may differ from that run's. Sample ids must mean the same.
    """

    def __init__(self, path: Path, identity: dict[str, Any], own: Order) -> None:
        # The store tells how each step's samples were cut, whatever this run's own ramp is.
        self.segments, self.steps = Segments(own.segments.batch_sizes), own.steps
        self.oversample, self.epoch = own.oversample, own.epoch
        self._path, self._identity, self._own = path, identity, own

    def check(self, reads_all: bool = False) -> None:
        """Refuse an order that is of other data or batch sizes, too short, or damaged."""
        store, refusal = self._store, f"cannot replay {self._path}"
        shared = {key: self._identity[key] for key in _SHARED_KEYS if key in self._identity}
        check_identity(refusal, store.identity, shared)
        self._require(self.steps or 0)
        for step, _ in sorted([*self.segments.batch_sizes, *store.batch_sizes()]):
            if step < (self.steps or store.planned_steps()):
                [row], size = store.rows(step, step + 1), self.segments.at(step).batch_size
                if (theirs := len(row) // pieces_in(row)) != size:
                    raise D3dsError(
                        f"{refusal}: its step {step + 1} had {theirs} sequences, not {size}. "
                        "Give that run's batch_size and batch_ramp."
                    )
        if reads_all:
            deque(store.batches(0, self.steps or 0), maxlen=0)

    def draw(self, state: OrderState, start: int, stop: int, pool: int = 1) -> Draw:
        changes = (step for step, _ in self._store.batch_sizes() if step > start)
        end = self._window_end(start, min([stop, *changes]), self._left_by_count(start))
        self._require(end)
        return Draw(np.array(list(self._store.rows(start, end))), state.without_epochs())

    def begin(self, state: OrderState, step: int = 0) -> OrderState:
        return self._own.begin(state, step)

    def after(self, state: OrderState, ids: np.ndarray) -> OrderState:
        return self._own.after(state, samples_of(ids))

    @cached_property
    def _store(self) -> Store:
        return Store(find_root(self._path))

    def _require(self, steps: int) -> None:
        if steps > (planned := self._store.planned_steps()):
            raise D3dsError(
                f"cannot replay {steps} steps: {self._store.root} holds the order of {planned}"
            )
