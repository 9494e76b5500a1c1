"""The trainer's bookkeeping with no model: its folder, amendments, planner and store are real.

A checkpoint holds only the planner's state, so hundreds of lives take seconds.
"""

import json
from contextlib import closing

from d3ds.config.run import RunConfig
from d3ds.job.cursors import inherited_state
from d3ds.job.job import Job
from d3ds.job.resume import Resume
from d3ds.plan.plan_store import PlanStore
from d3ds.plan.planner import Planner
from d3ds.plan.position import PlannedWindow
from d3ds.plan.runner import PolicyRunner
from d3ds.plan.tokens import TokenReader
from d3ds.run import manifest
from d3ds.run.retention import save_interval
from d3ds.run.timeline import append_event
from d3ds.store.writer import list_stages

STATE = "scheduler-on-paper.json"


def train_on_paper(values, until=10**9, amend=False):
    """Train up to step `until` of the run, as if it were killed there. Returns the step reached."""
    job = Job(RunConfig.parse(values), ranks=1)
    with closing(Resume(job, amend)) as resume:
        job.adopt(resume.claim())
        saved = manifest.checkpoints_in(resume.folder.checkpoints)
        state = json.loads((saved[0] / STATE).read_text()) if saved else {"stages": {}}
        state.setdefault("position", {"order": inherited_state(job).to_json()})
        job.adopt(resume.begin(0, sum(state["stages"].values())))
        for stage in job.listed[max(len(state["stages"]) - 1, 0) :]:
            if sum(state["stages"].values()) < until:
                _train_stage(resume, stage, state, until)
    return sum(state["stages"].values())


def _train_stage(resume, stage, state, until):
    stages, folder, schedule = state["stages"], resume.folder, stage.schedule
    trained = stages.setdefault(stage.name, 0)
    if stage.name:
        list_stages(folder.store, list(stages))
    resume.record_stage(stage)
    runner = PolicyRunner(schedule, TokenReader(stage.corpus, None))
    identity = stage.history[-1].store_identity() | {"seed": 0} | schedule.identity()
    sources = stage.corpus.sources
    store = PlanStore(folder.store / stage.name, identity, sources, None, runner.stopwatch)
    fields = {"first_step": sum(stages.values()) - trained, "steps": stage.steps}
    append_event(folder.path, "stage", name=stage.name, sources=sources, **fields)
    with closing(Planner(stage.order, runner, stage.order.seed, store)) as planner:
        start = {"step": 0, "history": "", "window": PlannedWindow().to_json(True)}
        saved = state["position"] | ({} if trained else start)
        planner.restore(saved, not trained or stage.history[-1].drawn_from == trained, False)
        interval = save_interval(stage.steps, stage.config.train.checkpoint_every)
        while stages[stage.name] < stage.steps and sum(stages.values()) < until:
            planner.upcoming(stage.steps)
            planner.count_step()
            stages[stage.name] += 1
            if sum(stages.values()) % interval == 0 or stages[stage.name] == stage.steps:
                _save(folder, state | {"position": planner.state()})
        state["position"] = planner.state()


def _save(folder, state):
    checkpoint = folder.checkpoints / manifest.checkpoint_name(sum(state["stages"].values()))
    checkpoint.mkdir(parents=True)
    (checkpoint / STATE).write_text(json.dumps(state))
    files = {STATE: manifest.file_checksum(checkpoint / STATE)}
    manifest.write_manifest(checkpoint, {"files": files})
