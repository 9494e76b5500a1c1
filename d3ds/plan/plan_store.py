"""The planner's use of a store: reusing a committed plan, and committing a new one."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from d3ds.console import log
from d3ds.errors import D3dsError
from d3ds.plan.position import PlannedWindow, Position
from d3ds.run.rewind import keep_later_steps
from d3ds.stopwatch import Stopwatch
from d3ds.store.log import Commit, DamageError
from d3ds.store.writer import StoreWriter
from d3ds.window import Arrays, ArraySpec


class PlanStore:
    """A store that rank 0 keeps locked while a loop runs.

    Args:
        identity: What the store must share with this run, until an amendment changes it.
        sources: The name and size of each source, for the store's readers.
    """

    def __init__(
        self,
        root: Path,
        identity: dict[str, Any],
        sources: Sequence[tuple[str, int]],
        keep_sketches: int | None,
        stopwatch: Stopwatch,
    ) -> None:
        self._root, self._identity, self._sources = root, identity, sources
        self._keep_sketches, self._stopwatch = keep_sketches, stopwatch
        self._writer: StoreWriter | None = None
        self._seconds_recorded = 0.0

    @property
    def writer(self) -> StoreWriter:
        """The store, which is locked from the first use on."""
        if self._writer is None:
            self._writer = StoreWriter(
                self._root, self._identity, self._keep_sketches, self._sources
            )
        return self._writer

    def resume(self, position: Position, keeps_later_steps: bool) -> None:
        """Make the store end where a checkpoint does, but for plans that may still be reused."""
        store, window = self.writer, position.window
        if keeps_later_steps and store.trained_steps > position.step:
            log.info("the later steps are kept in %s", keep_later_steps(store, position.step))
        self._discard_unless_continued(window)
        store.restate(self._identity, self._sources)
        store.record_trained(position.step)

    def check(self, window: PlannedWindow) -> None:
        """Refuse a store that does not hold the window that a checkpoint had planned last."""
        store = self.writer
        if window.index >= len(store.log):
            raise D3dsError(
                f"the checkpoint has seen {window.index + 1} windows, but {store.root} holds "
                f"{len(store.log)}. Bring back the store that was written with it."
            )
        try:
            if window.index >= 0 and store.commit(window.index).basis != window.cache_key:
                raise D3dsError(
                    f"window {window.index} of {store.root} is not the one that the checkpoint "
                    "trained on: the two come from different runs"
                )
        except DamageError as damage:  # the checkpoint's cursors do without it
            log.warning("%s", damage)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def record_trained(self, steps: int) -> None:
        if self._writer is not None:
            self._writer.record_trained(steps)

    def stored_plan(self, window: PlannedWindow) -> PlannedWindow | None:
        """Return the committed plan of this window, if it has the same cache key."""
        store = self.writer
        if window.index >= len(store.log):
            return None
        try:
            commit = store.commit(window.index)
            if commit.basis == window.cache_key:
                has_selector = "left_out" in store.drawn_arrays
                plan = replace(
                    window,
                    samples=store.read_ids(commit, "samples"),
                    memory={name: store.read(commit, name) for name in commit.memory},
                    left_out=store.read_ids(commit, "left_out") if has_selector else None,
                )
                self._discard_unless_continued(plan)
                return plan
            reason = f"window {window.index} was planned for other weights or settings"
        except DamageError as damage:
            reason = str(damage)
        log.warning("%s; it and any later windows of %s are planned again", reason, store.root)
        return None

    def commit(
        self,
        window: PlannedWindow,
        arrays: Arrays,
        specs: Mapping[str, ArraySpec],
        fallback: str | None,
        seconds: dict[str, float],
    ) -> None:
        # A commit cannot hold the time of its own writing, so the next one does.
        total = self._stopwatch.seconds["store"]
        unrecorded, self._seconds_recorded = total - self._seconds_recorded, total
        commit = Commit(
            window=window.index,
            first_step=window.first_step,
            steps=len(window.samples),
            basis=window.cache_key,
            chunks={},
            memory=list(window.memory),
            fallback=fallback,
            seconds=seconds | {"store": round(unrecorded, 4)},
        )
        with self._stopwatch("store"):
            self.writer.append(commit, arrays, specs)

    def _discard_unless_continued(self, window: PlannedWindow) -> None:
        """Discard the later windows if they follow an amendment that cut this one short."""
        store, following = self.writer, window.index + 1
        with suppress(DamageError):  # it is planned again, with a warning
            if following >= len(store.log) or store.commit(following).first_step != window.end:
                store.discard_from(following)
