"""Telling whether a run has diverged: its loss is not finite, or has risen and stayed up."""

from itertools import pairwise

import numpy as np

from d3ds.report.losses import Losses

_LAST_STEPS = 10
_MOST_BLOCKS = 100
_RISE, _LEAST_RISE = 1.2, 0.1  # a loss is high above a level times the first, plus the second
_RISE_FROM_START = 1.0  # more, as the first step's loss is one noisy reading
_VALID_RISE = 1.05


def divergence(losses: Losses, breaks: list[int]) -> str | None:
    """Describe a loss whose last steps all lie well above an earlier level.

    Other data may be harder, so a level counts only until the next of the `breaks`, which are the
    steps after which the data changed. A last validation that is near the best rules it out.
    """
    curve, valid = (own.get(None, np.empty((0, 2))) for own in (losses.train, losses.valid))
    if len(curve) <= _LAST_STEPS:
        return None
    is_validated = len(valid) > 1 and valid[-1, 0] >= curve[-_LAST_STEPS, 0]
    if is_validated and valid[-1, 1] <= _VALID_RISE * valid[:-1, 1].min():
        return None
    end = curve[-_LAST_STEPS:, 1]
    edges = np.unique([0, *np.searchsorted(curve[:, 0], breaks, side="right"), len(curve)])
    for first, stop in pairwise(edges.tolist()):
        steps, values = curve[first:stop].T
        if len(values) <= _LAST_STEPS:
            continue
        blocks = np.array_split(
            np.arange(len(values)), min(len(values) // _LAST_STEPS, _MOST_BLOCKS)
        )
        best = min(blocks, key=lambda block: np.quantile(values[block], 0.75))
        bounds = [
            (_RISE * np.quantile(values[best], 0.75) + _LEAST_RISE, best),
            (_RISE * values[0] + _RISE_FROM_START, np.array([0])),
        ]
        for bound, block in bounds:
            if min(values[-_LAST_STEPS:].min(), end.min()) > bound:
                return (
                    f"Its loss was about {np.median(values[block]):.4g} near step "
                    f"{np.median(steps[block]):,.0f}, and has risen to about {np.median(end):.4g} "
                    f"by step {curve[-1, 0]:,.0f}."
                )
    return None
