"""D3: estimate which batch of each pair should go first, then solve for an order."""

import numpy as np

from d3ds.config.schedule import ScheduleConfig
from d3ds.policies.base import Measurement, Plan, Window, unchanged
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
    return Plan(order, {"advantage": advantage}, estimate.memory)
