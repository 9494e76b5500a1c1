"""Rank 0's side of a window: reuse a committed plan, or make one and commit it."""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.config.schedule import ScheduleConfig
from d3ds.console import log
from d3ds.data.order import Source, count_windows, window_end
from d3ds.errors import D3dsError
from d3ds.policies import POLICIES
from d3ds.policies.base import Arrays, Plan, Window, unchanged, window_seed
from d3ds.scheduler.position import PlannedWindow, Position, digest
from d3ds.store.log import Commit, DamageError
from d3ds.store.writer import StoreWriter


@dataclass(frozen=True)
class Draft:
    window: PlannedWindow
    """Until it is planned: in the source's order, with the memory of the window before."""
    step_size: float
    seed: int
    is_planned: bool = False


class Planner:
    def __init__(
        self, source: Source, settings: ScheduleConfig, identity: dict[str, Any], root: Path | None
    ) -> None:
        self._source = source
        self._settings = settings
        self._identity = identity
        self._root = root
        self._store: StoreWriter | None = None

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
        layout = (self._settings.window, self._identity["batch_size"], self._source.epoch)
        samples = self._source.batches(start, min(window_end(start, *layout), stop))
        basis = digest(position.history, self._settings.plan_settings(), step_size, samples)
        window = PlannedWindow(index, start, samples, basis, position.window.memory)
        draft = Draft(window, step_size, window_seed(self._identity["seed"], index))
        if self._store is None:
            return draft
        self._store.reserve(index + count_windows(start, stop, *layout))
        stored = _stored_plan(self._store, window)
        return draft if stored is None else replace(draft, window=stored, is_planned=True)

    def plan(self, draft: Draft, measured: Arrays, probe_seconds: float) -> PlannedWindow:
        started = time.perf_counter()
        window, shadow = draft.window, self._settings.shadow
        plan = self._apply_policy(draft, measured)
        if plan.fallback:
            log.warning("window %d keeps its shuffled order: %s", window.index, plan.fallback)
        order = np.arange(len(plan.order)) if shadow else plan.order
        planned = replace(window, samples=window.samples[order], memory=plan.memory)
        if self._store is not None:
            arrays = {"samples": planned.samples, "order": order, **plan.findings, **plan.memory}
            arrays |= {"shadow_order": plan.order} if shadow else {}
            seconds = {"probe": probe_seconds, "solve": time.perf_counter() - started}
            commit = Commit(
                window=window.index,
                first_step=window.first_step,
                steps=len(order),
                basis=window.basis,
                chunks={},
                memory=list(plan.memory),
                fallback=plan.fallback,
                seconds={name: round(value, 4) for name, value in seconds.items()},
            )
            self._store.append(commit, arrays | ({} if plan.fallback else measured))
        return planned

    def _apply_policy(self, draft: Draft, measured: Arrays) -> Plan:
        exact = {name: value.astype(np.float64) for name, value in measured.items()}
        window = Window(
            draft.window.samples, exact, draft.window.memory, draft.step_size, draft.seed
        )
        for name, value in measured.items():
            if not np.isfinite(value).all():
                return unchanged(window, f"the probe's {name} is not finite")
        if len(window.samples) == 1:
            return unchanged(window)
        return POLICIES[self._settings.policy].plan(window, self._settings)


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
