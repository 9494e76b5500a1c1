"""The training loop. It uses `attach` and the checkpoint functions as a user's loop would."""

import math
import time
from contextlib import closing
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch

from d3ds.backends.deepspeed.loggers import close_loggers, write_figures
from d3ds.backends.deepspeed.state import set_batch_size, whole_state_dict
from d3ds.backends.ranks import on_all_ranks, on_rank_zero, rank, sum_over_ranks, world_size
from d3ds.config.run import RunConfig
from d3ds.console import log
from d3ds.data.samples import count_targets
from d3ds.errors import D3dsError
from d3ds.files import check_version
from d3ds.report.page import REPORT, refresh_report
from d3ds.scheduler.attach import attach
from d3ds.scheduler.batches import MicroBatch
from d3ds.scheduler.checkpoints import load_checkpoint, save_checkpoint
from d3ds.scheduler.scheduler import Scheduler
from d3ds.store.writer import list_stages, record_left_out
from d3ds.train.engine import build_engine, language_loss
from d3ds.train.folder import RunFolder
from d3ds.train.job import Job
from d3ds.train.model import export_model
from d3ds.train.objectives import DynamicLoss, Objective
from d3ds.train.progress import monitored, stage_progress
from d3ds.train.rates import learning_rate
from d3ds.train.stage_order import next_stage
from d3ds.train.stages import Stage
from d3ds.train.stopping import Stopped, StopRequest
from d3ds.train.tally import Tally
from d3ds.train.validation import validate

STATE_VERSION = 1
_PROBE_PASSES_PER_STOP_CHECK = 16
_STEPS_PER_READING = 10  # of the clock, and of the loss by source


@dataclass
class _State:
    """What a checkpoint holds besides the engine."""

    format_version: int = STATE_VERSION
    stages: dict[str, int] = field(default_factory=dict)
    """The steps trained in each stage that has begun, in training order."""
    scheduler: dict[str, Any] | None = None
    """Of the last of those stages."""
    tokens: int = 0
    train_seconds: float = 0
    schedule_seconds: float = 0
    """The part of those in which training waited for a plan."""
    metrics_bytes: int = 0
    objective: dict[str, Any] = field(default_factory=dict)


def train(config: RunConfig, stop: StopRequest, objective: Objective | None = None) -> None:
    """Start the run, or go on with it. Every rank calls this."""
    job = on_all_ranks(lambda: Job(config, world_size()))
    with closing(RunFolder(job)) as folder:
        on_rank_zero(job.check)
        on_rank_zero(folder.claim)
        if on_rank_zero(folder.is_finished):
            log.info("%s is already finished. Raise train.steps to extend it.", folder.path)
            return
        for warning in on_rank_zero(job.warnings):
            log.warning("%s", warning)
        with closing(_Run(job, folder, stop, objective)) as run, stop.deferred():
            run.train()


class _Run:
    def __init__(
        self, job: Job, folder: RunFolder, stop: StopRequest, objective: Objective | None
    ) -> None:
        self._objective = objective
        self._job, self._folder, self._stop = job, folder, stop
        self._engine = build_engine(job, on_rank_zero(folder.has_checkpoints))
        self._state = self._load_state()
        self._saved_step = self._engine.global_steps
        self._valid: dict[str, Any] | None = None  # of the current weights, if measured
        self._probe_passes = 0

    def close(self) -> None:
        close_loggers(self._engine)
        self._engine.destroy()

    def train(self) -> None:
        job, state = self._job, self._state
        on_rank_zero(lambda: self._folder.begin(state.metrics_bytes, self._engine.global_steps))
        if state.stages:
            self._train_stage(job.plan(list(state.stages))[-1])
        while len(state.stages) < len(job.phases):
            name = next_stage(self._engine, job, list(state.stages), self._probe_loss)
            state.stages[name], state.scheduler = 0, None
            self._train_stage(job.plan(list(state.stages))[-1])
        self._finish()

    def _load_state(self) -> _State:
        saved = load_checkpoint(self._engine, self._folder.checkpoints)
        if saved is None:
            return _State()
        check_version(self._folder.checkpoints, saved, STATE_VERSION)
        state = _State(**saved)
        begun, order = list(state.stages), on_rank_zero(self._job.fixed_order)
        refusal = f"cannot go on with the run in {self._folder.path}"
        if order and order[: len(begun)] != begun:
            raise D3dsError(f"{refusal}: stages must begin with those trained: {', '.join(begun)}")
        for stage in self._job.plan(begun):
            trained = state.stages[stage.name]
            if stage.steps < trained or (stage.steps > trained and stage.name != begun[-1]):
                raise D3dsError(
                    f"{refusal}: stage '{stage.name}' has trained {trained} steps, "
                    f"and the config now gives it {stage.steps}"
                )
        log.info("resuming %s after step %d", self._folder.path, self._engine.global_steps)
        return state

    def _train_stage(self, stage: Stage) -> None:
        engine, settings = self._engine, stage.config.train
        scheduler = self._attach(stage)
        objective = self._objective or (DynamicLoss() if settings.reweight else Objective())
        objective.state = self._state.objective or objective.state
        state, earlier = self._state, self._state.schedule_seconds
        with stage_progress(stage, scheduler.step) as show, closing(scheduler.by_step()) as steps:
            try:
                started = time.perf_counter()
                for _ in steps:
                    step = scheduler.step + 1
                    rate = self._set_rate(stage, step)
                    tally = self._take_step(stage, step, scheduler._parts, objective)
                    seconds = time.perf_counter() - started
                    waited = earlier + scheduler.figures["seconds"] - state.schedule_seconds
                    state.train_seconds += seconds
                    state.schedule_seconds += waited
                    state.objective = objective.state
                    tokens = state.tokens
                    metrics, must_stop = self._measure_step(stage, step, tally, rate)
                    self._log_step(stage, metrics, (state.tokens - tokens) / (seconds - waited))
                    show(step, metrics)
                    if step == stage.steps or engine.global_steps % settings.checkpoint_every == 0:
                        self._save(scheduler)
                    if must_stop:
                        raise Stopped
                    started = time.perf_counter()
            except Stopped:
                self._save(scheduler)
                log.info("stopped after step %d; the same command resumes", engine.global_steps)
                raise

    def _take_step(
        self, stage: Stage, step: int, parts: list[MicroBatch], objective: Objective
    ) -> Tally:
        engine = self._engine
        tally = Tally(stage.corpus, (engine.global_steps + 1) % _STEPS_PER_READING == 0)
        for index, part in enumerate(parts):
            with tally.watching(engine.module, part):
                weighted, loss = objective.loss(engine, stage, step, parts, index)
            engine.backward(weighted)
            engine.step()
            tally.add(loss, part)
        return tally

    def _attach(self, stage: Stage) -> Scheduler:
        settings, store = stage.config.train, self._folder.store
        assert settings.micro_batch_size is not None
        set_batch_size(self._engine, settings.batch_size, settings.micro_batch_size)
        if stage.name:
            on_rank_zero(lambda: list_stages(store, list(self._state.stages)))
        scheduler = attach(
            self._engine,
            stage.corpus,
            store=store / stage.name,
            steps=stage.steps,
            seed=settings.seed,
            collate_fn=self._job.collate,
            loss_fn=self._probe_loss,
            count_fn=count_targets,
            target=self._job.target(stage.name),
            _source=stage.source,
            **self._job.schedule(stage).model_dump(),
        )
        if stage.config.order.subset is not None:
            on_rank_zero(lambda: record_left_out(store / stage.name, stage.is_left_out()))
        first_step = self._engine.global_steps - self._state.stages[stage.name]
        on_rank_zero(lambda: self._folder.log_stage(stage, first_step))
        if self._state.scheduler is not None:
            scheduler.load_state_dict(self._state.scheduler)
        return scheduler

    def _probe_loss(self, engine: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        """A probe can outlast the grace time of a pre-emption, so it can be cut short."""
        self._probe_passes += 1
        is_due = self._probe_passes % _PROBE_PASSES_PER_STOP_CHECK == 0
        if is_due and sum_over_ranks(float(self._stop.requested), engine.device):
            raise Stopped
        return language_loss(engine, batch)

    def _set_rate(self, stage: Stage, step: int) -> float:
        groups = self._engine.optimizer.param_groups
        if self._engine.lr_scheduler is None:  # else the user's DeepSpeed JSON has one
            for group in groups:
                group["lr"] = learning_rate(stage.config.train, step, stage.steps)
        return float(groups[0]["lr"])

    def _measure_step(
        self, stage: Stage, step: int, tally: Tally, rate: float
    ) -> tuple[dict[str, Any], bool]:
        """The step's metrics, and whether any rank was asked to stop."""
        engine, state, settings = self._engine, self._state, stage.config.train
        *sums, (requests, _) = sum_over_ranks(
            [*tally.sums, (self._stop.requested, 0)], engine.device
        )
        loss, tokens = sums[0]
        loss /= world_size() * engine.gradient_accumulation_steps()
        if not math.isfinite(loss):
            raise D3dsError(
                f"the loss is {loss} at step {engine.global_steps}. Lower train.lr; the same "
                "command then resumes from the last checkpoint."
            )
        state.stages[stage.name], state.tokens = step, state.tokens + int(tokens)
        metrics = {"step": engine.global_steps, "loss": loss, "lr": rate, "tokens": state.tokens}
        metrics |= {"stage": stage.name} if stage.name else {}
        metrics |= {"train": losses} if (losses := tally.source_losses(np.array(sums))) else {}
        is_due = settings.eval_every and engine.global_steps % settings.eval_every == 0
        self._valid = None
        if is_due or step == stage.steps:
            self._valid = validate(engine, self._job, settings.eval_samples)
        metrics |= self._valid or {}
        return metrics, bool(requests)

    def _log_step(self, stage: Stage, metrics: dict[str, Any], tokens_per_second: float) -> None:
        if rank() != 0:
            return
        state = self._state
        self._folder.log_metrics(metrics)
        is_last = state.stages[stage.name] == stage.steps
        if is_last or "valid" in metrics or metrics["step"] % _STEPS_PER_READING == 0:
            self._folder.log_clock(metrics["step"], state.train_seconds, state.schedule_seconds)
        write_figures(self._engine, monitored(metrics, tokens_per_second))

    def _save(self, scheduler: Scheduler) -> None:
        engine, state = self._engine, self._state
        if engine.global_steps == self._saved_step:
            return
        state.scheduler = scheduler.state_dict()
        state.metrics_bytes = on_rank_zero(self._folder.sync_metrics)
        keep = self._job.config.train.keep_checkpoints
        save_checkpoint(engine, self._folder.checkpoints, asdict(state), keep=keep)
        self._saved_step = engine.global_steps

    def _finish(self) -> None:
        job, state, folder = self._job, self._state, self._folder
        last = job.phases[list(state.stages)[-1]]
        summary = {
            "steps": self._engine.global_steps,
            "tokens": state.tokens,
            "train_seconds": round(state.train_seconds, 3),
            "schedule_seconds": round(state.schedule_seconds, 3),
            "valid_loss": None,
            **(self._valid or validate(self._engine, job, last.train.eval_samples)),
            **({"stages": state.stages} if job.config.stages else {}),
            **({"objective": state.objective} if state.objective else {}),
        }
        weights = whole_state_dict(self._engine)
        on_rank_zero(
            lambda: export_model(
                job.config.model, job.architecture, weights, job.tokenizer, folder.model
            )
        )
        on_rank_zero(lambda: folder.write_summary(summary))  # it marks the run as finished
        on_rank_zero(lambda: refresh_report(folder.path))
        log.info(
            "finished %d steps; see %s and %s", summary["steps"], folder.model, folder.path / REPORT
        )
