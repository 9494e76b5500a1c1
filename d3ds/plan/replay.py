"""`policy: replay`: another run's order as this run's."""

from collections import deque
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.errors import D3dsError
from d3ds.order.base import Draw, FixedOrder, Order
from d3ds.order.state import OrderState
from d3ds.store.identity import check_identity
from d3ds.store.reader import Store, find_root

_SHARED_KEYS = ("samples", "data", "the content of the data")


class ReplayedOrder(FixedOrder):
    """Draws what another run's store holds, and keeps the cursors of this run's `own` order.

    The model, the seed and the window may differ from that run's. Sample ids must mean the same.
    """

    def __init__(self, path: Path, identity: dict[str, Any], own: Order) -> None:
        super().__init__(self._stored, own.segments, own.steps, own.oversample, own.epoch)
        self._path, self._identity, self._own = path, identity, own

    def check(self, reads_all: bool = False) -> None:
        """Refuse an order that is of other data or batch sizes, too short, or damaged."""
        store, refusal = self._store, f"cannot replay {self._path}"
        shared = {key: self._identity[key] for key in _SHARED_KEYS if key in self._identity}
        check_identity(refusal, store.identity, shared)
        for step, _ in sorted([*self.segments.batch_sizes, *store.batch_sizes()]):
            size, theirs = self.segments.at(step).batch_size, store.batch_size_at(step)
            if size != theirs and step < (self.steps or store.planned_steps()):
                raise D3dsError(
                    f"{refusal}: its step {step + 1} had {theirs} sequences, not {size}. "
                    "Give that run's batch_size and batch_ramp."
                )
        self._require(self.steps or 0)
        if reads_all:
            deque(store.batches(0, self.steps or 0), maxlen=0)

    def draw(self, state: OrderState, start: int, stop: int, pool: int = 1) -> Draw:
        drawn = super().draw(state, start, stop, pool)
        return replace(drawn, state=state.without_epochs())

    def begin(self, state: OrderState, step: int = 0) -> OrderState:
        return self._own.begin(state, step)

    def after(self, state: OrderState, ids: np.ndarray) -> OrderState:
        return self._own.after(state, ids)

    @cached_property
    def _store(self) -> Store:
        return Store(find_root(self._path))

    def _require(self, steps: int) -> None:
        if steps > (planned := self._store.planned_steps()):
            raise D3dsError(
                f"cannot replay {steps} steps: {self._store.root} holds the order of {planned}"
            )

    def _stored(self, start: int, stop: int) -> np.ndarray:
        self._require(stop)
        return np.array(list(self._store.batches(start, stop)))
