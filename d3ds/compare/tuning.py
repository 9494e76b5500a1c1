"""Tuning the baseline's learning rate. An untuned baseline makes any gain look larger."""

import math
from collections.abc import Mapping

from d3ds.config.run import RunConfig

RATE_FACTOR = 1.5
MOST_RATES = 16
SEEDS_FROM_FIRST = (1000, 1001)
"""The offsets of the tuning seeds. The compared seeds' luck must not choose the rate."""


def next_rate(first: float, losses: Mapping[float, float]) -> float | None:
    """Choose the next rate to try, on a geometric grid through `first`.

    `losses` holds the rates tried so far, with infinity where a run diverged. Returns None once the
    best rate has two worse neighbours.
    """
    if not losses:
        return first
    best = min(losses, key=lambda rate: (losses[rate], rate))
    index = round(math.log(best / first, RATE_FACTOR))
    neighbours = (_rate_at(first, index + side) for side in (-1, 1))
    return next((rate for rate in neighbours if rate not in losses), None)


def _rate_at(first: float, index: int) -> float:
    return float(f"{first * RATE_FACTOR**index:.3g}") if index else first


def at_rate(config: RunConfig, rate: float) -> tuple[str, ...]:
    """Return overrides that set `train.lr`, and scale Muon's rate and every stage's with it."""
    parts = {"": config.train} | {f"stages.{n}.": s.train for n, s in enumerate(config.stages)}
    return tuple(
        f"{prefix}train.{key}={getattr(train, key) / config.train.lr * rate:.6e}"
        for prefix, train in parts.items()
        for key in (("lr", "muon_lr") if train.optimizer == "muon" else ("lr",))
    )
