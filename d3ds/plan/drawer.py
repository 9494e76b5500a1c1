"""Keeping an order's cursors in step with the windows that are planned and trained."""

from dataclasses import replace

import numpy as np

from d3ds.order.base import Draw, Order
from d3ds.order.context import spread
from d3ds.order.state import OrderState
from d3ds.plan.position import PlannedWindow
from d3ds.rows import pieces_in


class Drawer:
    """Holds the state of an order on rank 0, and draws each window once.

    The cursors have marked the samples of all steps before `step`, which lies in the current
    window or at its end. The rest of that window is marked only in a copy, from which the next is
    drawn. So a checkpoint or an amendment can always tell trained samples from planned ones.
    """

    def __init__(self, order: Order, state: OrderState, step: int, pool: int) -> None:
        self._order, self._state, self._step, self._pool = order, state, step, pool
        self._next: tuple[tuple[int, int], Draw, int] | None = None

    def state_at(self, window: PlannedWindow, step: int) -> OrderState:
        """Return the state with the steps of the current `window` marked, up to `step`."""
        if step <= self._step:
            return self._state
        return self._order.after(self._state, window.used(self._step, step))

    def draw(self, window: PlannedWindow, stop: int) -> Draw:
        """Draw the window after the current one, ending by `stop`."""
        start = window.end
        if self._next is None or self._next[0] != (start, stop):
            state = self.state_at(window, start)
            if state.unfinished:
                drawn = self._unfinished(state, start, stop)
                self._next = (start, stop), drawn, start + len(drawn.samples)
            else:
                self._next = (start, stop), self._order.draw(state, start, stop, self._pool), start
        return self._next[1]

    def advance(self) -> None:
        """Make the window that was drawn last the current one."""
        assert self._next is not None
        _, drawn, self._step = self._next
        self._state, self._next = drawn.state, None

    def _unfinished(self, state: OrderState, start: int, stop: int) -> Draw:
        """Draw the pieces that an amendment has left. Their samples are marked already."""
        order, left = self._order, np.array(state.unfinished)
        pieces = pieces_in(left)
        width = order.segments.at(start).batch_size * order.oversample * pieces
        steps = min(len(left) // width, len(order.segments.of_one_size(start, stop)[0]))
        if steps:
            rows, left = np.split(left, [steps * width])
            return Draw(rows.reshape(steps, width), replace(state, unfinished=left.tolist()))
        # New samples fill the last step. Pieces that do not add up to a sample cannot fit.
        kept = left[: len(left) - len(left) % pieces]
        drawn = order.draw(replace(state, unfinished=[]), start, start + 1)
        new = drawn.samples[:, : (width - len(kept)) // pieces]
        row = np.concatenate([kept[None], spread(new, pieces, None)], axis=1)
        return replace(drawn, samples=row, state=order.after(drawn.state, new).with_rest_put_back())
