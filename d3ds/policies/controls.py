"""Orders to hold a policy against: what chance, the opposite, or a plain sort would do."""

from dataclasses import replace

import numpy as np

from d3ds.config.schedule import ScheduleConfig
from d3ds.policies import d3
from d3ds.policies.base import Measurement, Plan, Window, unchanged
from d3ds_kernels.hashing import key_of


def nothing(settings: ScheduleConfig) -> set[Measurement]:
    return set()


def gradients(settings: ScheduleConfig) -> set[Measurement]:
    return {"gradient"}


def as_given(window: Window, settings: ScheduleConfig) -> Plan:
    return unchanged(window)


def reshuffle(window: Window, settings: ScheduleConfig) -> Plan:
    keys = [key_of("reshuffle", window.seed, row) for row in range(len(window.samples))]
    return Plan(np.argsort(np.array(keys, np.uint64)))


def d3_reversed(window: Window, settings: ScheduleConfig) -> Plan:
    plan = d3.plan(window, settings)
    return plan if plan.fallback else replace(plan, order=plan.order[::-1].copy())


def gradient_norm(window: Window, settings: ScheduleConfig) -> Plan:
    """The smallest first, as D3 would order them if all directions had the same curvature."""
    return Plan(np.argsort(np.linalg.norm(window.measured["gradient"], axis=1), kind="stable"))
