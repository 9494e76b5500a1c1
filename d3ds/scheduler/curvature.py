"""Measurements that move the weights. Finite differences, as ZeRO-3 has no double backward."""

import math
from itertools import repeat

import numpy as np
import torch

from d3ds.scheduler.cost import probe_size, probed_batches, repeats
from d3ds.scheduler.meter import Meter, Tensors, choose, stack
from d3ds.scheduler.probe import Vector
from d3ds_kernels.hashing import key_of

_GRADIENT_STEP = 1 / 16  # the loss bends far more along a gradient than along random signs


def hutchinson(meter: Meter) -> Tensors:
    """The first batches' diagonal Hessians as u * (H u), for random signs u, and their mean.

    The probes add up in one buffer. A sketch is linear, so a probe's is the change in the buffer's.
    """
    probe, settings = meter.probe, meter.settings
    rows = range(probed_batches(settings, len(meter.samples)))
    draws = [(row, draw) for row in rows for draw in range(settings.probes)]
    own = len(draws)
    draws += [(row, settings.probes) for row in rows[: repeats(settings, len(rows))]]
    keys = [key_of("hutchinson", meter.seed, row, draw) for row, draw in draws]
    parts = [
        choose(meter.samples[row], probe_size(settings, len(meter.samples[row])), key)
        for (row, _), key in zip(draws, keys, strict=True)
    ]
    moment_root = meter.sketcher.sketch([v.sqrt() for v in probe.backend.second_moments()])
    _, steps = probe.finite_steps()
    devices = [weights.device for weights in probe.backend.weights()]
    total: Vector = []
    running = []
    for batch, key in zip(probe.load_all(parts), keys, strict=True):
        signs = meter.sketcher.signs(key, devices)
        for side in (1, -1):
            probe.move(signs, [side * step for step in steps])
            gradient = probe.gradient(batch)
            total = total or [torch.zeros_like(g, dtype=torch.float32) for g in gradient]
            for sums, g, u, step in zip(total, gradient, signs, steps, strict=True):
                sums.addcmul_(
                    g, u.to(g.device), value=side / (2 * step * probe.backend.gradient_scale)
                )
        running.append(meter.sketcher.sketch(total))
        del signs
    sketches = torch.stack(running).diff(dim=0, prepend=torch.zeros_like(running[0])[None])
    # A negative entry of the mean is mostly noise. Only here, before the sketch, can it be cut off.
    clamped = meter.sketcher.sketch([sums.clamp_(min=0) for sums in total]) / len(draws)
    measured = {"curvature": sketches[:own].unflatten(0, (len(rows), -1)).mean(dim=1)}
    measured |= {"curvature_repeat": sketches[own:]} if len(draws) > own else {}
    return measured | {"window_curvature": clamped, "moment_root": moment_root}


def lookahead(meter: Meter) -> Tensors:
    """Each batch's loss after a step on each batch, less its loss now."""
    probe, rows = meter.probe, []
    before = torch.stack([probe.loss(batch) for batch in meter.batches])
    for batch in meter.batches:
        direction, sketches = meter.step_of(batch)
        probe.move(direction, repeat(-meter.step_size / probe.backend.gradient_scale))
        after = torch.stack([probe.loss(other) for other in meter.batches])
        probe.come_back()
        rows.append({**sketches, "loss_change": after - before})
    return stack(rows)


def secant(meter: Meter) -> Tensors:
    """g' H g for each batch's step g, from how the loss of one shared sample bends along it."""
    probe, scale = meter.probe, meter.probe.backend.gradient_scale
    size = probe_size(meter.settings, len(meter.samples[0]))
    chosen = choose(np.concatenate(meter.samples), size, key_of("secant", meter.seed))
    [shared] = probe.load_all([chosen])
    before = probe.loss(shared)
    direction, _ = meter.step_of(shared)
    direction = [piece.float() / scale for piece in direction]
    slopes = [piece.float() / scale for piece in probe.gradient(shared)]
    slope = meter.total(torch.dot(*pair) for pair in zip(direction, slopes, strict=True))
    distance = meter.distance_for(slope, meter.total([before]))
    del direction
    rows = []
    for batch in meter.batches:
        direction, sketches = meter.step_of(batch)
        probe.move(direction, repeat(-distance / scale))
        # By the move as it came out, which 16-bit weights round.
        moves = zip(probe.displacement(), slopes, strict=True)
        straight = sum(torch.dot(move.to(g.device), g).to(before) for move, g in moves)
        bend = probe.loss(shared) - before - straight
        probe.come_back()
        rows.append({**sketches, "bend": 2 * bend / distance**2})
    return stack(rows)


def commutator(meter: Meter) -> Tensors:
    """Sketches whose inner products are <H_i P t, P g_j>.

    t is the batches' mean gradient and P Adam's preconditioner, or 1 without one. Each side
    carries the root of the second P, which keeps the projection's error smallest.
    """
    probe, sketcher, scale = meter.probe, meter.sketcher, meter.probe.backend.gradient_scale
    target, rows = [torch.zeros_like(root) for root in meter.roots], []
    with probe.backend.weights_at_rest():
        for batch in meter.batches:
            gradient = probe.gradient(batch)
            linear, square = sketcher.sketch_with_square(gradient)
            for sums, piece in zip(target, meter.times_roots(gradient), strict=True):
                sums.add_(piece.to(sums.device), alpha=1 / (len(meter.batches) * scale))
            scaled = sketcher.sketch(gradient) / scale
            rows.append({"gradient": linear / scale, "gradient_squared": square / scale**2})
            rows[-1]["scaled_gradient"] = scaled
        loss = meter.total([probe.loss(meter.batches[0])])
    slope = meter.total(piece.square().sum() for piece in target)
    rms = math.sqrt(meter.mean(piece.square().sum() for piece in meter.times_roots(target)))
    # A mean gradient can be nearly flat, so each weight's move is limited too.
    by_weights = _GRADIENT_STEP * probe.finite_steps()[0] / rms if rms > 0 else math.inf
    distance = min(meter.distance_for(slope, loss), by_weights)
    for row, batch in zip(rows, meter.batches, strict=True):
        sides = []
        for side in (1, -1):
            probe.move(target, repeat(side * distance))
            sides.append(sketcher.sketch(meter.times_roots(probe.gradient(batch))))
        row["hessian_product"] = (sides[0] - sides[1]) / (2 * distance * scale)
    return stack(rows)
