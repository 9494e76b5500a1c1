"""The `schedule:` section. Its keys are also the keywords of `d3ds.attach`.

The keys here are the planner's. Any other is a setting of a built-in policy (`config.policies`) or
of a user's.
"""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import (
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    SerializationInfo,
    model_serializer,
    model_validator,
)

from d3ds.config import policies as built_in
from d3ds.config.policies import DEFAULT_WINDOW, WINDOW_ON_TOKENS, EstimatorName, SolverName
from d3ds.config.section import Section, unknown_key_hint

__all__ = ["DEFAULT_WINDOW", "EstimatorName", "ScheduleConfig", "SolverName", "kept_under"]

_ASK_FOR_D3 = {"sketch_dim", "step_size", "max_overhead", "keep_sketches"}


class ScheduleConfig(Section):
    """The section as it is written. Parsing it imports no user's code; `Schedule` does."""

    model_config = ConfigDict(extra="allow")

    policy: Any = "balance"
    """How each window is ordered: a name, `file.py:Class`, or a list such as `[balance, d3]`."""
    window: PositiveInt | None = Field(default=WINDOW_ON_TOKENS, le=1_000_000)
    """Batches that are planned together (L). For any policy but `balance` on tokens, 60."""
    sketch_dim: PositiveInt = Field(default=3500, le=2**22)
    """Numbers in a sketch (k), up to 4,194,304."""
    shadow: bool = False
    """Measure, solve and store, but train in the shuffled order."""
    step_size: PositiveFloat | None = None
    """The look-ahead step (gamma). Default: the peak learning rate."""
    max_overhead: PositiveFloat | None = None
    """Probe only as many windows as cost this share of plain training. Default: probe all."""
    oversample: int = Field(default=2, ge=2)
    """For a selector: how many samples are drawn for each that is trained on."""
    pool: int = Field(default=1, ge=1, le=64)
    """For `balance`: how many samples it may choose from for each that is trained on, up to 64."""
    keep_sketches: PositiveInt | None = None
    """Keep the sketches of this many latest windows. Orders are kept for good. Default: all."""
    watch: bool = False
    """Keep a sketch of each trained sample's gradient, from the training pass itself."""
    watch_dim: Literal[1024, 4096, 16384, 65536] | None = None
    """Numbers in such a sketch. Default: 16384, or fewer for a small model."""
    watch_gb: float = Field(default=10, ge=0, allow_inf_nan=False)
    """The most that single samples' sketches take in a store. The latest steps' are kept."""

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        """In place of the base's check: the policies know which further keys there are."""
        return values

    @model_validator(mode="wrap")
    @classmethod
    def _with_policy_and_window(cls, values: Any, handler: Any) -> Any:
        """Check the settings of built-in policies now. Those of a user's wait for its code."""
        if not values or not isinstance(values, Mapping):
            return handler(values)
        names = _listed(values["policy"]) if "policy" in values else [_implied_policy(values)]
        _check_names(names, values)
        resolved = {**values, "policy": names[0] if len(names) == 1 else names}
        resolved.setdefault("window", None)
        if all(map(built_in.is_built_in, names)):
            of_policies = {key: values[key] for key in values if key not in cls.model_fields}
            schemas = [built_in.schema_of(name) for name in names]
            parts, checked = built_in.split_settings(schemas, of_policies, list(cls.model_fields))
            if "policy" in values:  # else a key counts even at its default: it implies the policy
                resolved = {key: resolved[key] for key in resolved if key in cls.model_fields}
            resolved |= checked
            if resolved["window"] is None:
                alone = built_in.default_window(names[0], parts[0])
                resolved["window"] = alone if len(names) == 1 else DEFAULT_WINDOW
        section = handler(resolved)
        section.model_fields_set.intersection_update(values)  # what is derived stays unset
        return section

    @model_serializer(mode="wrap")
    def _with_defaults(self, handler: Any, info: SerializationInfo) -> dict[str, Any]:
        """A resolved config shows the defaults of its built-in policies too."""
        values = dict(handler(self))
        if info.exclude_defaults or info.exclude_unset:
            return values
        defaults = built_in.defaults(self.policies, self.model_extra or {})
        return values | {key: value for key, value in defaults.items() if values.get(key) is None}

    @property
    def policies(self) -> list[Any]:
        return _listed(self.policy)

    @property
    def has_default_policy(self) -> bool:
        """Whether nothing that was written asks for a policy, so that `shuffle` may stand in."""
        is_named = "policy" in self.model_fields_set or self.policy != "balance"
        return not (is_named or self.model_extra or self.pool > 1)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "ScheduleConfig":
        """Fill in other values for the keys that were left out, which still count as unset."""
        written = {key: value for key, value in self if key in self.model_fields_set}
        section = self.model_validate({**defaults, **written})
        section.model_fields_set.intersection_update(written)
        return section

    def without_own_policies(self) -> "ScheduleConfig":
        return self if all(map(built_in.is_built_in, self.policies)) else ScheduleConfig()


def kept_under(policy: Any, section: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that outlast a change to `policy`: a user's policy takes its own along."""
    users = [name for name in _listed(section.get("policy", [])) if not built_in.is_built_in(name)]
    if not users or any(name in users for name in _listed(policy)):
        return dict(section)
    known = built_in.known_keys(*ScheduleConfig.model_fields).model_fields
    return {key: section[key] for key in section if key in known}


def _check_names(names: list[Any], values: Mapping[str, Any]) -> None:
    """Check as much as can be checked without running a user's code."""
    if not names:
        raise ValueError("policy: the list is empty; for plain training, write shuffle")
    for name in names:
        is_reference = isinstance(name, str) and name.rpartition(":")[0]
        if not (built_in.is_built_in(name) or is_reference or hasattr(name, "plan")):
            hint = unknown_key_hint(str(name), list(built_in.SETTINGS))
            raise ValueError(
                f"there is no policy {name!r}; {hint} (one of your own is file.py:Class)"
            )
    if "replay" in names and values.get("replay_from") is None:
        raise ValueError("policy 'replay' needs replay_from, the run whose order to follow")


def _implied_policy(keys: Mapping[str, Any]) -> str:
    """Choose `d3` for one of its keys, or for a key about probes with none of `balance`'s."""
    of_d3, of_balance = (
        keys.keys() & built_in.defaults([name]).keys() for name in ("d3", "balance")
    )
    return "d3" if of_d3 or (keys.keys() & _ASK_FOR_D3 and not of_balance) else "balance"


def _listed(policy: Any) -> list[Any]:
    return list(policy) if isinstance(policy, list | tuple) else [policy]
