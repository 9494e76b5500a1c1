"""Builds policy objects from the `policy` of a schedule and its other keys.

Mistakes are `ValueError`s, so that the caller can put the file and the key before them.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from d3ds.config.policies import DEFAULT_WINDOW, defaults, is_built_in, split_settings
from d3ds.config.schedule import ScheduleConfig
from d3ds.policies.base import Policy, settings_of
from d3ds.policies.registry import policy_class

__all__ = ["default_window", "defaults", "is_built_in", "make_policies", "name_of"]

_KINDS = ("select", "group", "order")


def name_of(policy: Any) -> str:
    """Name an entry of `policy`, which is a string, a class or an object."""
    if isinstance(policy, str):
        return policy
    return policy.__name__ if inspect.isclass(policy) else type(policy).__name__


def make_policies(
    chosen: Sequence[Any], values: Mapping[str, Any]
) -> tuple[list[Policy], dict[str, Any]]:
    """Build each policy from its keys of `values`. Also return the values that are not defaults."""
    entries: list[Any] = [policy_class(e) if isinstance(e, str) else e for e in chosen]
    classes: list[Any] = [type(e) if isinstance(e, Policy) else e for e in entries]
    for kind in classes:
        if not (inspect.isclass(kind) and issubclass(kind, Policy)):
            raise ValueError(f"{name_of(kind)} is no subclass of d3ds.Policy")
    schemas = [settings_of(e) for e in entries if not isinstance(e, Policy)]
    for schema in schemas:
        for key in schema.model_fields.keys() & ScheduleConfig.model_fields.keys():
            raise ValueError(f"{schema.__name__}: '{key}' is the planner's key; rename the setting")
    users_classes = [kind for kind in classes if not kind.__module__.startswith("d3ds.")]
    users_keys = [key for kind in users_classes for key in settings_of(kind).model_fields]
    parts, given = split_settings(schemas, values, [*ScheduleConfig.model_fields, *users_keys])
    keywords = ({k: v for k, v in part if k in part.model_fields_set} for part in parts)
    policies = [e if isinstance(e, Policy) else e(**next(keywords)) for e in entries]
    _check_list(policies)
    return policies, given


def default_window(policies: Sequence[Policy]) -> int:
    return policies[0].default_window if len(policies) == 1 else DEFAULT_WINDOW


def _check_list(policies: Sequence[Policy]) -> None:
    for policy in policies:
        if policy.kind not in _KINDS:
            raise ValueError(f"{name_of(policy)}.kind should be one of {', '.join(_KINDS)}")
        if type(policy).plan is Policy.plan:
            raise ValueError(f"{name_of(policy)} has no method plan(self, window)")
    positions = [_KINDS.index(policy.kind) for policy in policies]
    if positions != sorted(positions) or positions.count(0) > 1:
        raise ValueError(
            "list policies as [selector, balance, orderer], for example [high_loss, balance, d3]. "
            "There can be one selector, and making new batches would undo an order."
        )
    if any(policy.follows for policy in policies) and len(policies) > 1:
        raise ValueError("a policy that follows another run's order cannot be part of a list")
