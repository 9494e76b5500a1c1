"""Passes through the model that training never notices."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch

from d3ds.backends.base import LossFn
from d3ds.backends.ranks import from_all_ranks, sum_over_ranks
from d3ds.errors import D3dsError
from d3ds.scheduler.batches import Batch, Loader
from d3ds.scheduler.losses import default_sample_loss
from d3ds.scheduler.modes import ProbeModes
from d3ds.scheduler.randomness import seeded

# A finite difference moves each weight by this share of the weights' RMS. Less drowns in rounding,
# and more leaves the range where the gradient is linear.
_RELATIVE_STEP, _RELATIVE_STEP_IN_BF16 = 0.01, 0.04
_SMALLEST_RMS = 0.02

Vector = list[torch.Tensor]
"""This rank's part of a vector in parameter space: one flat tensor for each shard."""


class Probe:
    """Losses and gradients at the current weights, or a step away from them."""

    def __init__(
        self, loader: Loader, loss_fn: LossFn, sample_loss_fn: LossFn = default_sample_loss
    ) -> None:
        self._sample_loss_fn = sample_loss_fn
        self.backend = loader.backend
        self.load_all = loader.load_all
        self._on_device = loader.on_device
        self._modes = ProbeModes(self.backend, loss_fn)
        self._origin: list[torch.Tensor] | None = None
        self._moved = False

    @contextmanager
    def session(self, seed: int) -> Iterator[None]:
        """Inside, dropout is off. Afterwards, weights, modes and generators are as before."""
        with seeded(seed), self._modes.without_dropout(), self.backend.probing():
            try:
                with torch.enable_grad():
                    yield
            finally:
                # After an error the other ranks may be anywhere, so this part needs none of them.
                self._restore_own_shards()
            self.come_back()

    def loss(self, batch: Batch) -> torch.Tensor:
        """This rank's part of the batch's mean loss."""
        shares = [part.share / self.backend.copies for part in batch.parts]
        with torch.no_grad():
            inputs = map(self._on_device, batch.parts)
            losses = self.backend.losses(self._modes.loss, inputs, len(shares)).double()
        return (losses * losses.new_tensor(shares)).sum()

    def sample_losses(self, batch: Batch, size: int) -> torch.Tensor:
        """Each sample's loss, with zeros for those of other ranks."""
        losses = torch.zeros(size, dtype=torch.float64, device=self.backend.device)
        with torch.no_grad():
            for part in batch.parts:
                own = self._sample_loss_fn(self.backend.model, self._on_device(part))
                if own.shape != (max(len(part.places), 1),):
                    raise D3dsError(
                        f"sample_loss_fn should return one loss for each sample, not {own.shape}"
                    )
                losses[part.places] = own[: len(part.places)].double() / self.backend.copies
        return losses

    def gradient(self, batch: Batch) -> Vector:
        """This rank's shards of the gradient times `gradient_scale`, valid until the next pass."""
        self.backend.clear_gradients()
        weights = [part.share * self.backend.data_ranks for part in batch.parts]
        self.backend.backward(self._modes.loss, map(self._on_device, batch.parts), weights)
        return [shard.detach() for shard in self.backend.gradients()]

    def move(self, direction: Iterable[torch.Tensor], distances: Iterable[float]) -> None:
        """Set each shard to its original weights plus its distance times its direction."""
        weights = self.backend.weights()
        if self._origin is None:
            self._origin, self._moved = [shard.clone() for shard in weights], True
        for shard, origin, way, far in zip(
            weights, self._origin, direction, distances, strict=False
        ):
            torch.add(origin.float(), way.to(origin.device), alpha=far, out=shard)
        self.backend.publish_weights()

    def displacement(self) -> Iterator[torch.Tensor]:
        assert self._origin is not None
        for shard, origin in zip(self.backend.weights(), self._origin, strict=True):
            yield shard.float() - origin

    def come_back(self) -> None:
        """Undo any move, on all ranks. It also completes a session that an error cut short."""
        self._restore_own_shards()
        if self._moved:
            self.backend.publish_weights(as_before=True)
            self._moved = False

    def _restore_own_shards(self) -> None:
        """From the copy: subtracting the step again would round differently."""
        if self._origin is not None:
            for shard, original in zip(self.backend.weights(), self._origin, strict=True):
                shard.copy_(original)
            self._origin = None

    @property
    def relative_step(self) -> float:
        return _RELATIVE_STEP_IN_BF16 if self._dtype == torch.bfloat16 else _RELATIVE_STEP

    @cached_property
    def _dtype(self) -> torch.dtype:
        """Of the first trainable weight of any rank: a pipeline's stage may have none."""
        own = [p.dtype for p in self.backend.module.parameters() if p.requires_grad][:1]
        return next(dtypes[0] for dtypes in from_all_ranks(own) if dtypes)

    def finite_steps(self) -> tuple[float, list[float]]:
        """How far to move a weight for a finite difference: in general, and for each shard.

        A parameter with large weights, such as a norm's gain, gets more, or 16 bits would lose it.
        """
        backend = self.backend
        rows = {name: row for row, name in enumerate(backend.sizes)}
        own = torch.zeros(len(rows), dtype=torch.float64, device=backend.device)
        for shard, weights in zip(backend.shards, backend.weights(), strict=True):
            own[rows[shard.name]] += weights.float().square().sum()
        squares = sum_over_ranks(own, backend.device)
        sizes = np.maximum(list(backend.sizes.values()), 1)
        rms = max(float(np.sqrt(squares.sum() / sizes.sum())), _SMALLEST_RMS)
        step = self.relative_step * rms
        steps = np.maximum(step, 2 * torch.finfo(self._dtype).eps * np.sqrt(squares / sizes))
        return step, [float(steps[rows[shard.name]]) for shard in backend.shards]
