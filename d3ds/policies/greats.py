"""GREATS: keep the candidates whose gradients agree with a target set's."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from d3ds.config.policies import GreatsSettings
from d3ds.policies.base import Plan, Policy
from d3ds.window import Measurement, Window


class Greats(GreatsSettings, Policy):
    """Greedily take the candidate whose step would lower the target's loss most.

    To second order that gain is rate * <g, target>, less rate^2 * <g, h> for each gradient h that
    is already taken. So a copy of a chosen sample loses its worth.
    """

    kind = "select"

    @cached_property
    def needs(self) -> Sequence[Measurement]:  # type: ignore[override]
        from d3ds.measure.gradients import GroupGradients, TargetGradient
        from d3ds.watch.batched import CandidateScores, CandidateSketches

        if self.batched:
            return [CandidateScores() if self.top_k else CandidateSketches()]
        return [GroupGradients(self.group_size or 1, "candidate_gradient"), TargetGradient()]

    def unused_settings(self) -> set[str]:
        return {"group_size"} if self.batched else set()

    def details(self) -> list[str]:
        return [name for name in ("batched", "top_k") if getattr(self, name)]

    def plan(self, window: Window) -> Plan:
        group = 1 if self.batched else self.group_size or 1
        ranks = -self._scores(window) if self.top_k else self._greedy_ranks(window, group)
        return Plan(selection=np.repeat(ranks, group, axis=1).argsort(axis=1, kind="stable"))

    def _scores(self, window: Window) -> np.ndarray:
        if self.batched:
            return window["candidate_score"]
        return np.asarray(window["candidate_gradient"] @ window["target_gradient"])

    def _greedy_ranks(self, window: Window, group: int) -> np.ndarray:
        """Return the rank at which each group of candidates is taken. The rest come last."""
        rate, target = window.step_size, window["target_gradient"]
        ranks = []
        for sketches in window["candidate_gradient"]:
            gains, rank = rate * sketches @ target, np.full(len(sketches), len(sketches))
            for taken in range(window.batch_size // group):
                best = np.argmax(gains)
                gains = gains - rate**2 * sketches @ sketches[best]
                gains[best], rank[best] = -np.inf, taken
            ranks.append(rank)
        return np.array(ranks)
