"""The training loop. It uses `attach` and the checkpoint functions as a user's loop would."""

import warnings
from contextlib import closing
from functools import partial
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch

import d3ds
from d3ds.backends.choose import backend_for
from d3ds.backends.deepspeed.loggers import close_loggers
from d3ds.backends.deepspeed.writing import has_write_failed, let_write_end
from d3ds.backends.ranks import on_all_ranks, on_rank_zero, rank, sum_over_ranks, world_size
from d3ds.config.run import RunConfig
from d3ds.console import log
from d3ds.data.samples.sample import count_targets
from d3ds.errors import DivergedError
from d3ds.incident.samples import checksum_share, record_sources
from d3ds.integrations.recording import RecordedStep
from d3ds.integrations.resuming import record_start
from d3ds.job.cursors import inherited_state
from d3ds.job.defaults import describe_recorded
from d3ds.job.job import Job
from d3ds.job.layout import layout_name
from d3ds.job.rates import learning_rate
from d3ds.job.replaying import followed, under_each_amendment
from d3ds.job.resume import Resume
from d3ds.job.stages import Stage
from d3ds.model.loss import language_loss
from d3ds.plan.schedule import Schedule
from d3ds.report.page import refresh_report
from d3ds.run.folder import REPORT
from d3ds.run.retention import save_interval
from d3ds.run.timeline import append_event
from d3ds.store.writer import forget_skips, list_stages, record_left_out, record_skip
from d3ds.train.engine import build_engine
from d3ds.train.export import export_model
from d3ds.train.guard import RECENT_STEPS, Guard
from d3ds.train.metrics import Metrics
from d3ds.train.objectives import Objective
from d3ds.train.opening import open_job
from d3ds.train.progress import stage_progress
from d3ds.train.state import Checkpoints
from d3ds.train.stopping import Stopped, StopRequest
from d3ds.train.totals import StepTotals

_PROBE_PASSES_PER_STOP_CHECK = 16


def train(
    config: RunConfig, stop: StopRequest, objective: Objective | None = None, amend: bool = False
) -> None:
    """Start the run, or go on with it, taking changed data settings if `amend`. For every rank."""
    job = open_job(config)
    with closing(Resume(job, amend)) as resume:
        on_rank_zero(job.check)
        parts = [part for stage in job.listed for part in stage.corpus.parts]
        on_all_ranks(lambda: checksum_share(parts, rank(), world_size()))
        job.adopt(on_rank_zero(resume.claim))
        if on_rank_zero(resume.is_finished):
            log.info("%s", resume.finished_notice())
            return
        if kept := on_rank_zero(lambda: describe_recorded(config)):
            log.info("%s", kept)
        for warning in on_rank_zero(resume.warnings):
            log.warning("%s", warning)
        with closing(_Run(job, resume, stop, objective)) as run, stop.deferred():
            try:
                run.train()
                run.finish()
            except DivergedError as error:
                if rank() == 0:
                    append_event(config.output, "diverged", error=str(error))
                raise


def _dynamic_loss() -> Objective:
    return resolve_name("d3ds.experimental.dynamic_loss:DynamicLoss")()


class _Run:
    """Takes one engine through a job's stages, from the last checkpoint on."""

    def __init__(
        self, job: Job, resume: Resume, stop: StopRequest, objective: Objective | None
    ) -> None:
        self._job, self._resume, self._stop, self._objective = job, resume, stop, objective
        self._folder = folder = resume.folder
        self._engine = build_engine(job, resumes=on_rank_zero(folder.latest_step) > 0)
        self._checkpoints = Checkpoints(self._engine, job, folder)
        self._state = self._checkpoints.load()
        self._metrics = Metrics(self._engine, job, folder, self._state)
        self._probe_passes, self._is_watching = 0, False

    def train(self) -> None:
        job, state = self._job, self._state
        step = self._engine.global_steps
        job.adopt(on_rank_zero(lambda: self._resume.begin(state.metrics_bytes, step)))
        settings = job.recorded.model_dump(mode="json", exclude={"data", "output"})
        backend = backend_for(self._engine)
        on_rank_zero(lambda: record_start(self._folder.path, step, backend, config=settings))
        self._checkpoints.migrate(state)
        if cuts := job.cuts():
            on_rank_zero(lambda: append_event(self._folder.path, "cuts", lines=cuts))
        if state.stages:
            self._train_stage(job.plan(list(state.stages))[-1])
        while len(state.stages) < len(job.phases):
            name = self._next_stage()
            state.stages[name] = 0
            self._train_stage(job.plan(list(state.stages))[-1])

    def finish(self) -> None:
        folder, summary = self._folder, self._metrics.summary()
        export_model(self._engine, self._job, folder.model)
        on_rank_zero(lambda: folder.write_summary(summary))  # it marks the run as finished
        on_rank_zero(lambda: refresh_report(folder.path))
        log.info(
            "finished %d steps; see %s and %s", summary["steps"], folder.model, folder.path / REPORT
        )

    def close(self) -> None:
        let_write_end()  # after an error too, and before the run's lock is released
        close_loggers(self._engine)
        self._engine.destroy()

    def _next_stage(self) -> str:
        done, fixed = list(self._state.stages), on_rank_zero(self._job.fixed_order)
        left = [name for name in fixed or self._job.phases if name not in done]
        if fixed or len(left) == 1:
            return left[0]
        by_influence = resolve_name("d3ds.experimental.stage_order:next_stage")
        return str(by_influence(self._engine, self._job, done, self._probe_loss))

    def _train_stage(self, stage: Stage) -> None:
        """Train a stage: in one stretch, unless it replays a run that was amended."""
        job, trained = self._job, self._state.stages[stage.name]
        history, skipped = on_rank_zero(lambda: followed(Schedule(job.schedule(stage)).follows))
        stretches = on_all_ranks(lambda: under_each_amendment(stage, history, job.data))
        # A finished stage is attached once too, which restores the saved random state.
        for stretch, stop in [each for each in stretches if each[1] > trained] or stretches[-1:]:
            self._train_until(stop, stretch, skipped)

    def _train_until(self, stop: int, stage: Stage, replayed_skips: set[int]) -> None:
        engine, state, metrics, folder = self._engine, self._state, self._metrics, self._folder
        first_step = engine.global_steps - state.stages[stage.name]
        settings, scheduler = stage.config.train, self._attach(stage, first_step)
        since = first_step + stage.history[-1].drawn_from
        interval, recent = save_interval(stage.steps, settings.checkpoint_every), []
        if settings.skip_outliers:
            recent = on_rank_zero(lambda: folder.last_metrics(RECENT_STEPS, since))
        guard = Guard(engine, settings, recent, {first_step + n + 1 for n in replayed_skips})
        objective = self._objective or (_dynamic_loss() if settings.reweight else Objective())
        objective.state = state.objective or objective.state
        with stage_progress(stage, scheduler.step) as show, closing(scheduler.by_step()) as steps:
            try:
                if engine.global_steps == 0:
                    metrics.validate_at_start(stage)
                metrics.start_clock(scheduler.figures["seconds"])
                for _ in steps:
                    step = scheduler.step + 1
                    rate = self._set_rate(stage, step)
                    with guard.passes():
                        totals, recorded = self._take_step(stage, step, scheduler, objective, guard)
                    if totals.skipped:
                        on_rank_zero(partial(record_skip, folder.store / stage.name, step - 1))
                    rows, work = scheduler.rows, scheduler.work
                    waited = scheduler.figures["seconds"]
                    wants_stop = self._stop.requested or has_write_failed()  # the save raises that
                    line, stops = metrics.record(
                        stage, totals, recorded, rows, work, rate, waited, wants_stop
                    )
                    guard.remember(line)
                    show(step, line)
                    if step == stage.steps or engine.global_steps % interval == 0:
                        goes_on = step < stage.steps and not stops
                        background = goes_on and settings.checkpoint_in_background
                        self._checkpoints.save(state, scheduler, background)
                    if stops:
                        raise Stopped
                    if step == stop:
                        break
                    metrics.start_clock(waited)
            except Stopped:
                self._checkpoints.save(state, scheduler)
                log.info("stopped after step %d; the same command resumes", engine.global_steps)
                raise
        state.scheduler = scheduler.state_dict()

    def _take_step(
        self, stage: Stage, step: int, scheduler: d3ds.Scheduler, objective: Objective, guard: Guard
    ) -> tuple[StepTotals, RecordedStep]:
        engine, parts, totals = self._engine, scheduler.micro_batches, StepTotals()
        for index, (part, weight) in enumerate(zip(parts, scheduler.loss_weights, strict=True)):
            weighted, loss = objective.loss(engine, stage, step, parts, index)
            scheduler.record_loss(loss / (weight or 1))  # a filler micro-batch has no weight
            engine.backward(weighted)
            totals.add(loss, part)
            if index < len(parts) - 1:
                engine.step()
        self._state.objective = objective.state
        norm = guard.step(totals)
        self._is_watching = True  # its short probe is never cut: a resume would not repeat it
        recorded = scheduler.record_step(norm, skipped=bool(totals.skipped))
        self._is_watching = False
        assert recorded is not None
        return totals, recorded

    def _attach(self, stage: Stage, first_step: int) -> d3ds.Scheduler:
        settings, root = stage.config.train, self._folder.store / stage.name
        assert settings.micro_batch_size is not None
        backend_for(self._engine).set_batch_size(settings.batch_size, settings.micro_batch_size)
        if stage.name:
            on_rank_zero(lambda: list_stages(self._folder.store, list(self._state.stages)))
        on_rank_zero(lambda: self._resume.record_stage(stage))
        # The job has given its warnings already.
        with warnings.catch_warnings(action="ignore", category=d3ds.ScheduleWarning):
            scheduler = d3ds.attach(
                self._engine,
                stage.corpus,
                store=root,
                steps=stage.steps,
                seed=settings.seed,
                order=stage.order,
                layout=layout_name(self._job, settings),
                micro_batch_tokens=settings.micro_batch_tokens,
                collate_fn=self._job.collate,
                loss_fn=self._probe_loss,
                count_fn=count_targets,
                target=self._job.target(stage.name),
                **dict(self._job.schedule(stage)),
            )
        on_rank_zero(lambda: self._describe(stage, first_step))
        saved, trained = self._state.scheduler, self._state.stages[stage.name]
        if trained:
            assert saved is not None
            is_amended = stage.history[-1].drawn_from == trained and not stage.schedule.follows
            scheduler.restore(saved, is_amended, keeps_later_steps=False)
        elif saved is not None:
            scheduler.start_from(saved["position"]["order"])
        else:
            scheduler.start_from(on_rank_zero(lambda: inherited_state(self._job).to_json()))
        return scheduler

    def _describe(self, stage: Stage, first_step: int) -> None:
        """Write down what the stage's sample ids stand for, for the commands that read a run."""
        root = self._folder.store / stage.name
        forget_skips(root, self._state.stages[stage.name])
        if stage.config.order.subset is not None:
            record_left_out(root, ~np.isin(np.arange(len(stage.corpus)), stage.order.subset_ids()))
        record_sources(root, stage.corpus.parts, stage.config.data, self._job.tokenizer)
        fields = {"first_step": first_step, "steps": stage.steps, "sources": stage.corpus.sources}
        append_event(self._folder.path, "stage", name=stage.name, **fields)

    def _probe_loss(self, engine: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        """A probe can outlast the grace time of a pre-emption, so it can be cut short."""
        self._probe_passes += 1
        is_due = self._probe_passes % _PROBE_PASSES_PER_STOP_CHECK == 0 and not self._is_watching
        if is_due and sum_over_ranks(float(self._stop.requested), engine.device):
            raise Stopped
        return language_loss(engine, batch)

    def _set_rate(self, stage: Stage, step: int) -> float:
        groups = self._engine.optimizer.param_groups
        if self._engine.lr_scheduler is None:  # else the user's DeepSpeed JSON has one
            train = stage.config.train
            for group in groups:
                factor = train.muon_lr / train.lr if group.get("use_muon") else 1
                group["lr"] = factor * learning_rate(train, step, stage.steps)
        return float(next((g for g in groups if not g.get("use_muon")), groups[0])["lr"])
