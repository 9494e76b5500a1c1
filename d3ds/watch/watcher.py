"""The watcher collects each step's sketches, sums them over the ranks, and tells listeners."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from d3ds.backends.ranks import all_reduced, from_all_ranks, rank, world_size
from d3ds.console import log
from d3ds.errors import D3dsError
from d3ds.loading.batches import MicroBatch
from d3ds.loading.datasets import is_map_style
from d3ds.measure.gradients import target_batch
from d3ds.measure.prober import Prober
from d3ds.watch.hooks import Hooks, PassSketches, storages
from d3ds.watch.projection import Projection

_UNKNOWN_SCALE = "gradients are in fp16, and their loss scale is not known. Give attach grad_scaler"


@dataclass(frozen=True)
class WatchedStep:
    """One trained step. Its tensors are fp32, on the backend's device.

    A sample's sketch is of its part in the step's gradient before clipping, times the batch size.
    So the mean over all ranks' samples is the sketch of the step's gradient.
    """

    step: int
    """The step's number, from 0."""
    places: np.ndarray
    """[n] The indices of this rank's samples in the global batch."""
    ids: np.ndarray
    sources: np.ndarray
    """[n] The index of each sample's source. A single dataset is source 0."""
    sketches: torch.Tensor
    """[n, dim] The sketch of each sample."""
    source_sums: torch.Tensor
    """[sources, dim] The sum of each source's sketches, over all ranks."""
    source_squares: np.ndarray
    """[sources] The sum of each source's squared norms, over all ranks."""
    source_counts: np.ndarray
    """[sources] The number of each source's samples, over all ranks."""


class Watcher:
    """The scheduler calls `begin`, `hand_out` and `finish` for each step, on all ranks.

    After each step, and before the next is planned or saved, every rank calls each of `listeners`.
    A step whose gradient is not finite, as after an overflow in fp16, is skipped on all ranks.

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
    def has_target(self) -> bool:
        """Whether `target_direction` works in this run."""
        target = self._prober.target
        has_target = target is not None and is_map_style(target.dataset) and len(target.dataset) > 0
        return has_target and not self._backend.why_no_gradients

    def target_direction(self, samples: int, seed: int) -> torch.Tensor:
        """Sketch the preconditioned gradient of `samples` random samples of the target set.

        All ranks call this between steps, and get the same [dim] vector. Its product with a
        sample's sketch estimates how much that sample helps the target. It is not finite if the
        probe overflowed. Without Adam's state it is the sketch of the plain gradient.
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
        self.pieces = parts[0].pieces
        self._passes = [PassSketches.of(part, self._backend.context) for part in parts]
        self._handed_out = 0
        self._storages = [storages(part.inputs) for part in parts]

    def hand_out(self, count: int) -> None:
        """Note that the loop receives the step's next `count` micro-batches."""
        self._hooks.current = self._passes[self._handed_out]
        self._handed_out += count
        if not self._hooks.are_installed:
            follow = self._backend.module.register_forward_pre_hook(
                torch.compiler.disable(self._find_micro_batch), prepend=True, with_kwargs=True
            )
            self._hooks.install().enter_context(follow)

    def pause(self) -> None:
        """Remove all hooks from the model. This needs no other rank."""
        self._hooks.remove()

    def forget(self) -> None:
        """Drop a step that was begun."""
        self.pause()
        self._parts, self._passes, self._hooks.current = [], [], None

    def finish(self) -> None:
        """End a step after its last backward pass, with one all-reduce of the sums by source."""
        parts, passes = self._parts, [p for p in self._passes if p.samples]
        self.forget()
        if not parts:
            return
        backend, dim = self._backend, self.projection.dim
        places, ids = (np.concatenate([getattr(p, n) for p in parts]) for n in ("places", "ids"))
        problem = self._problem_of(passes)
        sketches = torch.zeros(len(ids), dim, device=backend.device)
        if passes and not problem:  # the engine will average the ranks' gradients
            scale = 1 if self._scale is None else self._scale
            factor = backend.batch_size * self.pieces / world_size() / scale
            sketches = torch.cat([p.sketches() for p in passes]) * factor
        sketches = backend.context.summed(sketches)
        reports = backend.context.rank == 0  # the first of the ranks that share a sample
        kept = np.full(len(ids), reports)
        if parts[0].has_branches:  # the rank with a conversation's first branch reports their sum
            indices = torch.from_numpy(places).to(backend.device)
            sums = sketches.new_zeros(backend.batch_size, dim)
            sketches = all_reduced(sums.index_add_(0, indices, sketches * reports))[indices]
            kept &= np.concatenate([part.is_first_branch for part in parts])
        if not kept.all():
            places, ids, sketches = places[kept], ids[kept], sketches[np.flatnonzero(kept)]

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

    def _find_micro_batch(self, module: Any, arguments: Any, keywords: Any) -> None:
        """Find the micro-batch that the model is called on. A loop may hold all of a step's."""
        if not torch.is_grad_enabled():
            return
        given, out = storages([arguments, keywords]), range(self._handed_out)
        same = [self._passes[n] for n in out if self._storages[n] & given]
        if len(same) != 1:  # the loop has copied it: take them in turn
            same = [self._passes[n] for n in out if not self._passes[n].saw_backward]
        self._hooks.current = same[0] if same else None

    def _problem_of(self, passes: list[PassSketches]) -> str:
        if self._scale is None and any(p.has_fp16_gradients for p in passes):
            return _UNKNOWN_SCALE
        return next(filter(None, (p.why_no_sketches() for p in passes)), "")

    def _report(self, problem: str) -> None:
        """Raise in the first step. Later only warn, so that one skipped pass ends no run."""
        if not self._has_worked:
            raise D3dsError(f"watch cannot work here: {problem}, or turn watch off.")
        if not self._has_warned and rank() == 0:
            log.warning(
                "step %d has no sketches, nor will any like it: %s", self._step + 1, problem
            )
        self._has_warned = True
