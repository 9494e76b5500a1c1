"""The iterator that a training loop reads: the planner's batches, as this rank's micro-batches."""

import warnings
from collections.abc import Generator, Iterator
from contextlib import closing
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from d3ds import randomness
from d3ds.backends.ownership import weights_checksum
from d3ds.backends.ranks import from_all_ranks, on_rank_zero, rank, world_size
from d3ds.errors import D3dsError
from d3ds.files import check_version
from d3ds.integrations.assembly import Assembler, Assembly
from d3ds.integrations.batch_sizes import BatchSizer
from d3ds.integrations.recording import RecordedStep
from d3ds.integrations.resuming import (
    amended,
    assembly_for,
    check_store,
    migrated,
    record_start,
)
from d3ds.loading.batches import MicroBatch
from d3ds.loading.layout import Work
from d3ds.order.segments import ENDLESS
from d3ds.plan.position import PlannedWindow, digest
from d3ds.plan.schedule import ScheduleWarning
from d3ds.store.reader import LOG

STATE_VERSION = 3
_UNWEIGHTED = (
    "d3ds: with a layout, micro-batches differ in size. Multiply each one's loss by "
    "scheduler.loss_weight, or the gradient is not the batch's."
)


class Scheduler:
    """Yields this rank's micro-batches in scheduled order. `d3ds.attach` makes one.

    The planner decides the batches. This class keeps it in step with the loop and its engine.
    """

    def __init__(self, assembler: Assembler) -> None:
        self._assembler, self._backend = assembler, assembler.backend
        self._use(assembler.assemble())
        self._epoch_end: tuple[int, int] | None = None
        """A step, and the samples that its epoch had left by then."""
        self._has_begun = False
        """Whether a state was loaded or a loop has started."""
        self._start: dict[str, Any] | None = {}
        """The fields of a start that the store's timeline has yet to record."""
        layout = assembler.layout
        self._are_weights_unread = layout is not None and layout.mode != "fixed"
        on_rank_zero(lambda: check_store(self._assembly, may_be_amended=True))

    @property
    def step(self) -> int:
        """How many optimizer steps have been trained."""
        return self._planner.position.step + self._is_step_taken

    @property
    def micro_batches(self) -> list[MicroBatch]:
        """This rank's micro-batches of the current step, each with its `inputs` and `ids`."""
        self._are_weights_unread = False
        return list(self._micro_batches)

    @property
    def loss_weight(self) -> float:
        """The factor on the current micro-batch's loss that `count_fn` calls for; else 1."""
        return self.loss_weights[self._handed_out - 1] if self._handed_out else 1.0

    @property
    def loss_weights(self) -> list[float]:
        """The `loss_weight` of each micro-batch of the current step."""
        self._are_weights_unread = False
        passes = len(self._micro_batches) * self._backend.data_ranks
        return [part.share * passes for part in self._micro_batches]

    @property
    def work(self) -> Work:
        """The current step's tokens, padding and waiting over all ranks. It needs a layout."""
        if self._loader.layout is None:
            raise D3dsError("scheduler.work needs a layout; 'fixed' changes nothing else")
        return self._loader.work(self.rows)

    @property
    def rows(self) -> np.ndarray:
        """The ids of the current step's samples or pieces, over all ranks."""
        window = self._planner.position.window
        return np.asarray(window.samples[self._loaded_step - window.first_step])

    @property
    def figures(self) -> dict[str, float]:
        """Numbers for loggers: `seconds` waited for plans so far, and those of the last window."""
        return {
            "seconds": self._planner.runner.stopwatch.seconds["schedule"],
            **self._planner.figures,
        }

    def __len__(self) -> int:
        """Count the micro-batches that the next `for` loop yields."""
        if self._stream is not None and self._planner.order.steps is None:
            raise TypeError("a scheduler of an iterable dataset has no length without `steps`")
        if self._loader.passes_vary:
            raise TypeError("with micro_batch_tokens, the number of micro-batches is not known")
        handed_out = self._handed_out if self._is_mid_step else 0
        return self._sizer.micro_batches(self.step, max(self._stop(), self.step)) - handed_out

    def __iter__(self) -> Generator[Any, None, None]:
        if self._backend.needs_whole_steps:
            raise D3dsError(
                "a pipeline takes a whole step at once. Write: "
                "for batches in scheduler.by_step(): engine.train_batch(iter(batches))"
            )
        if self._loader.passes_vary and not self._backend.counts_skipped_steps:
            raise D3dsError(
                "with micro_batch_tokens, steps differ in their number of micro-batches. "
                "Write: for batches in scheduler.by_step()"
            )
        self._check_sizes(keeps_passes=not self._backend.counts_skipped_steps)
        with closing(self._each_step(keeps_passes=True)) as steps:
            for _ in steps:
                while self._is_mid_step:
                    yield self._hand_out(1)[0]

    def by_step(self) -> Generator[list[Any], None, None]:
        """Like the `for` loop, but yields all of a step's micro-batches as one list."""
        self._check_sizes(keeps_passes=False)
        with closing(self._each_step(keeps_passes=False)) as steps:
            for _ in steps:
                yield self._hand_out(len(self._micro_batches))

    def record_loss(self, loss: torch.Tensor) -> None:
        """Keep a micro-batch's loss for `d3ds show` and `d3ds spikes`. Call it before backward.

        `loss` is its unscaled mean, or a vector with each sample's. From a mean that torch's
        `cross_entropy` computed, the samples' losses are found with no further pass.
        """
        self._recorder.add(loss)

    def record_step(
        self, grad_norm: torch.Tensor | float | None = None, skipped: bool = False
    ) -> RecordedStep | None:
        """Write the step's losses to the store. Call it on all ranks, after the optimizer's step.

        It does nothing before the step's last micro-batch. A ZeRO engine gives its own `grad_norm`.
        Every rank gets back the step's `loss` and `grad_norm`, and the `ids`, `losses` and
        `targets` of its samples. If the update was `skipped`, `watch` keeps no sketches of it.
        """
        recorded = self._recorder.write(grad_norm)
        if skipped and self._watching:
            self._watching.watcher.forget()
        if self._is_step_taken:
            self._finish_watching()
        return recorded

    def state_dict(self) -> dict[str, Any]:
        """Return the position and all ranks' random state. Call it on all ranks, between steps."""
        self._count_step(assume_taken=not self._backend.counts_skipped_steps)
        if self._is_mid_step or self._steps_taken_before is not None:
            raise D3dsError("call state_dict() after an optimizer step, not in the middle of one")
        self._prober.restore_weights()
        self._finish_watching()
        self._recorder.sync()
        return {
            "format_version": STATE_VERSION,
            "identity": dict(self._assembly.identity),
            "sources": list(map(list, self._assembly.inputs.numbered)),
            "position": self._planner.state(),
            "random": from_all_ranks(randomness.capture()),
            **(self._watching.state() if self._watching else {}),
        } | ({} if self._stream is None else {"stream": self._stream.state()})

    def load_state_dict(self, state: dict[str, Any], amend: bool = False) -> None:
        """Go on from a `state_dict()`, of any world size. Call it on all ranks, before the loop.

        Steps that the store holds beyond the state's are kept in `rewound/N`, beside the store.

        Args:
            amend: Take changed datasets, `mix`, `order`, `exclude`, batch size or `batch_ramp`
                from this step on, with each source where it was. Without it they are refused.
        """
        check_version("the state given to load_state_dict", state, STATE_VERSION)
        self._use(assembly_for(self._assembler, self._assembly, state))
        changes = amended(self._assembly, state["identity"], amend)
        self._assembler.data.check(self._assembly.inputs)
        self.restore(migrated(self._assembly, state), bool(changes), True)
        self._start = {"amended": changes}

    def restore(self, state: dict[str, Any], is_amended: bool, keeps_later_steps: bool) -> None:
        """Go on from a state of today's version, for a caller that has compared the settings."""
        if self._stream is not None:
            self._stream.restore(state["stream"], state["position"]["step"])
        self._go_on_from(state["position"], is_amended, keeps_later_steps)
        if self._watching:
            self._watching.restore(state)
        if len(state["random"]) == world_size():
            randomness.restore(state["random"][rank()])

    def start_from(self, order_state: dict[str, Any]) -> None:
        """Begin at step 0, with the cursors of an earlier stage or run."""
        window = PlannedWindow().to_json(with_samples=True)
        saved = {"step": 0, "history": "", "window": window, "order": order_state}
        self._go_on_from(saved, is_amended=True, keeps_later_steps=False)

    def _go_on_from(self, saved: dict[str, Any], is_amended: bool, keeps_later_steps: bool) -> None:
        planner = self._planner
        planner.restore(saved, is_amended, keeps_later_steps)
        self._has_begun, self._start = True, None  # `d3ds train` has a timeline of its own
        self._forget_loaded()
        if planner.order.steps is None:
            left = on_rank_zero(lambda: planner.order.left_in_epoch(planner.order_state()))
            self._epoch_end = None if left is None else (planner.position.step, left)

    def _use(self, assembly: Assembly) -> None:
        if assembly is getattr(self, "_assembly", None):
            return
        self._assembly, self._stream = assembly, assembly.inputs.stream
        self._planner, self._loader, self._prober = (
            assembly.planner,
            assembly.loader,
            assembly.prober,
        )
        self._recorder, self._watching = assembly.recorder, assembly.watching
        self._sizer = BatchSizer(self._backend, assembly.planner.order.segments)
        self._forget_loaded()

    def _check_sizes(self, keeps_passes: bool) -> None:
        self._sizer.check(self.step, self._planner.order.steps or ENDLESS, keeps_passes)

    def _forget_loaded(self) -> None:
        self._micro_batches: list[MicroBatch] = []
        self._handed_out = self._loaded_step = 0
        self._later_steps: Iterator[list[MicroBatch]] = iter(())
        self._steps_taken_before: int | None = None  # set once a step's last part is handed out

    def _each_step(self, keeps_passes: bool) -> Generator[None, None, None]:
        """Pause with each step loaded. A loop that was left midway goes on with the rest of it."""
        self._count_step(assume_taken=True)
        stop, planner = self._stop(), self._planner
        self._prober.restore_weights()
        if not self._has_begun:
            self._assembler.data.check(self._assembly.inputs)
            on_rank_zero(lambda: check_store(self._assembly, may_be_amended=False))
            self._has_begun = True
        on_rank_zero(self._open)
        self._start = None
        try:
            if self._watching:
                self._finish_watching()
                self._watching.open(planner.position)
            planner.plan_ahead(stop)
            while planner.position.step < stop:
                if not self._is_mid_step:
                    self._sizer.resize(planner.position.step, keeps_passes)
                    if not self._load_step(stop):
                        break
                yield
                self._count_step(assume_taken=True)
                self._finish_watching()
        finally:
            self._count_step()
            if not self._is_mid_step and self._steps_taken_before is None:
                self._sizer.restore()
            with closing(planner):
                if self._watching:
                    self._watching.close()

    def _open(self) -> None:
        self._planner.open()
        if self._start is not None and (store := self._assembler.store) is not None:
            policies = [named.name for named in self._planner.runner.schedule.policies]
            record_start(store / LOG, self.step, self._backend, policies=policies, **self._start)

    def _finish_watching(self) -> None:
        """All ranks must come here, so a loop that is left leaves this to the next call."""
        if self._watching and not self._is_mid_step:
            self._watching.watcher.finish()

    @property
    def _is_mid_step(self) -> bool:
        return self._handed_out < len(self._micro_batches)

    @property
    def _is_step_taken(self) -> bool:
        """Whether the engine has taken a step that the planner has yet to count."""
        before = self._steps_taken_before
        return before is not None and self._backend.steps_taken > before

    def _hand_out(self, count: int) -> list[Any]:
        parts = self._micro_batches[self._handed_out :][:count]
        self._handed_out += len(parts)
        if self._watching:
            self._watching.watcher.hand_out(len(parts))
        if not self._is_mid_step:
            self._steps_taken_before = self._backend.steps_taken
        return [part.inputs for part in parts]

    def _count_step(self, assume_taken: bool = False) -> None:
        """A loop that asks for more has taken its step, even if an overflow skipped the update."""
        if self._is_step_taken or (assume_taken and self._steps_taken_before is not None):
            groups = self._backend.optimizer.param_groups
            rates = [(float(g.get("lr") or 0), float(g.get("weight_decay", 0))) for g in groups]
            self._steps_taken_before = None
            self._planner.count_step(rates, *self._content())
            if self._loader.passes_vary:
                self._backend.set_passes(None)
            if self._are_weights_unread:
                self._are_weights_unread = False
                warnings.warn(_UNWEIGHTED, ScheduleWarning, stacklevel=2)

    def _stop(self) -> int:
        """Return `steps`, or else the step that completes the current epoch."""
        order, size = self._planner.order, self._assembly.inputs.size
        if order.steps is not None or size is None:
            return order.steps or ENDLESS
        first, left = self._epoch_end or (0, size)
        drawn = order.segments.samples(first, self.step) * order.oversample
        left += ((drawn - left) // size + 1) * size if drawn >= left else 0
        return order.segments.step_after(first, Fraction(left, order.oversample))

    def _load_step(self, stop: int) -> bool:
        """Load the next step's micro-batches. Return False where an iterable dataset has ended."""
        loaded = next(self._later_steps, None)
        if loaded is None:
            batches = self._upcoming(stop)
            if not len(batches):
                return False
            self._later_steps = self._loader.load_each(batches, self._planner.position.step)
        self._micro_batches, self._handed_out = loaded or next(self._later_steps), 0
        self._loaded_step = self._planner.position.step
        if self._loader.passes_vary:
            self._backend.set_passes(len(self._micro_batches))
        self._recorder.begin(self._planner.position.step, self._micro_batches)
        if self._watching:
            self._watching.follow(self._planner.position.window)
            self._watching.watcher.begin(self._loaded_step, self._micro_batches)
        return True

    def _upcoming(self, stop: int) -> np.ndarray:
        """Return the rest of the window. At its end, plan the next."""
        planner, position = self._planner, self._planner.position
        if position.step < position.window.end:
            return planner.upcoming(stop)
        position.history = position.history or digest(weights_checksum(self._backend))
        if self._stream is not None:
            window = planner.runner.schedule.length_at(position.step)
            length = min(window, stop - position.step)
            if not self._stream.buffer(
                position.step, length, repeat=planner.order.steps is not None
            ):
                return np.empty(0)
            stop = planner.order.steps or position.step + window
        with planner.runner.stopwatch("schedule"):
            batches = planner.upcoming(stop, self._step_size(), self._content())
            planner.plan_ahead(stop)
        self._backend.monitor({f"Schedule/{name}": value for name, value in self.figures.items()})
        return batches

    def _step_size(self) -> float:
        optimizer = self._backend.optimizer
        rates = [g.get(key) or 0 for g in optimizer.param_groups for key in ("lr", "initial_lr")]
        peak = max([getattr(optimizer, "defaults", {}).get("lr") or 0, *rates])
        return self._planner.runner.schedule.settings.step_size or float(peak)

    def _content(self) -> list[str]:
        """Return a hash of a stream's buffered samples, which their ids do not tell apart."""
        return [] if self._stream is None else [self._stream.digest]
