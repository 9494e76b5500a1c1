"""How far to move the weights for a finite difference. ZeRO-3 has no double backward."""

import math

import numpy as np
import torch

from d3ds.backends.ranks import sum_over_ranks
from d3ds.measure.prober import Prober
from d3ds_kernels.hashing import key_of

# Each weight moves by this share of the weights' RMS. Less drowns in rounding, and more leaves the
# range where the gradient is linear.
_RELATIVE_STEP, _RELATIVE_STEP_IN_BF16 = 0.01, 0.04
_SMALLEST_RMS = 0.02


def weight_steps(prober: Prober) -> tuple[float, list[float]]:
    """How far to move a weight: in general, and in each shard.

    A parameter with large weights, such as a norm's gain, gets more, or 16 bits would lose it.
    """
    backend = prober.gradients
    rows = {name: row for row, name in enumerate(backend.sizes)}
    own = torch.zeros(len(rows), dtype=torch.float64, device=backend.device)
    for shard, weights in zip(backend.shards, backend.weights(), strict=True):
        own[rows[shard.name]] += weights.float().square().sum()
    squares = sum_over_ranks(own, backend.device)
    sizes = np.maximum(list(backend.sizes.values()), 1)
    step = _relative_step(prober) * max(float(np.sqrt(squares.sum() / sizes.sum())), _SMALLEST_RMS)
    steps = np.maximum(step, 2 * torch.finfo(prober.dtype).eps * np.sqrt(squares / sizes))
    return step, [float(steps[rows[shard.name]]) for shard in backend.shards]


def distance_down(prober: Prober, slope: float, loss: float) -> float:
    """How far to go down this slope for the loss to change well above its rounding."""
    is_usable = 0 < slope < math.inf and 0 < abs(loss) < math.inf
    return _relative_step(prober) * abs(loss) / slope if is_usable else 1.0


def choose(ids: np.ndarray, count: int, key: int) -> np.ndarray:
    """A random few to probe, the same in every release of NumPy."""
    return ids[sorted(range(len(ids)), key=lambda place: key_of(key, place))[:count]]


def _relative_step(prober: Prober) -> float:
    return _RELATIVE_STEP_IN_BF16 if prober.dtype == torch.bfloat16 else _RELATIVE_STEP
