"""Choosing samples by their scores."""

import numpy as np

from d3ds.errors import D3dsError


def select(
    scores: np.ndarray, top: float | None, threshold: float | None, gumbel_seed: int | None
) -> np.ndarray:
    """Return a mask of the kept samples. A `top` below 1 is a share of those that have a score.

    With Gumbel noise, the top k are k draws without replacement, in proportion to exp(score).
    """
    if gumbel_seed is not None:
        scores = scores + np.random.RandomState(gumbel_seed).gumbel(size=len(scores))
    scored = int((~np.isnan(scores)).sum())
    if top is None:
        kept = scores >= threshold
    elif top > scored:
        raise D3dsError(f"--top {top:g}: only {scored:,} samples have a score")
    else:
        kept = np.zeros(len(scores), bool)
        kept[np.argsort(-scores, kind="stable")[: round(top * scored if top < 1 else top)]] = True
    if not kept.any():
        raise D3dsError("no sample would be kept")
    return np.asarray(kept)
