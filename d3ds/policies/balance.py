"""Balancing: regroup and order a window so that the sampling noise of nearby steps cancels."""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal

from pydantic import Field, PositiveInt

from d3ds.config.schedule import WINDOW_ON_TOKENS
from d3ds.policies import herding
from d3ds.policies.base import Plan, Policy
from d3ds.window import Measurement, Window


class Balance(Policy):
    """Make new batches whose sampling noise cancels that of the steps around them.

    The loss after a stretch of steps carries the sum of their sampling noise. Balancing keeps that
    sum near zero. It can cancel the noise of the window's own mean only by leaving part of a `pool`
    for later. Token counts stand in for gradients, at no pass through the model.
    """

    kind = "group"
    plans_ahead = True
    features: Literal["tokens", "gradients"] = Field(
        "tokens", description="What to balance. `tokens` needs no pass through the model."
    )
    group_size: PositiveInt | None = Field(
        None, description="On gradients: samples that are sketched as one. Default: a batch."
    )
    candidates: PositiveInt = Field(
        48, description="On gradients: an eighth of the groups that compete for each place."
    )
    decay: float = Field(
        0.93, ge=0, le=1, description="The share of the residual that a step passes on (rho)."
    )
    lane_tokens: PositiveInt = Field(
        16_384,
        description="On tokens: a batch is cut into lanes of at least this many tokens, which "
        "ranks plan apart. Wider lanes cancel more, and leave the work to fewer ranks.",
    )

    @cached_property
    def needs(self) -> Sequence[str | Measurement]:  # type: ignore[override]
        if self.features == "tokens":
            return ["tokens"]
        from d3ds.measure.gradients import GroupGradients

        return [GroupGradients(self.group_size)]

    @property
    def default_window(self) -> int | None:
        return WINDOW_ON_TOKENS if self.features == "tokens" else None

    def unused_settings(self) -> set[str]:
        return {"candidates", "group_size"} if self.features == "tokens" else {"lane_tokens"}

    def plan(self, window: Window) -> Plan:
        if self.features == "tokens":
            return herding.plan_on_tokens(window, self.decay)
        return herding.plan_on_gradients(window, 8 * self.candidates, self.decay)
