"""Balancing: regroup and order a window so that the sampling noise of nearby steps cancels."""

from collections.abc import Sequence
from functools import cached_property

from d3ds.config.policies import BalanceSettings
from d3ds.policies import herding
from d3ds.policies.base import Plan, Policy
from d3ds.window import Measurement, Window


class Balance(BalanceSettings, Policy):  # type: ignore[misc]  # its `lane_tokens` is never None
    """Make new batches whose sampling noise cancels that of the steps around them.

    The loss after a stretch of steps carries the sum of their sampling noise. Balancing keeps that
    sum near zero. It can cancel the noise of the window's own mean only by leaving part of a `pool`
    for later. Token counts are a proxy for gradients that needs no pass through the model.
    """

    kind = "group"
    plans_ahead = True

    @cached_property
    def needs(self) -> Sequence[str | Measurement]:  # type: ignore[override]
        if self.features == "tokens":
            return ["tokens"]
        from d3ds.measure.gradients import GroupGradients

        return [GroupGradients(self.group_size)]

    def unused_settings(self) -> set[str]:
        return {"candidates", "group_size"} if self.features == "tokens" else {"lane_tokens"}

    def plan(self, window: Window) -> Plan:
        if self.features == "tokens":
            return herding.plan_on_tokens(window, self.decay)
        return herding.plan_on_gradients(window, 8 * self.candidates, self.decay)
