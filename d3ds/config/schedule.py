"""The `schedule:` section. Its keys are also the keywords of `d3ds.attach`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from d3ds.config.section import Section, unknown_key_hint
from d3ds.errors import D3dsError

SelectorName = Literal["high_loss", "moderate_loss", "self_paced", "greats"]
OrdererName = Literal["d3", "shuffle", "reshuffle", "d3_reversed", "gradient_norm"]
PolicyName = Literal[OrdererName, "balance", "replay", SelectorName]
EstimatorName = Literal[
    "hutchinson", "secant", "adam", "fisher", "first_order", "lookahead", "commutator"
]
SolverName = Literal["rsr", "row_sum", "greedy_insertion", "search"]

_TOKEN_BALANCE_WINDOW = 480


class ScheduleConfig(Section):
    policy: PolicyName | list[PolicyName] = "d3"
    """How each window is ordered. `[balance, d3]` makes balanced batches, and then orders them."""
    estimator: EstimatorName = "hutchinson"
    """How D3 estimates the advantage matrix."""
    solver: SolverName = "rsr"
    """How D3 turns that matrix into an order."""
    window: PositiveInt = 60
    """Batches that are planned together (L). Alone, `balance` takes 480 and a selector 1."""
    sketch_dim: PositiveInt = 3500
    """Numbers in a sketch (k)."""
    shadow: bool = False
    """Measure, solve and store, but train in the shuffled order."""
    step_size: PositiveFloat | None = None
    """The look-ahead step (gamma). Default: the peak learning rate."""
    precondition: bool = False
    """Take the look-ahead step as Adam would, divided by the root of its second moment."""
    max_overhead: PositiveFloat | None = None
    """Probe only as many windows as cost this share of plain training. Default: probe all."""
    probes: PositiveInt = 1
    """`hutchinson`: random probes per batch."""
    probed_batches: PositiveInt | None = None
    """`hutchinson`: how many batches of a window get probes. Default: 16; all with `shrinkage`."""
    probe_share: float | None = Field(default=None, gt=0, le=1)
    """The share of a batch that a curvature probe reads. Default: 1/8, or 1/2 for `secant`."""
    shrinkage: float | None = Field(default=None, ge=0, le=1)
    """`hutchinson`: 0 keeps each batch's own curvature, 1 only the pool's. Default: measured."""
    curvature_decay: float = Field(default=0.5, ge=0, lt=1)
    """`hutchinson`: the weight in the pool of the window before, relative to this one."""
    features: Literal["tokens", "gradients"] = "tokens"
    """`balance`: what to balance. `tokens` needs no pass through the model."""
    group_size: PositiveInt | None = None
    """Samples that are sketched as one. Default: a batch for `balance`, and 1 for `greats`."""
    candidates: PositiveInt = 48
    """`balance`: random sequences that compete for each place; on gradients, 8 times as many."""
    decay: float = Field(default=0.93, ge=0, le=1)
    """`balance`: the share of the noise so far that is still to be cancelled a step later (rho)."""
    oversample: int = Field(default=2, ge=2)
    """Selectors: how many samples are drawn for each that is trained on."""
    threshold: tuple[float, float] | None = None
    """`self_paced`: the highest loss at the first and the last step. Default: a rising quantile."""
    replay_from: Path | None = None
    """`replay`: the run folder or store whose order to train in."""
    keep_sketches: PositiveInt | None = None
    """Keep the sketches of this many latest windows. Orders are kept for good. Default: all."""

    @model_validator(mode="before")
    @classmethod
    def _one_spelling(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        policy = values.get("policy", "d3")
        names = list(policy) if isinstance(policy, list | tuple) else [policy]
        for name in names:
            if name not in get_args(PolicyName):
                hint = unknown_key_hint(str(name), list(get_args(PolicyName)))
                raise ValueError(f"there is no policy {name!r}; {hint}")
        kinds = [(name == "balance") + 2 * (name in get_args(OrdererName)) for name in names]
        if not names or kinds != sorted(set(kinds)) or (names[1:] and "replay" in names):
            raise ValueError(
                "a policy list is a selector, then balance, then one such as d3; or two of those"
            )
        values = {**values, "policy": names[0] if len(names) == 1 else names}
        if names == ["balance"] and values.get("features", "tokens") == "tokens":
            values.setdefault("window", _TOKEN_BALANCE_WINDOW)  # it is free, and gains with length
        if names[-1] in get_args(SelectorName):
            values.setdefault("window", 1)  # so that each choice is made at the current weights
        return values

    @model_validator(mode="after")
    def _replay_has_a_source(self) -> Self:
        if self.policy == "replay" and self.replay_from is None:
            raise ValueError("policy 'replay' needs replay_from, the run whose order to follow")
        return self

    @property
    def policies(self) -> list[PolicyName]:
        return self.policy if isinstance(self.policy, list) else [self.policy]

    @property
    def drawn_per_kept(self) -> int:
        return self.oversample if self.policies[0] in get_args(SelectorName) else 1

    @property
    def selection_group(self) -> int:
        return self.group_size or 1

    def shapes(self, batch_size: int) -> dict[str, Any]:
        """What, beside L and k, shapes the stored arrays or moves the position in the data."""
        shapes = {"oversample": self.drawn_per_kept if self.drawn_per_kept > 1 else None}
        if "balance" in self.policies and self.features == "gradients":
            return shapes | {"group_size": self.group_size or batch_size}
        return shapes | ({"group_size": self.selection_group} if "greats" in self.policies else {})

    def check_batch_size(self, batch_size: int, where: str) -> None:
        if batch_size % self.shapes(batch_size).get("group_size", 1):
            raise D3dsError(
                f"{where}group_size: {self.group_size} does not divide a batch of {batch_size}"
            )

    def plan_settings(self) -> str:
        """Everything here that can change a plan. Paths and retention cannot."""
        return self.model_dump_json(exclude={"replay_from", "keep_sketches"}, exclude_defaults=True)
