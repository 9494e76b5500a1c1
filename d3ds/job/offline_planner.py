"""Planning a job's order with no model, as `d3ds train` would."""

from collections.abc import Iterator

import numpy as np

from d3ds.job.cursors import inherited_state
from d3ds.job.job import Job
from d3ds.job.stages import Stage
from d3ds.plan.planner import Planner
from d3ds.plan.runner import PolicyRunner
from d3ds.plan.team import Team
from d3ds.plan.tokens import TRIAL_SAMPLES, TokenReader


class OfflinePlanner:
    """Plans the stages once, in their order. Their policies must need no model."""

    def __init__(self, job: Job, stages: list[Stage]) -> None:
        self._all = self._plan_all(job, stages)

    def batches(self, name: str, start: int, stop: int) -> Iterator[np.ndarray]:
        """Yield these steps of a stage. Earlier steps are planned too, and cannot be had later."""
        for stage, step, batch in self._all:
            if stage == name and step >= start:
                yield batch
                if step + 1 == stop:
                    return

    def _plan_all(self, job: Job, stages: list[Stage]) -> Iterator[tuple[str, int, np.ndarray]]:
        state = inherited_state(job)
        for stage in stages:
            order, schedule, tokens = stage.order, stage.schedule, TokenReader(stage.corpus, None)
            tokens.check(order.spaced_ids(TRIAL_SAMPLES), Team())
            planner = Planner(order, PolicyRunner(schedule, tokens), order.seed)
            planner.start(order.begin(state))
            step_size = schedule.settings.step_size or stage.config.train.lr
            windows = planner.windows(stage.steps, step_size)
            for step, batch in enumerate(batch for window in windows for batch in window):
                yield stage.name, step, batch
            state = planner.order_state()
