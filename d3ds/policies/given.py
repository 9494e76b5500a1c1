"""Train in the order that the source gives: a shuffle, or another run's order."""

from d3ds.config.schedule import ScheduleConfig
from d3ds.policies.base import Measurement, Plan, Window, unchanged


def needs(settings: ScheduleConfig) -> set[Measurement]:
    return set()


def plan(window: Window, settings: ScheduleConfig) -> Plan:
    return unchanged(window)
