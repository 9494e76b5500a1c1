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
    batched: bool = Field(
        False, description="Sketch all samples of a micro-batch in one pass, as `watch` does."
    )
    top_k: bool = Field(
        False, description="Keep the best agreements with the target, however alike they are."
    )

    @cached_property
    def needs(self) -> Sequence[Measurement]:  # type: ignore[override]
        from d3ds.measure.gradients import GroupGradients, TargetGradient
        from d3ds.watch.batched import CandidateScores, CandidateSketches

        if self.batched:
            return [CandidateScores() if self.top_k else CandidateSketches()]
        return [GroupGradients(self.group_size or 1, "candidate_gradient"), TargetGradient()]

    @property
    def default_window(self) -> int | None:
        """Batched, the pass over the target set would be a third of a single step's cost."""
        return 4 if self.batched else super().default_window

    def unused_settings(self) -> set[str]:
        return {"group_size"} if self.batched else set()

    def details(self) -> list[str]:
        return [name for name in ("batched", "top_k") if getattr(self, name)]

    def plan(self, window: Window) -> Plan:
        group = 1 if self.batched else self.group_size or 1
        turns = -self._scores(window) if self.top_k else self._greedy_turns(window, group)
        return Plan(selection=np.repeat(turns, group, axis=1).argsort(axis=1, kind="stable"))

    def _scores(self, window: Window) -> np.ndarray:
        if self.batched:
            return window["candidate_score"]
        return np.asarray(window["candidate_gradient"] @ window["target_gradient"])

    def _greedy_turns(self, window: Window, group: int) -> np.ndarray:
        """When each group of candidates is taken. Those that are not come last."""
        rate, target = window.step_size, window["target_gradient"]
        turns = []
        for sketches in window["candidate_gradient"]:
            gains, turn = rate * sketches @ target, np.full(len(sketches), len(sketches))
            for taken in range(window.batch_size // group):
                best = np.argmax(gains)
                gains = gains - rate**2 * sketches @ sketches[best]
                gains[best], turn[best] = -np.inf, taken
            turns.append(turn)
        return np.array(turns)
