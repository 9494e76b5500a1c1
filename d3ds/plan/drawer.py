"""Keeping an order's cursors in step with the windows that are planned and trained."""

from d3ds.order.base import Draw, Order
from d3ds.order.state import OrderState
from d3ds.plan.position import PlannedWindow


class Drawer:
    """Holds the state of an order on rank 0, and draws each window once.

    The cursors have marked the samples of all steps before `step`, which lies in the current
    window or at its end. The rest of that window is marked only in a copy, from which the next is
    drawn. So a checkpoint or an amendment can always tell trained samples from planned ones.
    """

    def __init__(self, order: Order, state: OrderState, step: int, pool: int) -> None:
        self._order, self._state, self._step, self._pool = order, state, step, pool
        self._next: tuple[tuple[int, int], Draw] | None = None

    def state_at(self, window: PlannedWindow, step: int) -> OrderState:
        """Return the state with the steps of the current `window` marked, up to `step`."""
        if step <= self._step:
            return self._state
        return self._order.after(self._state, window.used(self._step, step))

    def draw(self, window: PlannedWindow, stop: int) -> Draw:
        """Draw the window after the current one, ending by `stop`."""
        key = (window.end, stop)
        if self._next is None or self._next[0] != key:
            state = self.state_at(window, window.end)
            self._next = key, self._order.draw(state, window.end, stop, self._pool)
        return self._next[1]

    def advance(self) -> None:
        """Make the window that was drawn last the current one."""
        assert self._next is not None
        (self._step, _), drawn = self._next
        self._state, self._next = drawn.state, None
