"""Probes: passes through the model that leave no trace in training."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch

from d3ds.backends.base import GradientAccess, LossFn
from d3ds.backends.optimizers import is_partly_adam
from d3ds.backends.ownership import check_one_owner
from d3ds.backends.ranks import all_reduced, from_all_ranks, rank, sum_over_ranks
from d3ds.console import log
from d3ds.errors import D3dsError
from d3ds.loading.batches import Batch, Loader, MicroBatch
from d3ds.loading.losses import default_sample_loss, token_losses
from d3ds.measure.modes import ProbeModes
from d3ds.measure.sketcher import Sketcher
from d3ds.randomness import seeded
from d3ds.stopwatch import Stopwatch
from d3ds.window import Arrays, Measurement, Window

FORWARD = 1 / 3
"""The cost of a forward pass, in forward and backward passes."""

Vector = list[torch.Tensor]
"""This rank's part of a vector in parameter space: one flat tensor for each shard."""
Tensors = dict[str, torch.Tensor]
"""This rank's parts of some arrays, by name."""

_ADAM_DAMPING = 0.01  # of the mean second moment, so that a rare token's weights do not dominate


class Prober:
    """Computes losses, gradients and sketches, at the current weights or a step away.

    A measurement's `run` gets one. All ranks must make the same calls, and each gets its own part
    of the result: the parts of a loss or of a sketch add up to the whole.
    """

    def __init__(
        self,
        loader: Loader,
        loss_fn: LossFn,
        sketch_dim: int,
        seed: int,
        sample_loss_fn: LossFn = default_sample_loss,
        target: Loader | None = None,
        stopwatch: Stopwatch | None = None,
    ) -> None:
        self.backend, self.target = loader.backend, target
        self._loader, self._sample_loss_fn = loader, sample_loss_fn
        self.sketch_dim, self.seed = sketch_dim, seed
        self._stopwatch = stopwatch or Stopwatch()
        self._modes = ProbeModes(self.backend, loss_fn)
        self._origin: Vector | None = None
        self._moved = self._has_warned = False
        self.watched: Any = None
        """With `watch`, the `watch.recent.RecentSketches` that has summed the last window."""

    def measure(self, measurements: Sequence[Measurement], window: Window) -> Arrays:
        """Run the measurements, and sum the ranks' parts in one all-reduce, for every rank."""
        found: dict[str, Any] = {}
        with self.session(window.seed), self._stopwatch("probe"):
            for measurement in measurements:
                found |= _checked(measurement, measurement.run(self, window))
                self.restore_weights()
            parts = {name: value for name, value in found.items() if torch.is_tensor(value)}
            found |= self._summed(parts) if parts else {}
        specs = {name: spec for m in measurements for name, spec in m.arrays.items()}
        with np.errstate(over="ignore"):
            return {name: np.asarray(value, specs[name].dtype) for name, value in found.items()}

    @contextmanager
    def session(self, seed: int) -> Iterator[None]:
        """Turn dropout off. On exit, restore the weights, the modes and the generators."""
        with seeded(seed), self._modes.without_dropout(), self.backend.probing():
            try:
                with torch.enable_grad():
                    yield
            finally:
                # After an error the other ranks may be anywhere, so this part needs none of them.
                self._restore_own_shards()
                vars(self).pop("sqrt_preconditioner", None)
            self.restore_weights()

    def load(self, batches: Iterable[np.ndarray]) -> list[Batch]:
        """Load this rank's micro-batches of each row of sample ids."""
        return self._loader.load_all(list(batches))

    def loss(self, batch: Batch) -> torch.Tensor:
        """Return this rank's part of the batch's mean loss."""
        shares = [part.share / self.backend.copies for part in batch.parts]
        with torch.no_grad():
            inputs = map(self._loader.on_device, batch.parts)
            losses = self.backend.losses(self._modes.loss, inputs, len(shares)).double()
        return (losses * losses.new_tensor(shares)).sum()

    def loss_of(self, model: Any, part: MicroBatch) -> torch.Tensor:
        """Return one micro-batch's mean loss, for a backward pass that the caller makes."""
        return self._modes.loss(model, self._loader.on_device(part))

    def sample_losses(self, batch: Batch) -> torch.Tensor:
        """Return this rank's part of each sample's loss. The ranks' parts add up to it."""
        device, is_branched = self.backend.device, batch.parts[0].has_branches
        totals = torch.zeros(2, batch.size, dtype=torch.float64, device=device)
        with torch.no_grad():
            for part in batch.parts:
                inputs = self._loader.on_device(part)
                if part.lengths is not None or is_branched:
                    sums, counts = map(part.sum_by_sample, token_losses(self.backend.model, inputs))
                else:
                    sums = self._sample_loss_fn(self.backend.model, inputs)
                    counts = torch.ones_like(sums)
                if not len(part.places):
                    continue
                if sums.shape != part.places.shape:
                    raise D3dsError(
                        f"sample_loss_fn should return one loss for each sample, not {sums.shape}"
                    )
                added = torch.stack([sums.to(totals), counts.to(totals)])
                totals.index_add_(1, torch.from_numpy(part.places).to(device), added)
        sums, counts = totals
        if is_branched:  # other ranks have some of a conversation's targets
            counts = all_reduced(counts) / self.backend.copies
        return sums / counts.clamp(min=1) / self.backend.copies

    def gradient(self, batch: Batch) -> Vector:
        """Return the gradient of the batch's mean loss, as a copy in fp32."""
        return [piece.float() / self.scale for piece in self.scaled_gradient(batch)]

    def scaled_gradient(self, batch: Batch) -> Vector:
        """Return the gradient times `scale`. It is in the engine's buffers until the next pass."""
        self.gradients.clear_gradients()
        weights = [part.share * self.backend.data_ranks for part in batch.parts]
        self.gradients.backward(self._modes.loss, map(self._loader.on_device, batch.parts), weights)
        return [shard.detach() for shard in self.gradients.gradients()]

    def sketch(self, vector: Vector) -> torch.Tensor:
        """Return [k] numbers that preserve inner products to within about 1 / sqrt(k)."""
        return self.sketcher.sketch(vector)

    def total(self, parts: Iterable[torch.Tensor]) -> float:
        """Sum scalars over all ranks. This waits for the device, so call it seldom."""
        return float(sum_over_ranks(float(sum(parts)), self.backend.device))

    def move(self, direction: Iterable[torch.Tensor], distances: Iterable[float]) -> None:
        """Set each shard to its original weights plus its distance times its direction."""
        weights = self.gradients.weights()
        if self._origin is None:
            self._origin, self._moved = [shard.clone() for shard in weights], True
        for shard, origin, piece, step in zip(
            weights, self._origin, direction, distances, strict=False
        ):
            torch.add(origin.float(), piece.to(origin.device), alpha=step, out=shard)
        self.gradients.publish_weights()

    def displacement(self) -> Iterator[torch.Tensor]:
        """Yield the last move as it took effect, after rounding to the weights' precision."""
        assert self._origin is not None
        access = self.gradients
        for shard, moved, origin in zip(access.shards, access.weights(), self._origin, strict=True):
            dtype = access.dtype_of(shard.parameter)
            yield moved.to(dtype).float() - origin.to(dtype)

    def restore_weights(self) -> None:
        """Undo any move, on all ranks. It also completes a session that an error cut short."""
        self._restore_own_shards()
        if self._moved:
            self.gradients.publish_weights(as_before=True)
            self._moved = False

    def keep_weights_gathered(self) -> AbstractContextManager[None]:
        """Let ZeRO-3 gather the weights only once. No weight may move inside."""
        return self.backend.keep_weights_gathered()

    @cached_property
    def gradients(self) -> GradientAccess:
        """The backend, after a check that the ranks' shards cover every weight once."""
        if not isinstance(self.backend, GradientAccess):
            raise D3dsError(self.backend.why_no_gradients)
        check_one_owner(self.backend)
        return self.backend

    @cached_property
    def sketcher(self) -> Sketcher:
        return Sketcher(self.gradients.shards, self.sketch_dim, self.seed, self._stopwatch)

    @property
    def scale(self) -> float:
        """The loss scale of probes, which keeps fp16 gradients from underflowing."""
        return self.gradients.gradient_scale

    @cached_property
    def dtype(self) -> torch.dtype:
        """The dtype of the first trainable weight on any rank. A pipeline stage may have none."""
        trainable = (p for p in self.backend.module.parameters() if p.requires_grad)
        dtypes = list(map(self.backend.dtype_of, trainable))[:1]
        return next(found[0] for found in from_all_ranks(dtypes) if found)

    def second_moments(self) -> Vector:
        """Return Adam's v. If only some weights have it, return zeros: the rest would seem flat."""
        moments, name = self.gradients.second_moments(), self.backend.optimizer_name
        if not is_partly_adam(name, self.backend.optimizer.param_groups):
            return moments
        if rank() == 0 and not self._has_warned:
            log.warning(
                "under %s only some weights have Adam's second moment, "
                "so the policy does without it and reads plain gradients",
                name,
            )
        self._has_warned = True
        return [moment.new_zeros(1).expand(len(moment)) for moment in moments]

    @cached_property
    def sqrt_preconditioner(self) -> Vector:
        """The root of Adam's P = (v + damping)^(-1/2), or ones if there is no Adam state."""
        moments = self.second_moments()
        mean = self.mean(moment.sum(dtype=torch.float64) for moment in moments)
        if not mean:
            return [torch.ones(len(moment), device=moment.device) for moment in moments]
        return [(moment.float() + _ADAM_DAMPING * mean).pow_(-0.25) for moment in moments]

    def times_sqrt_preconditioner(self, vector: Vector) -> Vector:
        """Multiply by sqrt(P) in place, which is safe since a probe's gradient is discarded."""
        for piece, root in zip(vector, self.sqrt_preconditioner, strict=True):
            piece.mul_(root.to(piece.device))
        return vector

    def preconditioned(self, vector: Vector) -> Iterator[torch.Tensor]:
        """Yield P times the vector in fp32, one piece at a time to save memory."""
        moments = self.second_moments()
        mean = self.mean(moment.sum(dtype=torch.float32) for moment in moments)
        for piece, moment in zip(vector, moments, strict=True):
            if mean:
                yield (moment.float() + _ADAM_DAMPING * mean).rsqrt_().to(piece.device).mul_(piece)
            else:
                yield piece.float()

    def mean(self, sums: Iterable[torch.Tensor]) -> float:
        """Turn a sum for each shard into the mean over all weights."""
        return self.total(sums) / sum(self.gradients.sizes.values())

    def _restore_own_shards(self) -> None:
        """Copy the original weights back. Subtracting the step would round differently."""
        if self._origin is not None:
            for shard, original in zip(self.gradients.weights(), self._origin, strict=True):
                shard.copy_(original)
            self._origin = None

    def _summed(self, parts: Tensors) -> Arrays:
        device = self.backend.device
        flat = torch.cat(
            [part.detach().to(device, torch.float64).ravel() for part in parts.values()]
        )
        with self._stopwatch("all_reduce"):
            total = sum_over_ranks(flat, device)
        pieces = np.split(total, np.cumsum([part.numel() for part in parts.values()])[:-1])
        return {name: p.reshape(parts[name].shape) for name, p in zip(parts, pieces, strict=True)}


def stack(rows: Iterable[Tensors]) -> Tensors:
    rows = list(rows)
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def _checked(measurement: Measurement, found: Any) -> dict[str, Any]:
    if not isinstance(found, dict) or found.keys() != measurement.arrays.keys():
        raise D3dsError(
            f"{type(measurement).__name__}.run should return a dict of the arrays that it lists: "
            f"{', '.join(measurement.arrays)}"
        )
    return found
