"""The `schedule:` section. Its keys are also the keywords of `d3ds.attach`."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from d3ds.config.section import Section

PolicyName = Literal["d3", "shuffle", "replay"]
EstimatorName = Literal["hutchinson", "adam", "fisher", "first_order", "lookahead", "commutator"]
SolverName = Literal["rsr", "row_sum", "greedy_insertion"]


class ScheduleConfig(Section):
    policy: PolicyName = "d3"
    """How each window is ordered."""
    estimator: EstimatorName = "hutchinson"
    """How D3 estimates the advantage matrix."""
    solver: SolverName = "rsr"
    """How D3 turns that matrix into an order."""
    window: PositiveInt = 60
    """Batches that are ordered together (L)."""
    sketch_dim: PositiveInt = 3500
    """Numbers in a sketch (k)."""
    shadow: bool = False
    """Measure, solve and store, but train in the shuffled order."""
    step_size: PositiveFloat | None = None
    """The look-ahead step (gamma). Default: the peak learning rate."""
    probes: PositiveInt = 1
    """`hutchinson`: random probes per batch."""
    probe_share: float = Field(0.125, gt=0, le=1)
    """`hutchinson`: the share of a batch, rounded up, that one probe reads."""
    shrinkage: float | None = Field(None, ge=0, le=1)
    """`hutchinson`: 0 keeps each batch's own curvature, 1 only the pool's. Default: measured."""
    curvature_decay: float = Field(0.5, ge=0, lt=1)
    """`hutchinson`: the weight in the pool of the window before, relative to this one."""
    replay_from: Path | None = None
    """`replay`: the run folder or store whose order to train in."""
    keep_sketches: PositiveInt | None = None
    """Keep the sketches of this many latest windows. Orders are kept for good. Default: all."""

    @model_validator(mode="after")
    def _replay_has_a_source(self) -> Self:
        if self.policy == "replay" and self.replay_from is None:
            raise ValueError("policy 'replay' needs replay_from, the run whose order to follow")
        return self

    def plan_settings(self) -> str:
        """Everything here that can change a plan. Paths and retention cannot."""
        return self.model_dump_json(exclude={"replay_from", "keep_sketches"}, exclude_defaults=True)
