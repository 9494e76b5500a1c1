"""Measuring a window: each rank sketches its own shards, and only the sketches are summed."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np
import torch

from d3ds.backends.ranks import sum_over_ranks
from d3ds.config.schedule import ScheduleConfig
from d3ds.policies.base import Arrays, Measurement
from d3ds.scheduler.probe import Probe
from d3ds.scheduler.sketcher import Sketcher
from d3ds_kernels.hashing import key_of

_REPEAT_EVERY = 8  # one batch in this many is probed once more, to learn how noisy a probe is
_ADAM_DAMPING = 0.01  # of the mean second moment, so that a rare token's weights do not dominate
_GRADIENT_STEP = 1 / 16  # the loss bends far more along a gradient than along random signs


def probe_passes(
    needs: Collection[Measurement], settings: ScheduleConfig, batch_size: int, ranks: int
) -> float:
    """What measuring one batch costs, in forward and backward passes over a whole batch."""
    passes = float("gradient" in needs) + 2 * ("commutator" in needs)
    if "lookahead" in needs:  # a forward pass alone is about a third
        passes += (settings.window + 1) / 3
    if "curvature" in needs:
        read = math.ceil(math.ceil(settings.probe_share * batch_size) / ranks) * ranks
        draws = settings.probes + _repeats(settings, settings.window) / settings.window
        passes += 2 * draws * read / batch_size
    return passes


def sketches_per_window(needs: Collection[Measurement], settings: ScheduleConfig) -> int:
    per_batch = 2 * ("gradient" in needs) + 2 * ("commutator" in needs) + ("curvature" in needs)
    repeats = _repeats(settings, settings.window) if "curvature" in needs else 0
    return per_batch * settings.window + repeats + ("second_moment" in needs)


def _repeats(settings: ScheduleConfig, batches: int) -> int:
    return math.ceil(batches / _REPEAT_EVERY) if settings.shrinkage is None else 0


@dataclass(frozen=True)
class Meter:
    probe: Probe
    sketcher: Sketcher
    settings: ScheduleConfig

    def measure(
        self,
        batches: Sequence[np.ndarray],
        needs: Collection[Measurement],
        step_size: float,
        seed: int,
    ) -> Arrays:
        """The measurements of these batches of sample ids. Every rank calls it and gets them."""
        local: Arrays = {}
        with self.probe.session(seed), np.errstate(invalid="ignore", over="ignore"):
            if "commutator" in needs:
                local |= self._commutator(batches)
            elif "lookahead" in needs:
                local |= self._lookahead(batches, step_size)
            elif "gradient" in needs:
                local |= _stack(self._sketch(self._gradient(ids)) for ids in batches)
            if "second_moment" in needs:
                local["second_moment"] = self.sketcher.sketch(self.probe.backend.second_moments())
            if "curvature" in needs:
                local |= self._curvature(batches, seed)
            return self._sum(local)

    def _sum(self, local: Arrays) -> Arrays:
        """One all-reduce for the whole window."""
        flat = np.concatenate([value.ravel() for value in local.values()])
        total = sum_over_ranks(flat, self.probe.backend.device).astype(np.float32)
        pieces = np.split(total, np.cumsum([value.size for value in local.values()])[:-1])
        return {name: p.reshape(local[name].shape) for name, p in zip(local, pieces, strict=True)}

    def _gradient(self, ids: np.ndarray) -> list[torch.Tensor]:
        return self.probe.gradient(self.probe.load(ids))

    def _sketch(self, gradient: list[torch.Tensor]) -> Arrays:
        linear, square = self.sketcher.sketch_with_square(gradient)
        scale = self.probe.backend.gradient_scale
        return {"gradient": linear / scale, "gradient_squared": square / scale**2}

    def _hessian_product(
        self,
        ids: np.ndarray,
        direction: list[torch.Tensor],
        distances: Iterable[float],
        factors: Sequence[tuple[torch.Tensor, float]],
    ) -> np.ndarray:
        """The sketch of factor * (H direction * distance), by a central difference.

        A sketch is linear, so the two gradients are subtracted as sketches and never stored.
        """
        batch, distances = self.probe.load(ids), list(distances)
        sides = []
        for side in (1, -1):
            self.probe.move(direction, [side * distance for distance in distances])
            gradient = self.probe.gradient(batch)
            sides.append(
                self.sketcher.sketch(
                    g.float() * tensor.to(g.device) * number
                    for g, (tensor, number) in zip(gradient, factors, strict=True)
                )
            )
        return (sides[0] - sides[1]) / (2 * self.probe.backend.gradient_scale)

    def _curvature(self, batches: Sequence[np.ndarray], seed: int) -> Arrays:
        """Hutchinson's estimate of each batch's diagonal Hessian: u * (H u) for random signs u."""
        _, steps = self.probe.finite_steps()
        devices = [weights.device for weights in self.probe.backend.weights()]

        def one_probe(row: int, draw: int) -> np.ndarray:
            key, ids = key_of("hutchinson", seed, row, draw), batches[row]
            chosen = sorted(range(len(ids)), key=lambda place: key_of(key, place))
            part = ids[chosen[: math.ceil(self.settings.probe_share * len(ids))]]
            signs = self.sketcher.signs(key, devices)
            factors = [(u, 1 / step) for u, step in zip(signs, steps, strict=True)]
            return self._hessian_product(part, signs, steps, factors)

        rows, draws = range(len(batches)), self.settings.probes
        own = [np.mean([one_probe(row, draw) for draw in range(draws)], axis=0) for row in rows]
        measured = {"curvature": np.array(own)}
        if repeated := rows[: _repeats(self.settings, len(batches))]:
            measured["curvature_repeat"] = np.array([one_probe(row, draws) for row in repeated])
        return measured

    def _lookahead(self, batches: Sequence[np.ndarray], step_size: float) -> Arrays:
        """Each batch's loss after a plain gradient step on each batch, less its loss now."""
        probe = self.probe
        loaded = [probe.load(ids) for ids in batches]
        before = np.array([probe.loss(batch) for batch in loaded])
        rows = []
        for batch in loaded:
            gradient = probe.gradient(batch)
            sketches = self._sketch(gradient)
            probe.move(gradient, repeat(-step_size / probe.backend.gradient_scale))
            after = np.array([probe.loss(other) for other in loaded])
            probe.come_back()
            rows.append({**sketches, "loss_change": after - before})
        return _stack(rows)

    def _commutator(self, batches: Sequence[np.ndarray]) -> Arrays:
        """Sketches whose inner products are <H_i P t, P g_j>.

        t is the batches' mean gradient and P Adam's preconditioner, or 1 without one. Each side
        carries the root of the second P, which keeps the projection's error smallest.
        """
        backend = self.probe.backend
        roots = self._preconditioner_roots()
        target = [torch.zeros_like(root) for root in roots]
        rows = []
        for ids in batches:
            gradient = self._gradient(ids)
            scaled = [g.to(r.device) * r for g, r in zip(gradient, roots, strict=True)]
            for total, part, root in zip(target, scaled, roots, strict=True):
                total.addcmul_(part, root, value=1 / (len(batches) * backend.gradient_scale))
            scaled_sketch = self.sketcher.sketch(scaled) / backend.gradient_scale
            rows.append({**self._sketch(gradient), "scaled_gradient": scaled_sketch})
            del scaled
        rms = math.sqrt(self._mean(part.square() for part in target))
        distance = _GRADIENT_STEP * self.probe.finite_steps()[0] / rms if 0 < rms < math.inf else 1
        factors = [(root, 1 / distance) for root in roots]
        for row, ids in zip(rows, batches, strict=True):
            row["hessian_product"] = self._hessian_product(
                ids, target, [distance] * len(target), factors
            )
        return _stack(rows)

    def _preconditioner_roots(self) -> list[torch.Tensor]:
        moments = self.probe.backend.second_moments()
        mean = self._mean(moments)
        if not mean:
            return [torch.ones(len(moment), device=moment.device) for moment in moments]
        return [(moment.float() / mean + _ADAM_DAMPING) ** -0.25 for moment in moments]

    def _mean(self, vector: Iterable[torch.Tensor]) -> float:
        backend = self.probe.backend
        local = sum((float(part.sum(dtype=torch.float64)) for part in vector), 0.0)
        return float(sum_over_ranks(local, backend.device)) / sum(backend.sizes.values())


def _stack(rows: Iterable[Arrays]) -> Arrays:
    rows = list(rows)
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}
