"""The report's part on a run's health: its spikes with their text, and the use of its sources."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from d3ds.errors import D3dsError
from d3ds.incident.diagnosis import Spike, diagnose
from d3ds.incident.history import StageHistory, read_history
from d3ds.incident.samples import are_tokens_gone
from d3ds.report.usage import SourceUse, read_usage
from d3ds.run.aside import has_store

MOST_SPIKES = 50
_MOST_STEPS = 300


@dataclass
class Health:
    """A run's spikes and use of sources. `problems` explains any part that could not be read."""

    steps: int = 0
    spikes: list[Spike] | None = None
    """The highest spikes, in order of step, or None if the search failed."""
    more_spikes: int = 0
    notes: list[str] = field(default_factory=list)
    sources: list[SourceUse] = field(default_factory=list)
    """The sources, most used first."""
    steps_read: int = 0
    """The steps from which `sources` were counted."""
    series: np.ndarray = field(default_factory=lambda: np.empty((2, 0)))
    """Each step's loss and gradient norm from the store. A user's loop leaves no other."""
    problems: list[str] = field(default_factory=list)

    @property
    def knows_tokens(self) -> bool:
        """Whether tokens were counted. A loop that records one loss a sample counts none."""
        tokens = sum(source.tokens for source in self.sources)
        return tokens > sum(source.samples for source in self.sources)


def read_health(path: Path, since: int = 0) -> Health:
    """Read the run's health. The spikes and sources are those of the steps after `since`."""
    health = Health()
    if not has_store(path):  # the run is still starting
        return health
    try:
        stages = read_history(path)
    except D3dsError as error:
        health.problems.append(f"The run's health cannot be shown: {error}")
        return health
    health.series = recorded_series(stages)
    health.steps = health.series.shape[1] - since
    try:
        _add_spikes(health, stages, since)
    except D3dsError as error:
        health.problems.append(f"The run's spikes cannot be shown: {error}")
    try:
        health.sources, health.steps_read = read_usage(stages, since)
    except D3dsError as error:
        health.problems.append(f"The run's use of its sources cannot be shown: {error}")
    return health


def recorded_series(stages: list[StageHistory]) -> np.ndarray:
    """Return the loss and gradient norm of each step from the first, as [2, steps]."""
    unknown = np.full((2, stages[0].first_step if stages else 0), np.nan)
    return np.concatenate([unknown, *(s.losses.series(s.steps) for s in stages)], axis=1)


def _add_spikes(health: Health, stages: list[StageHistory], since: int) -> None:
    lacking = [stage for stage in stages if are_tokens_gone(stage.store)]
    for stage in lacking:  # a report must not wait for a corpus to be tokenised
        stage.samples = None
    found = diagnose(stages, _MOST_STEPS, since)
    if lacking:
        found.notes.append(
            "The run's tokens are not in this machine's cache, so samples go by their index in "
            "their source. d3ds spikes reads the files again, and gives lines and text."
        )
    health.spikes = list(found.highest(MOST_SPIKES))
    health.more_spikes, health.notes = len(found.spikes) - len(health.spikes), found.notes
