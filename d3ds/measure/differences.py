"""Step sizes for finite differences, which are needed since ZeRO-3 has no double backward."""

import math

import numpy as np
import torch

from d3ds.backends.ranks import sum_over_ranks
from d3ds.measure.prober import Prober

# Each weight moves by this share of the weights' RMS. Less drowns in rounding, and more leaves the
# range where the gradient is linear.
_RELATIVE_STEP, _RELATIVE_STEP_IN_BF16 = 0.01, 0.04
_SMALLEST_RMS = 0.02


def weight_steps(prober: Prober) -> tuple[float, list[float]]:
    """Return the typical step for a weight, and the step for each shard.

    A parameter with large weights, such as a norm's gain, gets more, or 16 bits would lose it.
    """
    backend = prober.gradients
    rows = {name: row for row, name in enumerate(backend.sizes)}
    local_squares = torch.zeros(len(rows), dtype=torch.float64, device=backend.device)
    for shard, weights in zip(backend.shards, backend.weights(), strict=True):
        local_squares[rows[shard.name]] += weights.float().square().sum()
    squares = sum_over_ranks(local_squares, backend.device)
    sizes = np.maximum(list(backend.sizes.values()), 1)
    step = _relative_step(prober) * max(float(np.sqrt(squares.sum() / sizes.sum())), _SMALLEST_RMS)
    steps = np.maximum(step, 2 * torch.finfo(prober.dtype).eps * np.sqrt(squares / sizes))
    return step, [float(steps[rows[shard.name]]) for shard in backend.shards]


def descent_distance(prober: Prober, slope: float, loss: float) -> float:
    """Return a step down this slope that changes the loss by well more than its rounding."""
    is_usable = 0 < slope < math.inf and 0 < abs(loss) < math.inf
    return _relative_step(prober) * abs(loss) / slope if is_usable else 1.0


def _relative_step(prober: Prober) -> float:
    return _RELATIVE_STEP_IN_BF16 if prober.dtype == torch.bfloat16 else _RELATIVE_STEP
