"""The window loop: draw a window, plan it, commit it, and count its steps."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from d3ds.order.base import Draw, Order
from d3ds.order.context import spread
from d3ds.order.cursor import ABSENT
from d3ds.order.state import OrderState
from d3ds.plan.builder import PlanBuilder
from d3ds.plan.drawer import Drawer
from d3ds.plan.plan_store import PlanStore
from d3ds.plan.position import PlannedWindow, Position, digest
from d3ds.plan.runner import PolicyRunner
from d3ds.policies.diagnostics import diagnose
from d3ds.rows import pieces_in
from d3ds.window import Arrays, Window, window_seed

_TIMED = ("probe", "sketch", "all_reduce", "solve")
_MOST_IDS_IN_A_STATE = 1 << 15  # a larger window is read from the store
_MOST_PIECES_IN_A_WINDOW = 1 << 24  # every rank holds their ids


class Planner:
    """Knows where a run stands in its data, and which batches come next. It holds no model.

    All ranks run it in step, and hold the same `position`. Only rank 0 holds the cursors, draws,
    and has a `store`.
    """

    def __init__(
        self, order: Order, runner: PolicyRunner, seed: int, store: PlanStore | None = None
    ) -> None:
        self.order, self.runner, self.store, self._seed = order, runner, store, seed
        self.position = Position()
        self.figures: dict[str, float] = {}
        """Figures of the latest window, for loggers."""
        self._on_rank_zero = runner.team.on_rank_zero
        self._drawer: Drawer | None = None

    def start(self, state: OrderState, position: Position | None = None) -> None:
        """Go on from a state that `order.begin` has seen. Only rank 0 needs to call it."""
        self.position = position or Position()
        self._drawer = Drawer(self.order, state, self.position.step, self.runner.schedule.pool)

    def order_state(self) -> OrderState:
        """Return the state with all trained samples marked. Only rank 0 can."""
        return self._started_drawer().state_at(self.position.window, self.position.step)

    def state(self) -> dict[str, Any]:
        """Return all that a resumed planner needs, in plain JSON values."""

        def on_rank_zero() -> dict[str, Any]:
            position = self.position
            with_samples = not self.store or position.window.samples.size <= _MOST_IDS_IN_A_STATE
            return {
                "step": position.step,
                "history": position.history,
                "window": position.window.to_json(with_samples),
                "order": self.order_state().to_json(),
            }

        return dict(self._on_rank_zero(on_rank_zero))

    def restore(self, saved: dict[str, Any], is_amended: bool, keeps_later_steps: bool) -> None:
        """Go on from a `state()`. An amendment ends its window, and takes up the new settings."""

        def on_rank_zero() -> Position:
            step, state = saved["step"], OrderState.from_json(saved["order"])
            window = self._saved_window(saved["window"], step)
            if is_amended:
                if pieces_in(window.samples) > 1:  # else the rest was never marked
                    rest = window.rows(step, window.end).tolist()
                    state = replace(state, unfinished=[*rest, *state.unfinished])
                window, state = window.ending_at(step), self.order.begin(state, step)
            elif window.index >= 0 and not window.samples.size:  # the store has lost the window
                state = state.with_rest_put_back()
            position = Position(step, saved["history"], window)
            if self.store:
                self.store.resume(position, keeps_later_steps)
            self.start(state, position)
            return position

        self.position = self._on_rank_zero(on_rank_zero)

    def upcoming(self, stop: int, step_size: float = 0, content: Sequence[str] = ()) -> np.ndarray:
        """Return the batches that are planned and not yet trained. With none, plan a window.

        No window goes beyond step `stop`. `content` is what sample ids do not tell of the samples.
        """
        position = self.position
        if position.step == position.window.end:
            history = digest(position.history, *content) if content else position.history
            position.window, self.figures = self._next_window(history, stop, step_size)
            if self._drawer:
                self._drawer.advance()
        return position.window.samples[position.step - position.window.first_step :]

    def plan_ahead(self, stop: int) -> None:
        """Start on the next window in a second thread, if the policy and the order allow that."""
        current = self.position.window
        is_free = self.runner.plans_ahead and self.order.steering is None
        if is_free and self.position.step < current.end < stop:
            samples = self._on_rank_zero(lambda: self._draw(stop).samples)
            drawn = PlannedWindow(current.index + 1, current.end, samples, memory=current.memory)
            self.runner.start_ahead(self._for_policies(drawn, stop, 0), drawn.index)

    def count_step(self, *trained_with: Any) -> None:
        """Count the next batch as trained. `trained_with` is what else decided the new weights."""
        position = self.position
        samples = position.window.samples[position.step - position.window.first_step]
        position.history = digest(position.history, samples, *trained_with)
        position.step += 1
        if self.store:
            self.store.record_trained(position.step)

    def windows(self, stop: int, step_size: float = 0) -> Iterator[np.ndarray]:
        """Yield each window's batches up to step `stop`, for a caller with no model."""
        while self.position.step < stop:
            batches = self.upcoming(stop, step_size)
            self.plan_ahead(stop)
            yield batches
            self.position.step = self.position.window.end

    def open(self) -> None:
        """Lock the store as a loop starts, and check that it still holds the current window."""
        if self.store:
            self.store.check(self.position.window)
            self.store.record_trained(self.position.step)

    def close(self) -> None:
        if self.store:
            self.store.close()

    def _started_drawer(self) -> Drawer:
        if self._drawer is None:
            self.start(self.order.begin(OrderState()), self.position)
        assert self._drawer is not None
        return self._drawer

    def _draw(self, stop: int) -> Draw:
        current = self.position.window
        segment, length = (
            self.order.segments.at(current.end),
            self.runner.schedule.length_at(current.end),
        )
        if segment.pieces > 1:
            length = min(
                length, max(_MOST_PIECES_IN_A_WINDOW // (segment.batch_size * segment.pieces), 1)
            )
        return self._started_drawer().draw(current, min(current.end + length, stop))

    def _saved_window(self, saved: dict[str, Any], step: int) -> PlannedWindow:
        window = PlannedWindow.from_json(saved)
        if self.store:
            self.store.check(window)
        if saved["samples"] is not None:
            return window
        stored = self.store and self.store.stored_plan(window)
        return stored or replace(window, samples=np.empty((step - window.first_step, 0), np.int64))

    def _next_window(
        self, history: str, stop: int, step_size: float
    ) -> tuple[PlannedWindow, dict[str, float]]:
        drawn, is_stored = self._on_rank_zero(partial(self._begin, history, stop, step_size))
        if is_stored:
            return drawn, {}
        seconds_before = dict(self.runner.stopwatch.seconds)
        window, choice = self._for_policies(drawn, stop, step_size), Arrays()
        if self._has_pool(drawn) and self.order.segments.at(drawn.first_step).pieces > 1:
            # A cursor marks whole samples, so the pool chooses among those, before they are cut.
            chosen, choice = self.runner.choose(window, drawn.index)
            window = self._for_policies(replace(drawn, samples=chosen), stop, step_size)
        builder = self.runner.run(window, drawn.index)
        commit = partial(self._commit, drawn, builder, choice, stop, seconds_before)
        return self._on_rank_zero(commit)

    def _begin(self, history: str, stop: int, step_size: float) -> tuple[PlannedWindow, bool]:
        """Return the next window as it is drawn, or else its stored plan and True."""
        start, before, schedule = self.position.step, self.position.window, self.runner.schedule
        draw = self._draw(stop)
        samples = draw.samples.shape, draw.cache_key or digest(draw.samples)
        cache_key = digest(history, schedule.signature, step_size, samples)
        drawn = PlannedWindow(before.index + 1, start, draw.samples, cache_key, before.memory)
        if self.store is None:
            return drawn, False
        windows_left = schedule.count_windows(self.order, start, stop)
        self.store.writer.reserve(drawn.index + windows_left)
        stored = self.store.stored_plan(drawn)
        return stored or drawn, stored is not None

    def _has_pool(self, drawn: PlannedWindow) -> bool:
        width = self.order.segments.at(drawn.first_step).batch_size * self.order.oversample
        return drawn.samples.shape[1] > width * pieces_in(drawn.samples)

    def _for_policies(self, drawn: PlannedWindow, stop: int, step_size: float) -> Window:
        """Make the window that policies see, with its samples cut if the context is short."""
        segment, samples = self.order.segments.at(drawn.first_step), drawn.samples
        seed = window_seed(self._seed, drawn.index)
        if segment.pieces > 1 and pieces_in(samples) == 1 and not self._has_pool(drawn):
            samples = spread(samples, segment.pieces, None if self.order.unmixed else seed)
        steps = drawn.first_step + np.arange(len(samples))
        return Window(
            samples,
            memory=drawn.memory,
            step_size=step_size,
            seed=seed,
            progress=steps / max((self.order.steps or stop) - 1, 1),
            oversample=samples.shape[1] // (segment.batch_size * pieces_in(samples)),
        )

    def _commit(
        self,
        drawn: PlannedWindow,
        builder: PlanBuilder,
        choice: Arrays,
        stop: int,
        before: dict[str, float],
    ) -> tuple[PlannedWindow, dict[str, float]]:
        now, schedule = self.runner.stopwatch.seconds, self.runner.schedule
        seconds = {name: round(now[name] - before.get(name, 0), 4) for name in _TIMED}
        arrays = builder.to_store(schedule.settings.shadow) | self._draw(stop).arrays | choice
        if schedule.pool > 1:  # the pieces that an amendment left had no rivals
            arrays.setdefault("left_out", np.full((len(drawn.samples), 1), ABSENT))
        left_out = arrays["left_out"] if schedule.oversample > 1 else None
        planned = replace(
            drawn, samples=arrays["samples"], memory=builder.memory, left_out=left_out
        )
        if self.store:
            self.store.commit(planned, arrays, builder.specs, builder.fallback, seconds)
        figures = {f"{name}_seconds": value for name, value in seconds.items()}
        figures["fallback"] = float(builder.fallback is not None)
        figures |= {name: float(value) for name, value in builder.arrays.items() if not value.ndim}
        if arrays.get("advantage", np.empty(0)).shape == (len(builder.order),) * 2:
            figures |= diagnose(arrays["advantage"], builder.order)
        return planned, {name: value for name, value in figures.items() if math.isfinite(value)}
