"""GREATS: keep the candidates whose gradients agree with a target set's."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from pydantic import Field, PositiveInt

from d3ds.policies.base import Plan, Policy
from d3ds.window import Measurement, Window


class Greats(Policy):
    """Greedily take the candidate whose step would lower the target's loss most.

    To second order that gain is rate * <g, target>, less rate^2 * <g, h> for each gradient h that
    is already taken. So a copy of a chosen sample loses its worth.
    """

    kind = "select"
    group_size: PositiveInt | None = Field(
        None, description="Samples that are sketched, and kept, as one. Default: 1."
    )

    @cached_property
    def needs(self) -> Sequence[Measurement]:  # type: ignore[override]
        from d3ds.measure.gradients import GroupGradients, TargetGradient

        return [GroupGradients(self.group_size or 1, "candidate_gradient"), TargetGradient()]

    def plan(self, window: Window) -> Plan:
        rate, target, group = window.step_size, window["target_gradient"], self.group_size or 1
        turns = []
        for sketches in window["candidate_gradient"]:
            gains, turn = rate * sketches @ target, np.full(len(sketches), len(sketches))
            for taken in range(window.batch_size // group):
                best = np.argmax(gains)
                gains = gains - rate**2 * sketches @ sketches[best]
                gains[best], turn[best] = -np.inf, taken
            turns.append(turn)
        return Plan(selection=np.repeat(turns, group, axis=1).argsort(axis=1, kind="stable"))
