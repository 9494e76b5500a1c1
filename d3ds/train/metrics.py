"""What a run reports: a line of metrics for each step, and a summary at the end."""

import math
import time
from typing import Any

import numpy as np

from d3ds.backends.deepspeed.loggers import write_figures
from d3ds.backends.ranks import rank, sum_over_ranks, world_size
from d3ds.errors import D3dsError
from d3ds.loading.layout import Work
from d3ds.train.folder import RunFolder
from d3ds.train.job import Job
from d3ds.train.progress import monitored
from d3ds.train.stages import Stage
from d3ds.train.state import State
from d3ds.train.tally import Tally
from d3ds.train.validation import validate

_STEPS_PER_READING = 10  # of the clock, and of the loss by source


class Metrics:
    """Times, adds up and logs each step, and counts it in `state`. Every rank calls each method."""

    def __init__(self, engine: Any, job: Job, folder: RunFolder, state: State) -> None:
        self._engine, self._job, self._folder, self._state = engine, job, folder, state
        self._valid: dict[str, Any] | None = None  # of the current weights, if measured
        self._started = self._waited = 0.0

    def start_clock(self, seconds_waited: float) -> None:
        """Before a step is planned and loaded. `seconds_waited` is the scheduler's total so far."""
        self._started, self._waited = time.perf_counter(), seconds_waited

    def new_tally(self, stage: Stage) -> Tally:
        return Tally(stage.corpus, (self._engine.global_steps + 1) % _STEPS_PER_READING == 0)

    def record(
        self, stage: Stage, tally: Tally, rate: float, seconds_waited: float, wants_stop: bool
    ) -> tuple[dict[str, Any], bool]:
        """The step's metrics, and whether any rank wants to stop: both share one collective."""
        engine, state = self._engine, self._state
        *sums, (stops, _) = sum_over_ranks([*tally.sums(), (wants_stop, 0)], engine.device)
        # Only now has a GPU finished the step.
        seconds, waited = time.perf_counter() - self._started, seconds_waited - self._waited
        loss, tokens = sums[0]
        loss /= world_size() * engine.gradient_accumulation_steps()
        self._require_finite("loss", loss)
        state.stages[stage.name] += 1
        state.tokens += int(tokens)
        state.train_seconds += seconds
        state.schedule_seconds += waited

        line = {"step": engine.global_steps, "loss": loss, "lr": rate, "tokens": state.tokens}
        if stage.name:
            line["stage"] = stage.name
        if by_source := tally.source_losses(np.array(sums)):
            line["train"] = by_source
        settings, is_last = stage.config.train, state.stages[stage.name] == stage.steps
        is_due = settings.eval_every and engine.global_steps % settings.eval_every == 0
        self._valid = self._validate(settings.eval_samples) if is_due or is_last else None
        line |= self._valid or {}
        if rank() == 0:
            self._folder.log_metrics(line)
            if is_last or self._valid or line["step"] % _STEPS_PER_READING == 0:
                self._folder.log_clock(line["step"], state.train_seconds, state.schedule_seconds)
            write_figures(engine, monitored(line, tokens / (seconds - waited)))
        return line, bool(stops)

    def summary(self) -> dict[str, Any]:
        state = self._state
        last = self._job.phases[list(state.stages)[-1]]
        return {
            "steps": self._engine.global_steps,
            "tokens": state.tokens,
            "train_seconds": round(state.train_seconds, 3),
            "schedule_seconds": round(state.schedule_seconds, 3),
            **(Work(*state.work).ratios() if state.work else {}),
            "valid_loss": None,
            **(self._valid or self._validate(last.train.eval_samples)),
            **({"stages": state.stages} if self._job.config.stages else {}),
            **({"objective": state.objective} if state.objective else {}),
        }

    def _validate(self, limit: int | None) -> dict[str, Any]:
        results = validate(self._engine, self._job, limit)
        self._require_finite("validation loss", results.get("valid_loss", 0.0))
        return results

    def _require_finite(self, name: str, loss: float) -> None:
        """A step is measured before it is saved, so this keeps the last good checkpoint."""
        if not math.isfinite(loss):
            raise D3dsError(
                f"the {name} is {loss} at step {self._engine.global_steps}. Lower train.lr; the "
                "same command then resumes from the last checkpoint."
            )
