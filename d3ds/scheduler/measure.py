"""Measuring a window: each rank sketches its own shards, and only the sketches are summed."""

from collections.abc import Collection

import numpy as np
import torch

from d3ds.backends.ranks import sum_over_ranks
from d3ds.data.order import Shuffle
from d3ds.policies.base import Arrays, Measurement
from d3ds.scheduler import curvature
from d3ds.scheduler.meter import Meter, Tensors, stack


def measure(meter: Meter, needs: Collection[Measurement]) -> Arrays:
    """Every rank calls this, and gets the measurements."""
    local: Tensors = {}
    with meter.probe.session(meter.seed), meter.sketcher.stopwatch("probe"):
        if "group_gradient" in needs:
            local["group_gradient"] = _group_gradients(meter, meter.settings.group_size)
        elif "candidate_gradient" in needs:
            local["candidate_gradient"] = _group_gradients(meter, meter.settings.selection_group)
            local["target_gradient"] = _target_gradient(meter)
        elif "sample_loss" in needs:
            with meter.probe.backend.weights_at_rest():
                losses = [
                    meter.probe.sample_losses(b, len(meter.samples[0])) for b in meter.batches
                ]
            local["sample_loss"] = torch.stack(losses)
        elif "commutator" in needs:
            local |= curvature.commutator(meter)
        elif "lookahead" in needs:
            local |= curvature.lookahead(meter)
        elif "secant" in needs:
            local |= curvature.secant(meter)
        elif "gradient" in needs:
            with meter.probe.backend.weights_at_rest():
                local |= stack(meter.step_of(batch)[1] for batch in meter.batches)
        if "second_moment" in needs:
            local["second_moment"] = meter.sketcher.sketch(meter.probe.backend.second_moments())
        if "curvature" in needs:
            local |= curvature.hutchinson(meter)
        return _sum(meter, local)


def _target_gradient(meter: Meter) -> torch.Tensor:
    """Of one random batch of the target set."""
    assert meter.target is not None
    size, backend = len(meter.target.dataset), meter.probe.backend
    ids = Shuffle(size, min(backend.batch_size, size), meter.seed).batches(0, 1)
    gradient = meter.probe.gradient(meter.target.load_all(list(ids))[0])
    return meter.sketcher.sketch(meter.times_roots(gradient)) / backend.gradient_scale


def _group_gradients(meter: Meter, group_size: int | None) -> torch.Tensor:
    """[L, groups, k]: the gradient of each group of samples, times the root of Adam's P."""
    probe, size = meter.probe, group_size or len(meter.samples[0])
    groups = probe.load_all(list(np.reshape(meter.samples, (-1, size))))
    mean_count = max(sum(group.count for group in groups) / len(groups), 1)
    with probe.backend.weights_at_rest():
        sketches = [
            # A group counts in its batch's mean by how many targets it has.
            meter.sketcher.sketch(meter.times_roots(probe.gradient(group))).float()
            * (group.count / mean_count / probe.backend.gradient_scale)
            for group in groups
        ]
    return torch.stack(sketches).unflatten(0, (len(meter.samples), -1))


def _sum(meter: Meter, local: Tensors) -> Arrays:
    """One all-reduce for the whole window."""
    device = meter.probe.backend.device
    flat = torch.cat([value.to(device, torch.float64).ravel() for value in local.values()])
    with meter.sketcher.stopwatch("all_reduce"), np.errstate(over="ignore"):
        total = sum_over_ranks(flat, device).astype(np.float32)
    pieces = np.split(total, np.cumsum([value.numel() for value in local.values()])[:-1])
    return {name: p.reshape(local[name].shape) for name, p in zip(local, pieces, strict=True)}
