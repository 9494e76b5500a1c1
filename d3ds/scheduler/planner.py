"""Rank 0's side of a window: reuse a committed plan, or make one and commit it."""

import math
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.config.schedule import PolicyName, ScheduleConfig
from d3ds.console import log
from d3ds.data.order import Source, count_windows, window_end
from d3ds.errors import D3dsError
from d3ds.policies import POLICIES
from d3ds.policies.base import Arrays, Plan, Window, unchanged, window_seed
from d3ds.policies.diagnostics import diagnose
from d3ds.scheduler import randomness
from d3ds.scheduler.cost import is_probed
from d3ds.scheduler.position import PlannedWindow, Position, digest
from d3ds.scheduler.reading import TargetReader, in_background
from d3ds.scheduler.stopwatch import Stopwatch
from d3ds.store.log import Commit, DamageError
from d3ds.store.writer import StoreWriter

_TIMED = ("probe", "sketch", "all_reduce", "solve")


@dataclass(frozen=True)
class Draft:
    """What all ranks know of the next window."""

    window: PlannedWindow
    """Until it is planned: in the source's order, with the memory of the window before."""
    step_size: float
    seed: int
    policies: list[PolicyName]
    """Those to apply, in turn."""
    is_planned: bool = False


@dataclass
class _Work:
    """What the policies have made of a window so far."""

    batches: np.ndarray
    plan: Plan
    progress: np.ndarray
    seconds_before: dict[str, float]
    arrays: Arrays = field(default_factory=dict)


class Planner:
    def __init__(
        self,
        source: Source,
        settings: ScheduleConfig,
        identity: dict[str, Any],
        root: Path | None,
        reader: TargetReader | None,
        stopwatch: Stopwatch,
    ) -> None:
        self._source = source
        self._settings = settings
        self._identity = identity
        self._root = root
        self._reader = reader
        self._stopwatch = stopwatch
        self._batch_size = identity["batch_size"]
        self._layout = (settings.window, self._batch_size * settings.drawn_per_kept, source.epoch)
        self._store: StoreWriter | None = None
        self._ahead: dict[str, Future[Plan]] = {}
        self._store_seconds = 0.0  # of all appends but the last

    def open(self, position: Position) -> None:
        """Lock the store, and check that it holds the past of this position."""
        if self._root is None:
            return
        if self._store is None:
            self._store = StoreWriter(self._root, self._identity, self._settings.keep_sketches)
        window = position.window
        if window.index >= len(self._store.log):
            raise D3dsError(
                f"the checkpoint has seen {window.index + 1} windows, but {self._root} holds "
                f"{len(self._store.log)}. Bring back the store that was written with it."
            )
        try:
            if window.index >= 0 and self._store.commit(window.index).basis != window.basis:
                raise D3dsError(
                    f"window {window.index} of {self._root} is not the one that the checkpoint "
                    "trained on: the two come from different runs"
                )
        except DamageError as damage:  # the checkpoint has its own copy of that plan
            log.warning("%s", damage)

    def close(self) -> None:
        if self._store is not None:
            self._store.close()
            self._store = None

    def record_trained(self, steps: int) -> None:
        if self._store is not None:
            self._store.record_trained(steps)

    def draft(self, position: Position, stop: int, step_size: float) -> Draft:
        """The next window: planned already, if the store holds a plan that follows from here."""
        start, index = position.step, position.window.index + 1
        samples = self._samples(start, stop)
        basis = digest(position.history, self._settings.plan_settings(), step_size, samples)
        window = PlannedWindow(index, start, samples, basis, position.window.memory)
        seed = window_seed(self._identity["seed"], index)
        draft = Draft(window, step_size, seed, self._policies(index, samples))
        start_as_is = Plan(np.arange(len(samples)), memory=window.memory)
        progress = (start + np.arange(len(samples))) / max(stop - 1, 1)
        self._work = _Work(samples, start_as_is, progress, dict(self._stopwatch.seconds))
        if self._settings.drawn_per_kept > 1 and self._settings.policies[0] not in draft.policies:
            self._keep(None)
        if self._store is None:
            return draft
        self._store.reserve(index + count_windows(start, stop, *self._layout))
        stored = _stored_plan(self._store, window)
        return draft if stored is None else replace(draft, window=stored, is_planned=True)

    def apply(self, draft: Draft, policy: PolicyName, measured: Arrays) -> np.ndarray:
        """Apply one policy. Returns the batches that the next is to measure."""
        work, index = self._work, draft.window.index
        with self._stopwatch("solve"):
            plan = self._plan(draft, policy, measured)
        work.plan = replace(plan, fallback=plan.fallback or work.plan.fallback)
        if plan.fallback:
            log.warning("window %d keeps its shuffled order: %s", index, plan.fallback)
        else:
            work.arrays |= measured | plan.findings
        if work.batches.shape[1] > self._batch_size:
            self._keep(plan.selection)
        if plan.grouping is not None:
            work.batches, work.arrays["grouping"] = (
                work.batches.ravel()[plan.grouping],
                plan.grouping,
            )
        return work.batches

    def commit(self, draft: Draft) -> PlannedWindow:
        window, work, plan = draft.window, self._work, self._work.plan
        arrays = {"samples": work.batches[plan.order], "order": plan.order}
        if self._settings.shadow:
            arrays = {
                "samples": window.samples[:, : self._batch_size],
                "order": np.arange(len(plan.order)),
            }
            if "left_out" in work.arrays:
                work.arrays["left_out"] = window.samples[:, self._batch_size :]
            arrays["shadow_order"] = plan.order
        if self._store is not None:
            # A commit cannot hold the time of its own writing, so the next one does.
            total = self._stopwatch.seconds["store"]
            seconds = self._seconds() | {"store": round(total - self._store_seconds, 4)}
            self._store_seconds = total
            commit = Commit(
                window=window.index,
                first_step=window.first_step,
                steps=len(plan.order),
                basis=window.basis,
                chunks={},
                memory=list(plan.memory),
                fallback=plan.fallback,
                seconds=seconds,
            )
            with self._stopwatch("store"):
                self._store.append(commit, arrays | plan.memory | work.arrays)
        return replace(window, samples=arrays["samples"], memory=plan.memory)

    def figures(self) -> dict[str, float]:
        """Of the window that was planned last, for loggers."""
        plan, arrays = self._work.plan, self._work.arrays
        figures = {f"{name}_seconds": value for name, value in self._seconds().items()}
        figures["fallback"] = float(plan.fallback is not None)
        if "advantage" in arrays:
            figures |= diagnose(arrays["advantage"], plan.order)
            figures["agreement"] = float(arrays.get("agreement", math.nan))
        return {name: value for name, value in figures.items() if math.isfinite(value)}

    def _seconds(self) -> dict[str, float]:
        now, before = self._stopwatch.seconds, self._work.seconds_before
        return {name: round(now[name] - before.get(name, 0), 4) for name in _TIMED}

    def look_ahead(self, after: PlannedWindow, stop: int) -> None:
        """Start on the next window, if its first policy reads nothing but tokens."""
        if self._reader is None or not self._reader.may_run_ahead or after.end >= stop:
            return
        if self._settings.policies[0] != "balance":
            return
        samples = self._samples(after.end, stop)
        window = Window(
            samples, {}, {}, 0, window_seed(self._identity["seed"], after.index + 1), self._reader
        )
        plan, key = POLICIES[self._settings.policies[0]].plan, digest(samples, window.seed)
        if len(samples) > 1 and key not in self._ahead:
            self._ahead = {key: in_background(lambda: plan(window, self._settings))}

    def _keep(self, selection: np.ndarray | None) -> None:
        """Cut each step's candidates down to a batch. With no selection, the first drawn stay."""
        work = self._work
        if selection is not None:
            work.batches, work.arrays["selection"] = (
                np.take_along_axis(work.batches, selection, 1),
                selection,
            )
        work.batches, work.arrays["left_out"] = np.split(work.batches, [self._batch_size], axis=1)

    def _samples(self, start: int, stop: int) -> np.ndarray:
        return self._source.batches(start, min(window_end(start, *self._layout), stop))

    def _policies(self, index: int, samples: np.ndarray) -> list[PolicyName]:
        settings = self._settings
        names = settings.policies
        if len(samples) == 1:  # nothing to order, but perhaps something to select
            names = names[: settings.drawn_per_kept > 1]
        if is_probed(index, settings, self._batch_size):
            return names
        return [name for name in names if POLICIES[name].needs(settings) <= {"tokens"}]

    def _plan(self, draft: Draft, policy: PolicyName, measured: Arrays) -> Plan:
        exact = {name: value.astype(np.float64) for name, value in measured.items()}
        batches, memory = self._work.batches, self._work.plan.memory
        window = Window(
            batches, exact, memory, draft.step_size, draft.seed, self._reader, self._work.progress
        )
        for name, value in measured.items():
            if not np.isfinite(value).all():
                return unchanged(window, f"the probe's {name} is not finite")
        ahead = self._ahead.pop(digest(batches, draft.seed), None)
        # What failed in the other thread is tried here: a dataset may work in one thread only.
        if ahead is not None and ahead.exception() is None:
            return replace(ahead.result(), memory=memory)
        with randomness.seeded(draft.seed):
            return POLICIES[policy].plan(window, self._settings)


def _stored_plan(store: StoreWriter, window: PlannedWindow) -> PlannedWindow | None:
    if window.index >= len(store.log):
        return None
    try:
        commit = store.commit(window.index)
        if commit.basis == window.basis:
            memory = {name: store.read(commit, name) for name in commit.memory}
            return replace(window, samples=store.read(commit, "samples"), memory=memory)
        reason = f"window {window.index} was planned for other weights or settings"
    except DamageError as damage:
        reason = str(damage)
    log.warning("%s; it and any later windows of %s are planned again", reason, store.root)
    return None
