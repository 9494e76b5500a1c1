"""The keyword `watch`: whether it can work on an engine, and its part in a scheduler's steps."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from d3ds.backends.base import Backend
from d3ds.errors import D3dsError
from d3ds.loading.datasets import fingerprint
from d3ds.measure.prober import Prober
from d3ds.order.steering import Steering
from d3ds.plan.position import PlannedWindow, Position
from d3ds.plan.schedule import Schedule
from d3ds.watch.keeping import SketchWriter
from d3ds.watch.projection import Projection, why_not_watched_on
from d3ds.watch.recent import RecentSketches
from d3ds.watch.steering import Scorer
from d3ds.watch.watcher import Watcher


class Watching:
    """A watcher, with the listeners that serve the store and the policy. All ranks make one."""

    def __init__(
        self,
        engine: Any,
        prober: Prober,
        schedule: Schedule,
        sources: Sequence[tuple[str, int]],
        store: Path | None,
        seed: int,
        grad_scaler: Any,
        steering: Steering | None,
    ) -> None:
        backend, settings, steers = prober.backend, schedule.settings, steering is not None
        reason = why_not_watched_on(backend)
        if reason := reason or (backend.why_no_gradients if steers else ""):
            raise D3dsError(f"{'mix.steer' if steers else 'watch'} cannot work here: {reason}")
        projection = Projection(backend.module, settings.watch_dim, seed)
        sizes = [size for _, size in sources] or [0]
        self.watcher = Watcher(prober, projection, sizes, _loss_scale(backend, grad_scaler))
        self._writer = self._recent = None
        self.scorer = None
        if steering is not None:
            if prober.target is None:
                raise D3dsError(
                    "attach: mix.steer needs a target: a dataset of what the model should learn"
                )
            target = fingerprint(prober.target.dataset)
            self.scorer = Scorer(self.watcher, steering, target, backend.batch_size, seed)
            self.watcher.listeners.append(self.scorer)
        if store is not None and schedule.watches:
            budget = settings.watch_gb * 1e9
            self._writer = SketchWriter(
                self.watcher, store, len(sizes), backend.batch_size, budget, seed
            )
            self.watcher.listeners.append(self._writer)
        if schedule.reads_watched:
            self._recent = prober.watched = RecentSketches(len(sizes), projection.dim, store)
            self.watcher.listeners.append(self._recent)

    def open(self, position: Position) -> None:
        """Prepare for a loop, once the store is locked."""
        self.follow(position.window)
        if self._writer:
            self._writer.open(position.step)

    def follow(self, window: PlannedWindow) -> None:
        if self._recent:
            self._recent.follow(window.first_step, window.samples)
        if self.scorer:
            self.scorer.follow(window.first_step)

    def close(self) -> None:
        """End a loop. It needs no other rank."""
        self.watcher.pause()
        if self._writer:
            self._writer.save()

    def state(self) -> dict[str, Any]:
        """Flush the sketches to the disk, and return the state for a checkpoint."""
        if self._writer:
            self._writer.sync()
        listeners = {"watched": self._recent, "steering": self.scorer}
        return {name: listener.state() for name, listener in listeners.items() if listener}

    def restore(self, state: dict[str, Any]) -> None:
        self.watcher.forget()
        if self._recent and "watched" in state:
            self._recent.restore(state["watched"])
        if self.scorer and "steering" in state:
            self.scorer.restore(state["steering"])


def _loss_scale(backend: Backend, grad_scaler: Any) -> Callable[[], Any]:
    if hasattr(backend, "engine"):
        from d3ds.backends.deepspeed.loss_scale import training_loss_scale

        return partial(training_loss_scale, backend.engine)
    return (lambda: None) if grad_scaler is None else grad_scaler.get_scale
