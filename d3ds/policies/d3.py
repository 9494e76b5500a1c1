"""D3: estimate which batch of each pair should go first, then solve for an order."""

from dataclasses import replace

import numpy as np

from d3ds.config.schedule import ScheduleConfig
from d3ds.policies.base import Arrays, Measurement, Plan, Window, unchanged
from d3ds.policies.diagnostics import cosine
from d3ds.policies.estimators import ESTIMATORS
from d3ds.policies.solvers import solve


def needs(settings: ScheduleConfig) -> set[Measurement]:
    return set(ESTIMATORS[settings.estimator].needs)


def plan(window: Window, settings: ScheduleConfig) -> Plan:
    estimate = ESTIMATORS[settings.estimator].estimate(window, settings)
    # Solved as it is stored, so that solving a stored window again gives the same order.
    with np.errstate(over="ignore"):
        advantage = estimate.advantage.astype(np.float32)
    if not np.isfinite(advantage).all():
        return unchanged(window, "the advantage matrix is not finite")
    order = solve(advantage, settings.solver, window.seed)
    return Plan(order, {"advantage": advantage, **_agreement(window, settings)}, estimate.memory)


def _agreement(window: Window, settings: ScheduleConfig) -> Arrays:
    """The cosine between the estimates from two halves of the sketches, which share no weight."""
    if settings.estimator in ("secant", "lookahead") or settings.sketch_dim < 2:
        return {}  # their S is made of losses
    middle, halves = settings.sketch_dim // 2, []
    for buckets in (slice(middle), slice(middle, None)):
        measured, memory = (
            {name: value[..., buckets] if value.ndim else value for name, value in arrays.items()}
            for arrays in (window.measured, window.memory)
        )
        half = replace(window, measured=measured, memory=memory)
        halves.append(ESTIMATORS[settings.estimator].estimate(half, settings).advantage)
    return {"agreement": np.array(cosine(*halves), np.float32)}
