"""Watching a run: each step's sketches, their sums over the ranks, and the target's direction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from d3ds.backends.ranks import from_all_ranks, rank
from d3ds.console import log
from d3ds.errors import D3dsError
from d3ds.loading.batches import MicroBatch
from d3ds.loading.datasets import is_map_style
from d3ds.measure.gradients import target_batch
from d3ds.measure.prober import Prober
from d3ds.watch.hooks import Hooks, PassSketches, storages
from d3ds.watch.projection import Projection, all_reduced

_UNKNOWN_SCALE = "gradients are in fp16, and their loss scale is not known. Give attach grad_scaler"


@dataclass(frozen=True)
class WatchedStep:
    """One trained step. Its tensors are fp32, on the backend's device.

    A sample's sketch is of its part in the step's gradient before clipping, times the batch size.
    So the mean over all ranks' samples is the sketch of the step's gradient.
    """

    step: int
    """From 0."""
    places: np.ndarray
    """[n] where this rank's samples are in the global batch."""
    ids: np.ndarray
    sources: np.ndarray
    """[n] their sources' indices. A single dataset is source 0."""
    sketches: torch.Tensor
    """[n, dim]"""
    source_sums: torch.Tensor
    """[sources, dim] over all ranks."""
    source_squares: np.ndarray
    """[sources] the sum of the sketches' squared lengths, over all ranks."""
    source_counts: np.ndarray
    """[sources] over all ranks."""


class Watcher:
    """The scheduler calls `begin`, `hand_out` and `finish` for each step, on all ranks.

    Args:
        source_sizes: The samples of each source, whose ids follow one another.
        loss_scale: Gives the factor by which the coming backward passes scale the loss, or None
            where d3ds knows of no scaling.
    """

    def __init__(
        self,
        prober: Prober,
        projection: Projection,
        source_sizes: Sequence[int],
        loss_scale: Callable[[], torch.Tensor | float | None],
    ) -> None:
        self.projection, self._prober, self._backend = projection, prober, prober.backend
        self.listeners: list[Callable[[WatchedStep], None]] = []
        self._source_starts = np.cumsum(source_sizes)[:-1]
        self._loss_scale, self._hooks = loss_scale, Hooks(projection)
        self._parts: list[MicroBatch] = []
        self._passes: list[PassSketches] = []
        self._has_worked = self._has_warned = False

    @property
    def can_aim(self) -> bool:
        """Whether `target_direction` works in this run."""
        target = self._prober.target
        has_target = target is not None and is_map_style(target.dataset) and len(target.dataset) > 0
        return has_target and not self._backend.why_no_gradients

    def target_direction(self, samples: int, seed: int) -> torch.Tensor:
        """[dim] for `samples` of the target set, which `seed` draws. Every rank gets the same.

        It is not finite if the probe overflowed. Without Adam's state it is the plain gradient's.
        """
        if not self._backend.between_steps:  # the probe would clear what has been accumulated
            raise D3dsError(
                "a step ended in the middle of a gradient accumulation. "
                "Call engine.step() once for each micro-batch, before taking the next."
            )
        with self._prober.session(seed):
            return self.projection.direction(
                self._prober, target_batch(self._prober, samples, seed)
            )

    def begin(self, step: int, parts: list[MicroBatch]) -> None:
        self._step, self._parts, self._scale = step, parts, self._loss_scale()
        self._passes, self._handed_out = list(map(PassSketches.of, parts)), 0
        self._storages = [storages(part.inputs) for part in parts]

    def hand_out(self, count: int) -> None:
        """The loop is given the step's next `count` micro-batches."""
        self._hooks.current = self._passes[self._handed_out]
        self._handed_out += count
        if not self._hooks.are_on:
            follow = self._backend.module.register_forward_pre_hook(
                self._follow, prepend=True, with_kwargs=True
            )
            self._hooks.put_on().enter_context(follow)

    def pause(self) -> None:
        """Leave nothing on the model. It needs no other rank."""
        self._hooks.take_off()

    def forget(self) -> None:
        """Drop a step that was begun."""
        self.pause()
        self._parts, self._passes, self._hooks.current = [], [], None

    def finish(self) -> None:
        """After the last backward pass of a step. It is one all-reduce of the sums by source."""
        parts, passes = self._parts, [own for own in self._passes if own.samples]
        self.forget()
        if not parts:
            return
        backend, dim = self._backend, self.projection.dim
        places, ids = (np.concatenate([getattr(p, n) for p in parts]) for n in ("places", "ids"))
        problem = self._problem_of(passes)
        sketches = torch.zeros(len(ids), dim, device=backend.device)
        if passes and not problem:  # the engine will average the ranks' gradients
            factor = (
                backend.batch_size
                / backend.data_ranks
                / (1 if self._scale is None else self._scale)
            )
            sketches = torch.cat([own.sketches() for own in passes]) * factor

        sources = np.searchsorted(self._source_starts, ids, side="right")
        members = torch.from_numpy(np.arange(len(self._source_starts) + 1)[:, None] == sources)
        ones = sketches.new_ones(len(ids), 1)
        columns = [sketches, sketches.square().sum(1, keepdim=True), ones, ones * bool(problem)]
        with torch.autocast(backend.device.type, enabled=False):
            totals = all_reduced(members.to(sketches) @ torch.cat(columns, 1))
        squares, counts, problems = totals[:, dim:].cpu().double().numpy().T
        if problems.any():
            self._report(next(filter(None, from_all_ranks(problem))))
        elif np.isfinite(squares).all():
            self._has_worked = True
            by_source = totals[:, :dim], squares, counts.round().astype(np.int64)
            watched = WatchedStep(self._step, places, ids, sources, sketches, *by_source)
            for listener in self.listeners:
                listener(watched)

    def _follow(self, module: Any, arguments: Any, keywords: Any) -> None:
        """Find the micro-batch that the model is called on. A loop may hold all of a step's."""
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        given, out = storages([arguments, keywords]), range(self._handed_out)
        same = [self._passes[n] for n in out if self._storages[n] & given]
        if len(same) != 1:  # the loop has copied it: take them in turn
            same = [self._passes[n] for n in out if not self._passes[n].is_through]
        self._hooks.current = same[0] if same else None

    def _problem_of(self, passes: list[PassSketches]) -> str:
        if self._scale is None and any(own.has_fp16_gradients for own in passes):
            return _UNKNOWN_SCALE
        return next(filter(None, (own.why_no_sketches() for own in passes)), "")

    def _report(self, problem: str) -> None:
        """Once it has worked, a loop that skips a backward pass must not lose its run to that."""
        if not self._has_worked:
            raise D3dsError(f"watch cannot work here: {problem}, or turn watch off.")
        if not self._has_warned and rank() == 0:
            log.warning(
                "step %d has no sketches, nor will any like it: %s", self._step + 1, problem
            )
        self._has_warned = True
