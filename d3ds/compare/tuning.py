"""Tuning the baseline's learning rate. An untuned baseline makes any gain look larger."""

import math
from collections.abc import Mapping

from d3ds.config.run import RunConfig

RATE_FACTOR = 1.5
MOST_RATES = 16
SEEDS_FROM_FIRST = (1000, 1001)
"""Far from the compared seeds, whose luck must not choose the rate."""


def next_rate(first: float, losses: Mapping[float, float]) -> float | None:
    """The next rate to try, on a grid through `first`. None once the best has two worse neighbours.

    `losses` are of the rates tried so far. A run that diverged has an infinite one.
    """
    if not losses:
        return first
    best = min(losses, key=lambda rate: (losses[rate], rate))
    place = round(math.log(best / first, RATE_FACTOR))
    neighbours = (_rate_at(first, place + side) for side in (-1, 1))
    return next((rate for rate in neighbours if rate not in losses), None)


def _rate_at(first: float, place: int) -> float:
    return float(f"{first * RATE_FACTOR**place:.3g}") if place else first


def at_rate(config: RunConfig, rate: float) -> tuple[str, ...]:
    """Overrides that set `train.lr`, and scale Muon's rate and every stage's with it."""
    parts = {"": config.train} | {f"stages.{n}.": s.train for n, s in enumerate(config.stages)}
    return tuple(
        f"{prefix}train.{key}={getattr(train, key) / config.train.lr * rate:.6e}"
        for prefix, train in parts.items()
        for key in (("lr", "muon_lr") if train.optimizer == "muon" else ("lr",))
    )
