"""How far a run has come, and the checkpoints that keep it."""

from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from d3ds.backends.deepspeed.checkpoints import load_checkpoint, save_checkpoint
from d3ds.backends.deepspeed.writing import wait_for_checkpoint
from d3ds.backends.ranks import on_rank_zero
from d3ds.console import log
from d3ds.errors import D3dsError
from d3ds.files import check_version
from d3ds.integrations.scheduler import Scheduler
from d3ds.job.job import Job
from d3ds.job.migrations import scheduler_state
from d3ds.run.folder import RunFolder

STATE_VERSION = 2


@dataclass
class State:
    """What a checkpoint holds besides the engine."""

    format_version: int = STATE_VERSION
    stages: dict[str, int] = field(default_factory=dict)
    """The steps trained in each stage that has begun, in training order."""
    scheduler: dict[str, Any] | None = None
    """The scheduler's state in the last of those stages."""
    tokens: int = 0
    train_seconds: float = 0
    schedule_seconds: float = 0
    """The part of `train_seconds` in which training waited for a plan."""
    work: tuple[Any, ...] = ()
    """The fields of a `Work`, summed over the steps."""
    metrics_bytes: int = 0
    objective: dict[str, Any] = field(default_factory=dict)


class Checkpoints:
    """Loads and saves the engine together with the run's `State`. Every rank calls each method."""

    def __init__(self, engine: Any, job: Job, folder: RunFolder) -> None:
        self._engine, self._job, self._folder = engine, job, folder
        self._saved_step = 0

    def load(self) -> State:
        """Load the newest whole checkpoint and return its state, or that of a new run."""
        saved = load_checkpoint(self._engine, self._folder.checkpoints)
        if saved is None:
            return State()
        check_version(self._folder.checkpoints, saved, STATE_VERSION)
        state = replace(State(**saved), format_version=STATE_VERSION)
        self._check_stages(state)
        self._saved_step = self._engine.global_steps
        log.info("resuming %s after step %d", self._folder.path, self._saved_step)
        return state

    def migrate(self, state: State) -> None:
        """Give an earlier release's state its cursors, once the job knows the run's history."""
        if state.scheduler is not None and "order" not in state.scheduler["position"]:
            run, stages = self._folder.path, self._job.plan(list(state.stages))
            migrated = partial(scheduler_state, run, self._saved_step, stages, state.scheduler)
            state.scheduler = on_rank_zero(migrated)

    def save(self, state: State, scheduler: Scheduler, background: bool = False) -> None:
        """Save this step, once. Without `background`, it is on the disk when this returns."""
        wait_for_checkpoint()
        if self._engine.global_steps == self._saved_step:
            return
        state.scheduler = scheduler.state_dict()
        state.metrics_bytes = on_rank_zero(self._folder.sync_metrics)
        folder, keep = self._folder.checkpoints, self._job.config.train.keep_checkpoints
        save_checkpoint(self._engine, folder, asdict(state), keep=keep, background=background)
        self._saved_step = self._engine.global_steps

    def _check_stages(self, state: State) -> None:
        """The config must begin with what has been trained. Only the last stage may grow."""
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
