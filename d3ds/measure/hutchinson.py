"""Hutchinson's estimate of the Hessian's diagonal: the mean of u * (H u) over random signs u."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from d3ds.measure.differences import weight_steps
from d3ds.measure.prober import Prober, Tensors, Vector
from d3ds.window import SKETCH, SKETCHES, ArraySpec, Measurement, Window, WindowShape
from d3ds_kernels.hashing import key_of

_REPEAT_EVERY = 8  # one batch in this many is probed once more, to learn how noisy a probe is
_PROBED_BATCHES = 16  # a probe is nearly all noise on a transformer, so more buy little


@dataclass
class Hutchinson(Measurement):
    """Sketches the diagonal Hessians of the window's first batches, and their mean.

    H u is a central difference of two gradients, on a share of the batch. The probes add up in one
    buffer. A sketch is linear, so a probe's sketch is the change in the buffer's.
    """

    probes: int = 1
    batches: int | None = None
    share: float | None = None
    repeats: bool = True

    @property
    def arrays(self) -> dict[str, ArraySpec]:  # type: ignore[override]
        arrays = {"curvature": SKETCHES, "window_curvature": SKETCH, "moment_root": SKETCH}
        return arrays | {"curvature_repeat": SKETCHES} if self.repeats else arrays

    def probe_size(self, batch_size: int) -> int:
        return math.ceil((self.share or 1 / 8) * batch_size)

    def draws(self, steps: int) -> list[tuple[int, int]]:
        """List the row and the number of each probe. The repeats come last."""
        rows = range(min(self.batches or (_PROBED_BATCHES if self.repeats else steps), steps))
        repeated = rows[: math.ceil(len(rows) / _REPEAT_EVERY)] if self.repeats else ()
        firsts = [(row, number) for row in rows for number in range(self.probes)]
        return firsts + [(row, self.probes) for row in repeated]

    def passes(self, shape: WindowShape) -> float:
        probe = shape.share(self.probe_size(shape.drawn))
        return 2 * probe * len(self.draws(shape.steps)) / shape.steps

    def run(self, prober: Prober, window: Window) -> Tensors:
        draws, size = self.draws(len(window)), self.probe_size(len(window.samples[0]))
        keys = [key_of("hutchinson", window.seed, *draw) for draw in draws]
        probed = [
            _subset(window.samples[row], size, key)
            for (row, _), key in zip(draws, keys, strict=True)
        ]
        moment_root = prober.sketch([v.sqrt() for v in prober.second_moments()])
        _, steps = weight_steps(prober)
        devices = [weights.device for weights in prober.gradients.weights()]
        total: Vector = []
        running = []
        for batch, key in zip(prober.load(probed), keys, strict=True):
            signs = prober.sketcher.signs(key, devices)
            for side in (1, -1):
                prober.move(signs, [side * step for step in steps])
                gradient = prober.scaled_gradient(batch)
                total = total or [torch.zeros_like(g, dtype=torch.float32) for g in gradient]
                for sums, g, u, step in zip(total, gradient, signs, steps, strict=True):
                    sums.addcmul_(g, u.to(g.device), value=side / (2 * step * prober.scale))
            running.append(prober.sketch(total))
            del signs
        sketches = torch.stack(running).diff(dim=0, prepend=torch.zeros_like(running[0])[None])
        firsts = sum(number < self.probes for _, number in draws)
        measured = {"curvature": sketches[:firsts].unflatten(0, (-1, self.probes)).mean(dim=1)}
        if self.repeats:
            measured["curvature_repeat"] = sketches[firsts:]
        # A negative entry of the mean is mostly noise. Only here, before the sketch, can it be cut.
        clamped = prober.sketch([sums.clamp_(min=0) for sums in total]) / len(draws)
        return measured | {"window_curvature": clamped, "moment_root": moment_root}


def _subset(ids: np.ndarray, count: int, key: int) -> np.ndarray:
    """Draw `count` ids by a hash, so that no release of NumPy changes the draw."""
    return ids[sorted(range(len(ids)), key=lambda index: key_of(key, index))[:count]]
