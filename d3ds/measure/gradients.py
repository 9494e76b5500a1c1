"""Sketches of gradients and of Adam's state, at the current weights."""

from dataclasses import dataclass
from types import MappingProxyType

import torch

from d3ds.backends.optimizers import is_adam, is_muon
from d3ds.errors import D3dsError
from d3ds.loading.batches import Batch
from d3ds.measure.prober import Prober, Tensors, Vector, stack
from d3ds.order.shuffle import shuffled_batches
from d3ds.window import SKETCH, SKETCHES, ArraySpec, Measurement, RunInfo, Window, WindowShape


@dataclass
class Gradients(Measurement):
    """Sketches each batch's gradient g and its square: [L, k] each.

    With `precondition` it sketches sqrt(P) g and (P g)^2, where P is Adam's preconditioner.
    """

    precondition: bool = False
    arrays = MappingProxyType({"gradient": SKETCHES, "gradient_squared": SKETCHES})

    def check(self, run: RunInfo) -> None:
        if self.precondition and is_muon(run.optimizer or ""):
            raise D3dsError(
                f"precondition reads Adam's second moment, which {run.optimizer} does not keep "
                "for every weight. Leave precondition out."
            )

    def passes(self, shape: WindowShape) -> float:
        return shape.drawn / shape.batch_size

    def run(self, prober: Prober, window: Window) -> Tensors:
        with prober.keep_weights_gathered():
            return stack(self.step_of(prober, batch)[1] for batch in prober.load(window.samples))

    def step_of(self, prober: Prober, batch: Batch) -> tuple[Vector, Tensors]:
        """Return the direction of a step on the batch, times `prober.scale`, and its sketches."""
        gradient, sketcher, scale = prober.scaled_gradient(batch), prober.sketcher, prober.scale
        if self.precondition:
            linear = sketcher.sketch(prober.times_sqrt_preconditioner(gradient))
            _, square = sketcher.sketch_with_square(prober.times_sqrt_preconditioner(gradient))
        else:
            linear, square = sketcher.sketch_with_square(gradient)
        return gradient, {"gradient": linear / scale, "gradient_squared": square / scale**2}


class GroupGradients(Measurement):
    """Sketches sqrt(P) g for each group of `size` samples (default: a row): [L, groups, k]."""

    def __init__(self, size: int | None = None, name: str = "group_gradient") -> None:
        self.size, self.name = size, name
        self.arrays = {name: ArraySpec(("steps", "drawn", "sketch_dim"), prunable=True)}

    def check(self, run: RunInfo) -> None:
        if self.size and run.batch_size % self.size:
            raise D3dsError(f"group_size: {self.size} does not divide a batch of {run.batch_size}")

    def passes(self, shape: WindowShape) -> float:
        size, oversample = self.size or shape.drawn, shape.drawn / shape.batch_size
        return oversample * shape.share(size) * shape.batch_size / size

    def stored_bytes(self, shape: WindowShape) -> int:
        return super().stored_bytes(shape) // (self.size or shape.drawn)

    def run(self, prober: Prober, window: Window) -> Tensors:
        groups = prober.load(window.samples.reshape(-1, self.size or window.samples.shape[1]))
        mean_count = max(sum(group.count for group in groups) / len(groups), 1)
        with prober.keep_weights_gathered():
            sketches = [
                # A group counts in its batch's mean by how many targets it has.
                _preconditioned_sketch(prober, group).float()
                * (group.count / mean_count / prober.scale)
                for group in groups
            ]
        return {self.name: torch.stack(sketches).unflatten(0, (len(window), -1))}


class TargetGradient(Measurement):
    """Sketches sqrt(P) g for one random batch of the target set: [k]."""

    arrays = MappingProxyType({"target_gradient": SKETCH})

    def check(self, run: RunInfo) -> None:
        if not run.has_target:
            raise D3dsError(
                "the policy needs a target set: data.target in a config, "
                "or a map-style dataset as attach's target"
            )

    def passes(self, shape: WindowShape) -> float:
        return 1 / shape.steps

    def run(self, prober: Prober, window: Window) -> Tensors:
        batch = target_batch(prober, window.batch_size // window.pieces, window.seed)
        return {"target_gradient": _preconditioned_sketch(prober, batch) / prober.scale}


class SecondMoment(Measurement):
    """Sketches Adam's second moment v, which is 0 before the first step: [k]."""

    arrays = MappingProxyType({"second_moment": SKETCH})

    def check(self, run: RunInfo) -> None:
        if not is_adam(run.optimizer or "adam"):
            raise D3dsError(
                f"the policy reads Adam's second moment, which {run.optimizer} does not keep "
                "for every weight. In place of the estimator 'adam', use 'fisher'."
            )

    def passes(self, shape: WindowShape) -> float:
        return 0

    def run(self, prober: Prober, window: Window) -> Tensors:
        return {"second_moment": prober.sketcher.sketch(prober.second_moments())}


def target_batch(prober: Prober, samples: int, seed: int) -> Batch:
    """Load a random batch of the target set, or the whole set if that is smaller."""
    assert prober.target is not None
    size = len(prober.target.dataset)
    [batch] = prober.target.load_all(list(shuffled_batches(size, min(samples, size), 1, seed)))
    return batch


def _preconditioned_sketch(prober: Prober, batch: Batch) -> torch.Tensor:
    return prober.sketcher.sketch(prober.times_sqrt_preconditioner(prober.scaled_gradient(batch)))
