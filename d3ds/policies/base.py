"""What a policy is given and what it returns."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np

from d3ds.config.schedule import ScheduleConfig
from d3ds_kernels.hashing import key_of

Arrays = dict[str, np.ndarray]
Measurement = Literal["gradient", "second_moment", "curvature", "lookahead", "commutator"]


@dataclass(frozen=True)
class Window:
    samples: np.ndarray
    """[L, B] sample ids, one batch to a row."""
    measured: Arrays
    """What the policy asked for, by the names in docs/store.md. Rows follow `samples`."""
    memory: Arrays
    """What the plan of the window before left for this one."""
    step_size: float
    seed: int


@dataclass(frozen=True)
class Plan:
    order: np.ndarray
    """[L] rows of the window, in training order."""
    findings: Arrays = field(default_factory=dict)
    """Arrays to store beside the order."""
    memory: Arrays = field(default_factory=dict)
    fallback: str | None = None
    """Why the policy gave up and left the window as it was."""


class Policy(Protocol):
    """A module with these two functions."""

    def needs(self, settings: ScheduleConfig) -> set[Measurement]: ...

    def plan(self, window: Window, settings: ScheduleConfig) -> Plan: ...


def unchanged(window: Window, fallback: str | None = None) -> Plan:
    return Plan(np.arange(len(window.samples)), memory=window.memory, fallback=fallback)


def window_seed(run_seed: int, index: int) -> int:
    return key_of("window", run_seed, index)
