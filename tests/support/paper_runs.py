"""The trainer's bookkeeping with no model: its folder, amendments, planner and store are real.

A checkpoint holds only the planner's position, so hundreds of lives take seconds.
"""

import json
from contextlib import closing

from d3ds.config.run import RunConfig
from d3ds.job.folder import RunFolder
from d3ds.job.job import Job
from d3ds.job.replaying import stretches
from d3ds.plan.planner import Planner
from d3ds.plan.position import Position
from d3ds.plan.tokens import TokenReader
from d3ds.run import manifest
from d3ds.run.retention import save_interval
from d3ds.store.writer import list_stages
from d3ds.train.state import amended_state


def train_on_paper(values, until=10**9, amend=False):
    """Train up to step `until` of the run, as if it were killed there. Returns the step reached."""
    job = Job(RunConfig.parse(values), ranks=1)
    with closing(RunFolder(job, amend)) as folder:
        job.adopt(folder.claim())
        saved = manifest.checkpoints_in(folder.checkpoints)
        state = json.loads((saved[0] / "state").read_text()) if saved else {"stages": {}}
        job.adopt(folder.begin(0, sum(state["stages"].values())))
        for stage in job.listed[max(len(state["stages"]) - 1, 0) :]:
            if sum(state["stages"].values()) < until:
                _train_stage(job, folder, stage, state, until)
    return sum(state["stages"].values())


def _train_stage(job, folder, stage, state, until):
    stages = state["stages"]
    if stage.name not in stages:
        stages[stage.name], state["position"] = 0, None
    if stage.name:
        list_stages(folder.store, list(stages))
    for stretch, stop in stretches(job, stage, [], stages[stage.name]):
        if sum(stages.values()) < until:
            _train_stretch(folder, stretch, stop, state, until)


def _train_stretch(folder, stage, stop, state, until):
    stages = state["stages"]
    folder.record_terms(stage, stages[stage.name])
    identity = stage.history[-1].store_identity() | {"seed": 0, "window": stage.schedule.window}
    identity["batch_size"] = stage.config.train.batch_size
    planner = Planner(
        stage.order,
        stage.schedule,
        identity,
        store=folder.store / stage.name,
        sizes=[len(part) for part in stage.corpus.parts],
        tokens=TokenReader(stage.corpus, None),
    )
    folder.log_stage(stage, sum(stages.values()) - stages[stage.name])
    with closing(planner):
        resumed = state["position"] and amended_state(state, stage)["position"]
        planner.open(resumed and Position.from_plain(resumed))
        planner.restore_pool(resumed and state["pool"])
        planner.record_progress()
        while stages[stage.name] < stop and sum(stages.values()) < until:
            planner.upcoming(stop)
            planner.count_step()
            stages[stage.name] += 1
            step = sum(stages.values())
            state |= {"identity": identity, "position": planner.position.to_plain()}
            state["pool"] = planner.pool_state()
            interval = save_interval(stage.steps, stage.config.train.checkpoint_every)
            if step % interval == 0 or stages[stage.name] == stage.steps:
                checkpoint = folder.checkpoints / manifest.checkpoint_name(step)
                checkpoint.mkdir(parents=True)
                (checkpoint / "state").write_text(json.dumps(state))
                files = {"state": manifest.file_checksum(checkpoint / "state")}
                manifest.write_manifest(checkpoint, {"files": files})
