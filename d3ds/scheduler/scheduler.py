"""The iterator that a training loop reads: measure, plan, commit, broadcast, hand out."""

import sys
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.backends.base import LossFn
from d3ds.backends.ownership import check_one_owner, weights_checksum
from d3ds.backends.ranks import from_all_ranks, on_rank_zero, rank, world_size
from d3ds.config.schedule import ScheduleConfig
from d3ds.data.order import Source
from d3ds.data.targets import TokensFn
from d3ds.errors import D3dsError
from d3ds.files import check_version
from d3ds.policies import POLICIES, needs_of
from d3ds.policies.base import Arrays, Measurement
from d3ds.scheduler import randomness
from d3ds.scheduler.batches import Loader, MicroBatch
from d3ds.scheduler.fingerprint import fingerprint
from d3ds.scheduler.measure import measure
from d3ds.scheduler.meter import Meter
from d3ds.scheduler.planner import Draft, Planner
from d3ds.scheduler.position import PlannedWindow, Position, digest
from d3ds.scheduler.probe import Probe
from d3ds.scheduler.reading import SharedDataset, TargetReader
from d3ds.scheduler.replay import Replay
from d3ds.scheduler.sketcher import Sketcher
from d3ds.scheduler.stopwatch import Stopwatch
from d3ds.scheduler.stream import Stream
from d3ds.store.writer import check_identity

STATE_VERSION = 1


class Scheduler:
    """Yields this rank's micro-batches in scheduled order. `d3ds.attach` makes one."""

    def __init__(
        self,
        loader: Loader,
        probe_with: tuple[LossFn, LossFn],
        source: Source,
        settings: ScheduleConfig,
        *,
        store: Path | None,
        steps: int | None,
        seed: int,
        tokens_fn: TokensFn | None,
        target: Any,
    ) -> None:
        backend = self._backend = loader.backend
        check_one_owner(backend)
        self._loader = replace(loader, dataset=SharedDataset(loader.dataset))
        self._stream = source if isinstance(source, Stream) else None
        self._settings = settings
        self._steps = steps
        self._stopwatch = Stopwatch()
        self._probe = Probe(self._loader, *probe_with)
        self._target = None if target is None else replace(loader, dataset=target, workers=None)
        self._sketcher = Sketcher(backend.shards, settings.sketch_dim, seed, self._stopwatch)
        self._identity = {
            "samples": None if source is self._stream else len(loader.dataset),
            "data": "a stream" if source is self._stream else fingerprint(loader.dataset),
            "model": digest(sorted(backend.sizes.items())),
            "batch_size": backend.batch_size,
            "seed": seed,
            "window": settings.window,
            "sketch_dim": settings.sketch_dim,
        }
        self._identity |= settings.shapes(backend.batch_size)
        if any(other != self._identity for other in from_all_ranks(self._identity)):
            raise D3dsError("attach needs the same whole dataset and settings on every rank")
        self._position = Position()
        self._parts: list[MicroBatch] = []  # this rank's, of the current step
        self._handed_out = 0
        self._loading: Iterator[list[MicroBatch]] = iter(())  # the window's later steps
        self._steps_taken_before: int | None = None  # set once a step's last part is handed out
        self._figures: dict[str, float] = {}
        on_rank_zero(partial(self._make_planner, source, store, tokens_fn))

    @property
    def step(self) -> int:
        """How many optimizer steps have been trained."""
        self._notice_step()
        return self._position.step

    @property
    def loss_weight(self) -> float:
        """The factor on the current micro-batch's loss that `count_fn` calls for; else 1."""
        return self.loss_weights[self._handed_out - 1] if self._handed_out else 1.0

    @property
    def loss_weights(self) -> list[float]:
        """The same for each micro-batch of the current step."""
        passes = len(self._parts) * self._backend.data_ranks
        return [part.share * passes for part in self._parts]

    @property
    def figures(self) -> dict[str, float]:
        """For loggers: `seconds` waited for plans so far, and figures of the latest window."""
        return {"seconds": self._stopwatch.seconds["schedule"], **self._figures}

    def __len__(self) -> int:
        """How many micro-batches the next `for` loop yields."""
        if self._stream is not None and self._steps is None:
            raise TypeError("a scheduler of an iterable dataset has no length without `steps`")
        backend = self._backend
        per_step = backend.batch_size // (backend.micro_batch_size * backend.data_ranks)
        return max(self._stop() - self.step, 0) * per_step - self._handed_out % per_step

    def __iter__(self) -> Generator[Any, None, None]:
        if self._backend.needs_whole_steps:
            raise D3dsError(
                "a pipeline takes a whole step at once. Write: "
                "for batches in scheduler.by_step(): engine.train_batch(iter(batches))"
            )
        with closing(self._each_step()) as steps:
            for _ in steps:
                while self._handed_out < len(self._parts):
                    yield self._hand_out(1)[0].inputs

    def by_step(self) -> Generator[list[Any], None, None]:
        """Like the `for` loop, but yields all of a step's micro-batches as one list."""
        with closing(self._each_step()) as steps:
            for _ in steps:
                yield [part.inputs for part in self._hand_out(len(self._parts))]

    def state_dict(self) -> dict[str, Any]:
        """The position and every rank's random state. Call it on all ranks, between steps."""
        self._notice_step(assume_taken=not self._backend.counts_skipped_steps)
        if self._is_mid_step or self._steps_taken_before is not None:
            raise D3dsError("call state_dict() after an optimizer step, not in the middle of one")
        self._probe.come_back()
        return {
            "format_version": STATE_VERSION,
            "identity": dict(self._identity),
            "position": self._position.to_plain(),
            "random": from_all_ranks(randomness.capture()),
        } | ({} if self._stream is None else {"stream": self._stream.state()})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a `state_dict()`, of any world size. Call it on all ranks, before the loop."""
        check_version("the state given to load_state_dict", state, STATE_VERSION)
        check_identity("cannot resume from this state", state["identity"], self._identity)
        position = Position.from_plain(state["position"])
        on_rank_zero(lambda: self._planner.open(position))
        if self._stream is not None:
            self._stream.restore(state["stream"])
        self._position, self._steps_taken_before = position, None
        self._parts, self._handed_out, self._loading = [], 0, iter(())
        self._record_trained()
        if len(state["random"]) == world_size():
            randomness.restore(state["random"][rank()])

    def _each_step(self) -> Generator[None, None, None]:
        """Pauses with a step's parts loaded. A loop that was left midway goes on with the rest."""
        self._notice_step(assume_taken=True)
        stop = self._stop()
        self._probe.come_back()
        on_rank_zero(lambda: self._planner.open(self._position))
        try:
            self._look_ahead(stop)
            self._record_trained()
            while self._position.step < stop and (self._is_mid_step or self._load_step(stop)):
                yield
                self._notice_step(assume_taken=True)
        finally:
            self._notice_step()
            if rank() == 0:
                self._planner.close()

    @property
    def _is_mid_step(self) -> bool:
        return self._handed_out < len(self._parts)

    def _hand_out(self, count: int) -> list[MicroBatch]:
        parts = self._parts[self._handed_out :][:count]
        self._handed_out += len(parts)
        if not self._is_mid_step:
            self._steps_taken_before = self._backend.steps_taken
        return parts

    def _make_planner(self, source: Source, store: Path | None, tokens_fn: TokensFn | None) -> None:
        if self._settings.policy == "replay" and self._settings.replay_from is not None:
            source = replay = Replay(self._settings.replay_from, self._identity, source.epoch)
            replay.require(self._steps or 0)
        reader = None
        if "tokens" in needs_of(self._settings):
            reader = TargetReader(self._loader.dataset, tokens_fn, self._stream is not None)
        self._planner = Planner(
            source, self._settings, self._identity, store, reader, self._stopwatch
        )
        self._planner.open(self._position)

    def _stop(self) -> int:
        """`steps`, or else the step that completes the current epoch."""
        if self._steps is not None or self._stream is not None:
            return self._steps or sys.maxsize
        size = len(self._loader.dataset)
        batch_size = self._backend.batch_size * self._settings.drawn_per_kept
        return -(-(self.step * batch_size // size + 1) * size // batch_size)

    def _load_step(self, stop: int) -> bool:
        """False where a stream has ended."""
        if self._backend.batch_size != self._identity["batch_size"]:
            raise D3dsError("the engine's batch size has changed since attach; attach again")
        position = self._position
        if position.step == position.window.end:
            position.history = position.history or digest(weights_checksum(self._backend))
            if self._stream is not None and not self._buffer(self._stream, stop):
                return False
            with self._stopwatch("schedule"):
                position.window, self._figures = self._next_window(stop)
                self._look_ahead(stop)
            self._backend.monitor({f"Schedule/{n}": value for n, value in self.figures.items()})
        parts = next(self._loading, None)
        if parts is None:
            left = position.window.samples[position.step - position.window.first_step :]
            self._loading = self._loader.load_each(left, position.step)
        self._parts, self._handed_out = parts or next(self._loading), 0
        return True

    def _buffer(self, stream: Stream, stop: int) -> bool:
        """With `steps`, a stream that ends is read again."""
        if len(stream) > self._position.step * stream.per_step:  # a probe was cut short
            return True
        steps = min(self._settings.window, stop - self._position.step)
        return stream.advance(steps) or (self._steps is not None and stream.advance(steps))

    def _next_window(self, stop: int) -> tuple[PlannedWindow, dict[str, float]]:
        position = self._position
        if self._stream is not None:
            position = replace(position, history=digest(position.history, *self._content()))
            stop = self._steps or position.step + self._settings.window
        draft = on_rank_zero(lambda: self._planner.draft(position, stop, self._step_size()))
        if draft.is_planned:
            return draft.window, {}
        batches = draft.window.samples
        for policy in draft.policies:
            measured = self._measure(
                draft, batches, POLICIES[policy].needs(self._settings) - {"tokens"}
            )
            batches = on_rank_zero(lambda: self._planner.apply(draft, policy, measured))  # noqa: B023
        return on_rank_zero(lambda: (self._planner.commit(draft), self._planner.figures()))

    def _measure(self, draft: Draft, batches: np.ndarray, needs: set[Measurement]) -> Arrays:
        if not needs:
            return {}
        if not self._backend.between_steps:
            raise D3dsError(
                "a window began in the middle of a gradient accumulation. "
                "Call engine.step() once for each micro-batch, before taking the next."
            )
        tools = (self._probe, self._sketcher, self._settings)
        return measure(
            Meter(*tools, list(batches), draft.step_size, draft.seed, self._target), needs
        )

    def _look_ahead(self, stop: int) -> None:
        if self._position.step < self._position.window.end:  # it may sort the next epoch first
            on_rank_zero(lambda: self._planner.look_ahead(self._position.window, stop))

    def _step_size(self) -> float:
        optimizer = self._backend.optimizer
        rates = [g.get(key, 0) for g in optimizer.param_groups for key in ("lr", "initial_lr")]
        return self._settings.step_size or float(max(optimizer.defaults.get("lr", 0), *rates))

    def _notice_step(self, assume_taken: bool = False) -> None:
        """Count the step whose last micro-batch is out, once the engine has taken it.

        A loop saves its checkpoint before it asks for the next batch, so the count cannot wait.
        """
        before, position = self._steps_taken_before, self._position
        if before is None or not (assume_taken or self._backend.steps_taken > before):
            return
        groups = self._backend.optimizer.param_groups
        rates = [(float(group["lr"]), float(group.get("weight_decay", 0))) for group in groups]
        samples = position.window.samples[position.step - position.window.first_step]
        position.history = digest(position.history, samples, rates, *self._content())
        position.step += 1
        self._steps_taken_before = None
        self._record_trained()

    def _content(self) -> list[str]:
        """What a stream's ids do not tell about the window's samples."""
        return [] if self._stream is None else [self._stream.digest]

    def _record_trained(self) -> None:
        if rank() == 0:
            self._planner.record_trained(self._position.step)
