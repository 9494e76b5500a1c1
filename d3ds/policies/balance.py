"""Balancing: regroup and order a window so that the sampling noise of nearby steps cancels."""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal

from pydantic import Field, PositiveInt

from d3ds.policies import herding
from d3ds.policies.base import Plan, Policy
from d3ds.policies.cells import plan_cells
from d3ds.window import Measurement, Window

_WINDOW_ON_TOKENS = 480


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
        48,
        description="On tokens in version 1: sequences that compete for each place. "
        "On gradients: an eighth of that number.",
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
        return _WINDOW_ON_TOKENS if self.features == "tokens" else None

    @property
    def _lane_tokens(self) -> int | None:
        return self.lane_tokens if self.features == "tokens" and self._version > 1 else None

    def unused_settings(self) -> set[str]:
        unused = {"lane_tokens"} if self._lane_tokens is None else {"candidates"}
        return unused | {"group_size"} if self.features == "tokens" else unused

    def plan(self, window: Window) -> Plan:
        if self.features == "gradients":
            sketches = window["group_gradient"]
            places = herding.by_gradients(sketches, window.batch_size, self, window.seed)
        elif self._version == 1:
            places = herding.by_tokens(window.samples, window.tokens, self, window.seed)
        else:
            return plan_cells(window, self.decay)
        return Plan(grouping=places.reshape(window.samples.shape))
