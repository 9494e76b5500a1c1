"""Control policies, to compare others with: a second shuffle, D3 reversed, and a plain sort."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from pydantic import Field

from d3ds.policies.base import Plan, Policy
from d3ds.policies.d3 import D3
from d3ds.window import Measurement, Window
from d3ds_kernels.hashing import key_of


class Reshuffle(Policy):
    """Trains the same batches in a second random order."""

    def plan(self, window: Window) -> Plan:
        keys = [key_of("reshuffle", window.seed, row) for row in range(len(window))]
        return Plan(np.argsort(np.array(keys, np.uint64)))


class D3Reversed(D3):
    """Trains in D3's order, from last to first."""

    def plan(self, window: Window) -> Plan:
        plan = super().plan(window)
        return plan if plan.order is None else replace(plan, order=plan.order[::-1])


class GradientNorm(Policy):
    """Trains the smallest gradient first, as D3 would if curvature were alike everywhere."""

    precondition: bool = Field(False, description="Take the norm of Adam's step instead.")

    @cached_property
    def needs(self) -> Sequence[Measurement]:  # type: ignore[override]
        from d3ds.measure.gradients import Gradients

        return [Gradients(self.precondition)]

    def plan(self, window: Window) -> Plan:
        return Plan(np.argsort(np.linalg.norm(window["gradient"], axis=1), kind="stable"))
