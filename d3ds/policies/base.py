"""What a policy is given and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from d3ds.config.schedule import ScheduleConfig
from d3ds_kernels.hashing import key_of

Arrays = dict[str, np.ndarray]
Measurement = Literal[
    "tokens",
    "gradient",
    "group_gradient",
    "sample_loss",
    "candidate_gradient",
    "second_moment",
    "curvature",
    "secant",
    "lookahead",
    "commutator",
]
"""All but `tokens` need the model."""
ReadTargets = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]
"""From sample ids to their tokens end to end, which of those are targets, and the offsets."""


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
    read: ReadTargets | None = None
    """For a policy that needs `tokens`. A function, since a window's text may not fit in memory."""
    progress: np.ndarray = field(default_factory=lambda: np.empty(0))
    """[L] how far each step is through the run, from 0 to 1."""


@dataclass(frozen=True)
class Plan:
    order: np.ndarray
    """[L] rows of the window, in training order."""
    findings: Arrays = field(default_factory=dict)
    """Arrays to store beside the order."""
    memory: Arrays = field(default_factory=dict)
    fallback: str | None = None
    """Why the policy gave up and left the window as it was."""
    grouping: np.ndarray | None = None
    """[L, B] places in the flattened window, where the policy makes new batches before `order`."""
    selection: np.ndarray | None = None
    """Where a row has more samples than a batch: its places, with those to keep first."""


@dataclass(frozen=True)
class Policy:
    needs: Callable[[ScheduleConfig], set[Measurement]]
    plan: Callable[[Window, ScheduleConfig], Plan]


def unchanged(window: Window, fallback: str | None = None) -> Plan:
    return Plan(np.arange(len(window.samples)), memory=window.memory, fallback=fallback)


def window_seed(run_seed: int, index: int) -> int:
    return key_of("window", run_seed, index)
