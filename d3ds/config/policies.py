"""The keys of `schedule` that belong to the built-in policies.

Each policy inherits its class from here. So a config is checked and completed without importing a
policy, and a built-in declares its settings as a user's policy does: as annotated attributes.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Literal, get_origin, get_type_hints

from pydantic import Field, PositiveInt, create_model

from d3ds.config.section import Section

EstimatorName = Literal[
    "secant", "hutchinson", "adam", "fisher", "first_order", "lookahead", "commutator"
]
SolverName = Literal["rsr", "row_sum", "greedy_insertion", "search"]

DEFAULT_WINDOW = 60
WINDOW_ON_TOKENS = 480
HUTCHINSON_KEYS = frozenset({"probes", "probed_batches", "shrinkage", "curvature_decay"})


class PolicySettings:
    """The base of all policies' settings."""

    @property
    def default_window(self) -> int:
        """The window's length when no other policy is listed."""
        return DEFAULT_WINDOW


class SelectorSettings(PolicySettings):
    """A selector plans one step at a time, so that it chooses at the current weights."""

    @property
    def default_window(self) -> int:
        return 1


class BalanceSettings(PolicySettings):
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

    @property
    def default_window(self) -> int:
        return WINDOW_ON_TOKENS if self.features == "tokens" else DEFAULT_WINDOW


class D3Settings(PolicySettings):
    estimator: EstimatorName | None = Field(
        None,
        description="How S is estimated. "
        "Default: `secant`; `hutchinson` if any of its own keys is set.",
    )
    solver: SolverName = Field("rsr", description="How S is turned into an order.")
    precondition: bool = Field(
        False, description="Look ahead by Adam's step: the gradient over the root of its moment."
    )
    probes: PositiveInt = Field(1, description="`hutchinson`: random probes per batch.")
    probed_batches: PositiveInt | None = Field(
        None,
        description="`hutchinson`: how many batches of a window get probes. "
        "Default: 16; all with `shrinkage`.",
    )
    probe_share: float | None = Field(
        None,
        gt=0,
        le=1,
        description="The share of a batch that a curvature probe reads. "
        "Default: 1/2 for `secant`, 1/8 for `hutchinson`.",
    )
    shrinkage: float | None = Field(
        None,
        ge=0,
        le=1,
        description="`hutchinson`: 0 keeps each batch's own curvature, 1 only the pool's. "
        "Default: measured.",
    )
    curvature_decay: float = Field(
        0.5,
        ge=0,
        lt=1,
        description="`hutchinson`: the weight in the pool of the window before, relative to this.",
    )


class GreatsSettings(SelectorSettings):
    group_size: PositiveInt | None = Field(
        None, description="Samples that are sketched, and kept, as one. Default: 1."
    )
    batched: bool = Field(
        False, description="Sketch all samples of a micro-batch in one pass, as `watch` does."
    )
    top_k: bool = Field(
        False, description="Keep the best agreements with the target, however alike they are."
    )

    @property
    def default_window(self) -> int:
        """With `batched`, a pass over the target set would cost a third of a single step."""
        return 4 if self.batched else 1


class ReplaySettings(PolicySettings):
    replay_from: Path | None = Field(None, description="The run or store whose order to train in.")


class GradientNormSettings(PolicySettings):
    precondition: bool = Field(False, description="Take the norm of Adam's step instead.")


class SelfPacedSettings(SelectorSettings):
    threshold: tuple[float, float] | None = Field(
        None,
        description="The highest loss at the first and the last step. Default: a rising quantile.",
    )


SETTINGS: dict[str, type[PolicySettings]] = {
    "d3": D3Settings,
    "balance": BalanceSettings,
    "shuffle": PolicySettings,
    "replay": ReplaySettings,
    "greats": GreatsSettings,
    "reshuffle": PolicySettings,
    "d3_reversed": D3Settings,
    "gradient_norm": GradientNormSettings,
    "high_loss": SelectorSettings,
    "moderate_loss": SelectorSettings,
    "self_paced": SelfPacedSettings,
}


def is_built_in(policy: Any) -> bool:
    return isinstance(policy, str) and policy in SETTINGS


def annotated_fields(kind: type) -> dict[str, Any]:
    """Return the type and the default of each public, annotated attribute of a class."""
    return {
        name: (hint, getattr(kind, name, ...))
        for name, hint in get_type_hints(kind, include_extras=True).items()
        if not (name.startswith("_") or ClassVar in (hint, get_origin(hint)))
    }


@cache
def schema_of(name: str) -> type[Section]:
    return create_model(name, __base__=Section, **annotated_fields(SETTINGS[name]))


@cache
def known_keys(*other_keys: str) -> type[Section]:
    """Return a schema of all built-ins' keys. One that no chosen policy reads draws a warning."""
    fields: dict[str, Any] = dict.fromkeys(other_keys, (Any, None))
    for kind in SETTINGS.values():
        fields |= annotated_fields(kind)
    return create_model("Schedule", __base__=Section, **fields)


def split_settings(
    schemas: Sequence[type[Section]], values: Mapping[str, Any], other_keys: Sequence[str]
) -> tuple[list[Section], dict[str, Any]]:
    """Validate each schema's keys of `values`. Also return the values that are not defaults."""
    parts = [
        schema.model_validate({key: values[key] for key in schema.model_fields if key in values})
        for schema in schemas
    ]
    claimed = {key for schema in schemas for key in schema.model_fields}
    rest = known_keys(*other_keys).model_validate(
        {k: values[k] for k in values if k not in claimed}
    )
    dumps = (part.model_dump(exclude_defaults=True) for part in (*parts, rest))
    return parts, {key: value for dump in dumps for key, value in dump.items()}


def default_window(name: str, checked: Section) -> int:
    settings = SETTINGS[name]()
    vars(settings).update(checked)
    return settings.default_window


def default_estimator(settings: Mapping[str, Any]) -> EstimatorName:
    fields, named = schema_of("d3").model_fields, settings.keys() & HUTCHINSON_KEYS
    return "hutchinson" if any(settings[key] != fields[key].default for key in named) else "secant"


def defaults(chosen: Sequence[Any], given: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return these policies' default settings, or none if a user's policy may redefine a key."""
    if not all(map(is_built_in, chosen)):
        return {}
    found = {
        k: field.default for name in chosen for k, field in schema_of(name).model_fields.items()
    }
    if "estimator" in found:
        found["estimator"] = default_estimator(given or {})
    return found
