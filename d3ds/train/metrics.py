"""What a run reports: a line of metrics for each step, and a summary at the end."""

import math
from typing import Any

import numpy as np

from d3ds.backends.deepspeed.loggers import write_figures
from d3ds.backends.ranks import rank, sum_over_ranks, world_size
from d3ds.data.samples.masking import MaskedCorpus
from d3ds.errors import DivergedError
from d3ds.integrations.recording import RecordedStep
from d3ds.job.job import Job
from d3ds.job.stages import Stage
from d3ds.loading.layout import Work
from d3ds.rows import pieces_in, samples_of
from d3ds.run.folder import RunFolder
from d3ds.run.timeline import append_event
from d3ds.stopwatch import clock
from d3ds.train.progress import log_validation, monitored
from d3ds.train.speed import Speedometer
from d3ds.train.state import State
from d3ds.train.totals import StepTotals, source_losses
from d3ds.train.validation import validate

_STEPS_PER_READING = 10  # of the clock


class Metrics:
    """Times, adds up and logs each step, and counts it in `state`. Every rank calls each method."""

    def __init__(self, engine: Any, job: Job, folder: RunFolder, state: State) -> None:
        self._engine, self._job, self._folder, self._state = engine, job, folder, state
        self._valid: dict[str, Any] | None = None  # of the current weights, if measured
        self._initial: dict[str, Any] = {}
        self._started = self._waited = 0.0
        self._speed = Speedometer(engine, job)

    def start_clock(self, seconds_waited: float) -> None:
        """Call it before a step is loaded. `seconds_waited` is the scheduler's total so far."""
        self._started, self._waited = clock(), seconds_waited

    def validate_at_start(self, stage: Stage) -> None:
        """Step 1's line takes the result as `initial`, so that the metrics keep a line a step."""
        self._initial = validate(self._engine, self._job, stage.config.train.eval_samples)
        log_validation("before step 1", self._initial)

    def record(
        self,
        stage: Stage,
        totals: StepTotals,
        recorded: RecordedStep,
        rows: np.ndarray,
        work: Work,
        rate: float,
        seconds_waited: float,
        wants_stop: bool,
    ) -> tuple[dict[str, Any], bool]:
        """Return the step's metrics, and whether any rank wants to stop, in one collective."""
        engine, state = self._engine, self._state
        loss, tokens, stops = sum_over_ranks([*totals.sums(), wants_stop], engine.device)
        # Only now has a GPU finished the step.
        seconds, waited = clock() - self._started, seconds_waited - self._waited
        loss /= world_size() * engine.gradient_accumulation_steps()
        tokens //= stage.config.train.context_parallel  # each rank of a group counts them all
        if not totals.skipped:
            self._require_finite("loss", loss)
            state.tokens += int(tokens)
        state.stages[stage.name] += 1
        state.train_seconds += seconds
        state.schedule_seconds += waited
        state.work = tuple(work.plus(Work(*state.work)))

        line = {"step": engine.global_steps, "loss": loss, "lr": rate, "tokens": state.tokens}
        if not math.isnan(recorded.grad_norm):
            line["grad_norm"] = recorded.grad_norm
        if totals.skipped:
            line["skipped"] = totals.skipped
        line |= self._masked_repeats(stage, rows)
        if len(stage.order.segments.batch_sizes) > 1:
            line["batch_size"] = len(rows) // pieces_in(rows)
        if stage.config.train.context_ramp is not None or pieces_in(rows) > 1:
            line["context"] = stage.corpus.seq_len // pieces_in(rows)
        if stage.name:
            line["stage"] = stage.name
        if by_source := source_losses(stage.corpus, recorded):
            line["train"] = by_source
        if line["step"] == 1 and self._initial:
            line["initial"] = self._initial
        settings, is_last = stage.config.train, state.stages[stage.name] == stage.steps
        is_due = settings.eval_every and engine.global_steps % settings.eval_every == 0
        self._valid = self._validate(settings.eval_samples) if is_due or is_last else None
        line |= self._valid or {}
        if rank() == 0:
            self._folder.log_metrics(line)  # with no timing, so that a resume gives the same file
            line |= self._speed.add(
                stage.corpus.lengths(rows), work.shared, tokens, seconds - waited
            )
            if is_last or self._valid or line["step"] % _STEPS_PER_READING == 0:
                figures = self._clock() | self._speed.since_last_reading()
                append_event(self._folder.path, "clock", step=line["step"], **figures)
            write_figures(engine, monitored(line, tokens / (seconds - waited)))
        return line, bool(stops)

    def summary(self) -> dict[str, Any]:
        state = self._state
        last = self._job.phases[list(state.stages)[-1]]
        return {
            "steps": self._engine.global_steps,
            "tokens": state.tokens,
            **self._clock(),
            **self._speed.since_start(),
            **(Work(*state.work).ratios() if state.work else {}),
            "valid_loss": None,
            **(self._valid or self._validate(last.train.eval_samples)),
            **({"stages": state.stages} if self._job.config.stages else {}),
            **({"objective": state.objective} if state.objective else {}),
        }

    def _clock(self) -> dict[str, float]:
        return {
            "train_seconds": round(self._state.train_seconds, 3),
            "schedule_seconds": round(self._state.schedule_seconds, 3),
        }

    def _masked_repeats(self, stage: Stage, rows: np.ndarray) -> dict[str, Any]:
        """Return the samples that `data.mask_repeats` took targets from, and how many in all."""
        corpus = stage.corpus
        if not (isinstance(corpus, MaskedCorpus) and stage.history[-1].masks.repeats):
            return {}
        # The rank that has read a sample knows its count, and others may from an earlier epoch.
        own = np.array([corpus.repeated.get(index, 0) for index in rows.tolist()])
        lost, knowing = sum_over_ranks([own, own > 0], self._engine.device)
        lost //= np.maximum(knowing, 1)
        found = {
            "masked_samples": samples_of(rows[lost > 0]).tolist(),
            "masked_tokens": int(lost.sum()),
        }
        return found if lost.any() else {}

    def _validate(self, limit: int | None) -> dict[str, Any]:
        results = validate(self._engine, self._job, limit)
        self._require_finite("validation loss", results.get("valid_loss", 0.0))
        return results

    def _require_finite(self, name: str, loss: float) -> None:
        """A step is measured before it is saved, so this keeps the last good checkpoint."""
        if not math.isfinite(loss):
            raise DivergedError(
                f"the {name} is {loss} at step {self._engine.global_steps}. Lower train.lr; the "
                "same command then resumes from the last checkpoint."
            )
