"""Policies: pure functions from a window's measurements to its order. Private."""

from d3ds.config.schedule import PolicyName
from d3ds.policies import d3, given
from d3ds.policies.base import Policy

POLICIES: dict[PolicyName, Policy] = {"d3": d3, "shuffle": given, "replay": given}
