"""Policies: pure functions from a window's measurements to its order. Private."""

from d3ds.config.schedule import PolicyName, ScheduleConfig
from d3ds.policies import balance, controls, d3, selection
from d3ds.policies.base import Measurement, Policy

POLICIES: dict[PolicyName, Policy] = {
    "d3": Policy(d3.needs, d3.plan),
    "balance": Policy(balance.needs, balance.plan),
    "shuffle": Policy(controls.nothing, controls.as_given),
    "replay": Policy(controls.nothing, controls.as_given),  # its source is another run's order
    "reshuffle": Policy(controls.nothing, controls.reshuffle),
    "d3_reversed": Policy(d3.needs, controls.d3_reversed),
    "gradient_norm": Policy(controls.gradients, controls.gradient_norm),
    "high_loss": Policy(selection.losses, selection.high_loss),
    "moderate_loss": Policy(selection.losses, selection.moderate_loss),
    "self_paced": Policy(selection.losses, selection.self_paced),
    "greats": Policy(selection.agreement, selection.greats),
}


def needs_of(settings: ScheduleConfig) -> set[Measurement]:
    return {need for name in settings.policies for need in POLICIES[name].needs(settings)}
