"""Finds the steps whose loss or gradient norm jumps above that of the steps around them.

Each step is measured against a running median, in robust standard deviations. Each stage, and each
length of a context ramp, is searched on its own, and a step counts only by how far it lies above
some step just before it. So neither such a change nor the fall at the start is a spike.
"""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

SPIKE = 6.0
"""A spike is a rise of this many robust standard deviations, in the loss or the gradient norm."""
BUMP = 4.0
"""A rise of this much is a spike only if a document is blamed for it."""
FEWEST_STEPS = 10
RADIUS = 16
"""A step is compared with this many steps on each side."""
NORMAL_MAD = 0.6745
"""The median absolute deviation of a standard normal variable."""

_SCALE_STEPS = 64
_LEAST_LOSS_SCALE = 0.004  # of the loss; on a very smooth curve, a ripple is no spike
_LEAST_NORM_SCALE = 0.08  # of the norm's logarithm
_BLOCK = 2**16


@dataclass(frozen=True)
class Rise:
    """A curve of one stage, its usual level at each step, and how far it lies above that."""

    values: np.ndarray
    usual: np.ndarray
    deviations: np.ndarray
    """These are in robust standard deviations, and 0 where the value is not known."""

    @classmethod
    def joined(cls, parts: Sequence["Rise"]) -> "Rise":
        return cls(*map(np.concatenate, zip(*map(astuple, parts), strict=True)))


def loss_rise(losses: np.ndarray) -> Rise:
    """Measure a loss curve. An infinite loss counts as ten times the highest finite one."""
    highest = 10 * np.max(abs(losses[np.isfinite(losses)]), initial=1)
    capped = np.minimum(losses, highest)
    usual, scale = _usual_and_scale(capped)
    scale = np.maximum(scale, _LEAST_LOSS_SCALE * np.maximum(abs(usual), 0.1))
    return Rise(losses, usual, np.nan_to_num((capped - usual) / scale))


def norm_rise(norms: np.ndarray) -> Rise:
    """Measure gradient norms on a log scale. Overflows are ignored, since fp16 expects them."""
    logs = np.log(np.where(np.isfinite(norms) & (norms > 0), norms, np.nan))
    usual, scale = _usual_and_scale(logs)
    deviations = (logs - usual) / np.maximum(scale, _LEAST_NORM_SCALE)
    return Rise(norms, np.exp(usual), np.nan_to_num(deviations))


def _usual_and_scale(curve: np.ndarray) -> np.ndarray:
    found, known = np.full((2, len(curve)), np.nan), np.isfinite(curve)
    values = curve[known]
    if len(values) < FEWEST_STEPS:
        return found
    around = _running_median(values)
    # A median around a step follows a fall without lag; that before it shows a rise that lasts.
    before = around[np.maximum(np.arange(len(values)) - RADIUS - 1, 0)]
    earlier = np.concatenate([np.full(RADIUS, np.inf), values[:-1]])
    lowest = sliding_window_view(earlier, RADIUS).min(axis=1)
    lowest[0] = values[0]
    found[0, known] = np.maximum(np.minimum(around, before), lowest)
    # Differences measure the noise whatever the trend; residuals also take in slow swings.
    steps = abs(np.diff(values, append=values[-2])) / np.sqrt(2)
    found[1, known] = np.maximum(_coarse_median(steps), _coarse_median(abs(values - around)))
    found[1] /= NORMAL_MAD
    return found


def _running_median(values: np.ndarray) -> np.ndarray:
    windows = sliding_window_view(np.pad(values, RADIUS, "reflect"), 2 * RADIUS + 1)
    medians = np.empty(len(values))
    for start in range(0, len(values), _BLOCK):
        medians[start:][:_BLOCK] = np.sort(windows[start:][:_BLOCK])[:, RADIUS]
    return medians


def _coarse_median(values: np.ndarray) -> np.ndarray:
    """Interpolate the medians of `_SCALE_STEPS` neighbours, taken at every `RADIUS`th step."""
    size = min(_SCALE_STEPS, len(values))
    medians = np.median(sliding_window_view(values, size)[::RADIUS], axis=1)
    return np.interp(np.arange(len(values)), np.arange(len(medians)) * RADIUS + size / 2, medians)
