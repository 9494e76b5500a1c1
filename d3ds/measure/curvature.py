"""Measurements of curvature along gradients, which step the weights and see what changes."""

import math
from dataclasses import dataclass
from itertools import repeat
from types import MappingProxyType

import numpy as np
import torch

from d3ds.console import log
from d3ds.measure.differences import descent_distance, weight_steps
from d3ds.measure.gradients import Gradients
from d3ds.measure.prober import FORWARD, Prober, Tensors, stack
from d3ds.order.shuffle import permute
from d3ds.window import SKETCHES, ArraySpec, Measurement, RunInfo, Window, WindowShape
from d3ds_kernels.hashing import key_of

_GRADIENT_STEP = 1 / 16  # the loss bends far more along a gradient than along random signs


class Lookahead(Gradients):
    """Measures `loss_change[i, j]`: how batch j's loss changes after a step on batch i."""

    arrays = MappingProxyType(Gradients.arrays | {"loss_change": ArraySpec(("steps", "steps"))})

    def check(self, run: RunInfo) -> None:
        super().check(run)
        if run.has_16_bit_weights:
            log.warning("with 16-bit weights, rounding hides most of a look-ahead step; use fp32")

    def passes(self, shape: WindowShape) -> float:
        return super().passes(shape) * (1 + (shape.steps + 1) * FORWARD)

    def run(self, prober: Prober, window: Window) -> Tensors:
        batches, rows = prober.load(window.samples), []
        before = torch.stack([prober.loss(batch) for batch in batches])
        for batch in batches:
            direction, sketches = self.step_of(prober, batch)
            prober.move(direction, repeat(-window.step_size / prober.scale))
            after = torch.stack([prober.loss(other) for other in batches])
            prober.restore_weights()
            rows.append({**sketches, "loss_change": after - before})
        return stack(rows)


@dataclass
class Secant(Gradients):
    """Measures `bend[i]` = g' H g for batch i's step g, by a second difference of the loss.

    The loss is that of one random subset of the window, which all batches share.
    """

    share: float | None = None
    arrays = MappingProxyType(Gradients.arrays | {"bend": ArraySpec(("steps",))})

    def probe_size(self, batch_size: int) -> int:
        return math.ceil((self.share or 1 / 2) * batch_size)

    def passes(self, shape: WindowShape) -> float:
        probe = shape.share(self.probe_size(shape.drawn))
        return super().passes(shape) + probe * (FORWARD + (2 + FORWARD) / shape.steps)

    def budgeted_passes(self, shape: WindowShape) -> float:
        probe = shape.share(self.probe_size(shape.drawn))
        return super().passes(shape) + probe * (FORWARD + 1 / shape.steps)

    def run(self, prober: Prober, window: Window) -> Tensors:
        ids, count = np.concatenate(list(window.samples)), self.probe_size(len(window.samples[0]))
        picks = permute(np.arange(count), len(ids), key_of("secant", window.seed))
        [shared] = prober.load([ids[picks]])
        before = prober.loss(shared)
        direction = [piece.float() / prober.scale for piece in self.step_of(prober, shared)[0]]
        slopes = prober.gradient(shared)
        slope = prober.total(torch.dot(*pair) for pair in zip(direction, slopes, strict=True))
        distance = descent_distance(prober, slope, prober.total([before]))
        del direction
        rows = []
        for batch in prober.load(window.samples):
            direction, sketches = self.step_of(prober, batch)
            prober.move(direction, repeat(-distance / prober.scale))
            moves = zip(prober.displacement(), slopes, strict=True)
            linear = sum(torch.dot(move.to(g.device), g).to(before) for move, g in moves)
            bend = prober.loss(shared) - before - linear
            prober.restore_weights()
            rows.append({**sketches, "bend": 2 * bend / distance**2})
        return stack(rows)


class Commutator(Measurement):
    """Measures sketches whose inner products are <H_i P t, P g_j>, the effect of a swap.

    t is the batches' mean gradient and P Adam's preconditioner, or 1 without one. Each side
    carries the root of the second P, which keeps the projection's error smallest.
    """

    arrays = MappingProxyType(
        Gradients.arrays | {"scaled_gradient": SKETCHES, "hessian_product": SKETCHES}
    )

    def passes(self, shape: WindowShape) -> float:
        return self.budgeted_passes(shape) * (1 + FORWARD / 3 / shape.steps)

    def budgeted_passes(self, shape: WindowShape) -> float:
        return 3 * shape.drawn / shape.batch_size

    def run(self, prober: Prober, window: Window) -> Tensors:
        batches, scale, rows = prober.load(window.samples), prober.scale, []
        precondition = prober.times_sqrt_preconditioner
        target = [torch.zeros_like(root) for root in prober.sqrt_preconditioner]
        with prober.keep_weights_gathered():
            for batch in batches:
                gradient, sketches = Gradients().step_of(prober, batch)
                for sums, piece in zip(target, precondition(gradient), strict=True):
                    sums.add_(piece.to(sums.device), alpha=1 / (len(batches) * scale))
                rows.append({**sketches, "scaled_gradient": prober.sketch(gradient) / scale})
            loss = prober.total([prober.loss(batches[0])])
        slope = prober.total(piece.square().sum() for piece in target)
        rms = math.sqrt(prober.mean(piece.square().sum() for piece in precondition(target)))
        # A mean gradient can be nearly flat, so each weight's move is limited too.
        by_weights = _GRADIENT_STEP * weight_steps(prober)[0] / rms if rms > 0 else math.inf
        distance = min(descent_distance(prober, slope, loss), by_weights)
        for row, batch in zip(rows, batches, strict=True):
            sides = []
            for side in (1, -1):
                prober.move(target, repeat(side * distance))
                sides.append(prober.sketch(precondition(prober.scaled_gradient(batch))))
            row["hessian_product"] = (sides[0] - sides[1]) / (2 * distance * scale)
        return stack(rows)
