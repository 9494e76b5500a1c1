"""The tools that all measurements share."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from d3ds.backends.ranks import sum_over_ranks
from d3ds.config.schedule import ScheduleConfig
from d3ds.scheduler.batches import Batch, Loader
from d3ds.scheduler.probe import Probe, Vector
from d3ds.scheduler.sketcher import Sketcher
from d3ds_kernels.hashing import key_of

Tensors = dict[str, torch.Tensor]
"""This rank's parts of some measurements, by their names in the store."""

_ADAM_DAMPING = 0.01  # of the mean second moment, so that a rare token's weights do not dominate


@dataclass(frozen=True)
class Meter:
    """For one window, while the weights and the optimizer's state stay as they are."""

    probe: Probe
    sketcher: Sketcher
    settings: ScheduleConfig
    samples: Sequence[np.ndarray]
    step_size: float
    seed: int
    target: Loader | None = None

    @cached_property
    def batches(self) -> list[Batch]:
        return self.probe.load_all(self.samples)

    @cached_property
    def roots(self) -> Vector:
        """The square root of Adam's preconditioner P, which is 1 where there is no Adam state."""
        moments = self.probe.backend.second_moments()
        mean = self.mean(moment.sum(dtype=torch.float64) for moment in moments)
        if not mean:
            return [torch.ones(len(moment), device=moment.device) for moment in moments]
        return [(moment.float() + _ADAM_DAMPING * mean).pow_(-0.25) for moment in moments]

    def step_of(self, batch: Batch) -> tuple[Vector, Tensors]:
        """The direction of the batch's look-ahead step times `gradient_scale`, and its sketches."""
        gradient, scale = self.probe.gradient(batch), self.probe.backend.gradient_scale
        if self.settings.precondition:
            linear = self.sketcher.sketch(self.times_roots(gradient))
            _, square = self.sketcher.sketch_with_square(self.times_roots(gradient))
        else:
            linear, square = self.sketcher.sketch_with_square(gradient)
        return gradient, {"gradient": linear / scale, "gradient_squared": square / scale**2}

    def times_roots(self, vector: Vector) -> Vector:
        """In place, since a probe's gradient is thrown away."""
        for piece, root in zip(vector, self.roots, strict=True):
            piece.mul_(root.to(piece.device))
        return vector

    def total(self, parts: Iterable[torch.Tensor]) -> float:
        """The sum of all ranks' scalars. It waits for the device, so call it seldom."""
        return float(sum_over_ranks(float(sum(parts)), self.probe.backend.device))

    def mean(self, parts: Iterable[torch.Tensor]) -> float:
        return self.total(parts) / sum(self.probe.backend.sizes.values())

    def distance_for(self, slope: float, loss: float) -> float:
        """How far to go down this slope for the loss to change well above its rounding."""
        is_usable = 0 < slope < math.inf and 0 < abs(loss) < math.inf
        return self.probe.relative_step * abs(loss) / slope if is_usable else 1.0


def choose(ids: np.ndarray, count: int, key: int) -> np.ndarray:
    """A random few, the same in every release of NumPy."""
    return ids[sorted(range(len(ids)), key=lambda place: key_of(key, place))[:count]]


def stack(rows: Iterable[Tensors]) -> Tensors:
    rows = list(rows)
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
