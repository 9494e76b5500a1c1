"""Planning a window in lanes: fixed columns of its batches, which ranks plan apart.

Lanes follow from the batch size and the samples' length alone, so the order is the same on any
number of ranks. A rank reads only the lanes that it plans.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from d3ds import randomness
from d3ds.errors import D3dsError
from d3ds.order.cursor import ABSENT
from d3ds.plan.team import LanePlans, Team
from d3ds.policies.base import Plan, Policy
from d3ds.window import Window
from d3ds_kernels.hashing import key_of


class Lanes:
    """The lanes of the window number `index`, for samples of about `sample_tokens`."""

    def __init__(
        self, policy: Policy, window: Window, index: int, sample_tokens: float, team: Team
    ) -> None:
        assert policy.lane_tokens is not None
        self._policy, self._window, size = policy, window, window.batch_size
        count = max(size // int(np.ceil(policy.lane_tokens / max(sample_tokens, 1))), 1)
        lanes = [range(*ends) for ends in pairwise(n * size // count for n in range(count + 1))]
        self._lanes = {columns.start: columns for columns in lanes}
        self.own = [own for n, own in enumerate(lanes, index * count) if team.plans_lane(n, own)]

    def plan_ahead(self) -> LanePlans:
        """Plan this rank's lanes in a second thread, which must not seed global generators."""
        return {columns.start: self._policy.plan(self._lane(columns)) for columns in self.own}

    def plan(self) -> LanePlans:
        plans = {}
        for lane, columns in zip(map(self._lane, self.own), self.own, strict=True):
            with randomness.seeded(lane.seed):
                plans[columns.start] = self._policy.plan(lane)
        return plans

    def joined(self, plans: LanePlans) -> Plan:
        """Join the lanes' plans into the window's. A lane without a plan stays as it was drawn."""
        steps, size = len(self._window), self._window.batch_size
        grouping = np.arange(steps * size).reshape(steps, size)
        selection = grouping % size
        for first, plan in plans.items():
            if plan.order is not None or plan.findings or plan.memory:
                raise D3dsError(
                    "a policy with lane_tokens may return only a grouping and a selection"
                )
            columns = self._lanes[first]
            for whole, own in ((grouping, plan.grouping), (selection, plan.selection)):
                if own is not None:  # both count in rows of the lane's width
                    rows, column = np.divmod(own, len(columns))
                    whole[:, first : columns.stop] = rows * size + first + column
        if self._window.oversample == 1:
            return Plan(grouping=grouping)
        is_absent = np.take_along_axis(self._window.samples, selection, 1) == ABSENT
        return Plan(grouping=grouping, selection=np.where(is_absent, selection % size, selection))

    def _lane(self, columns: range) -> Window:
        """Cut a lane out of the window. A slot's first candidate replaces those it lacks."""
        window = self._window
        by_slot = window.samples.reshape(len(window), window.oversample, -1)
        own = by_slot[:, :, columns.start : columns.stop]
        samples = np.where(own == ABSENT, own[:, :1], own).reshape(len(window), -1)
        return replace(window, samples=samples, seed=key_of("lane", window.seed, columns.start))
