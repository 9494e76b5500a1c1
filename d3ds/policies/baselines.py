"""The two policies that plan nothing: a plain shuffle, and another run's order."""

from pathlib import Path

from d3ds.config.policies import ReplaySettings
from d3ds.errors import D3dsError
from d3ds.policies.base import Plan, Policy
from d3ds.window import RunInfo, Window


class AsDrawn(Policy):
    """Plain training: each window stays as it was drawn."""

    keeps_order = True

    def plan(self, window: Window) -> Plan:
        return Plan()


class Replay(ReplaySettings, Policy):
    """Train in the order that another run stored."""

    @property
    def follows(self) -> Path | None:
        return self.replay_from

    def check(self, run: RunInfo) -> None:
        if run.is_iterable:
            raise D3dsError("the policy 'replay' needs a map-style dataset")

    def plan(self, window: Window) -> Plan:
        return Plan()
