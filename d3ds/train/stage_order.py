"""`stage_order: influence`: choosing the next stage as D3 chooses the next batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from d3ds.backends.base import LossFn
from d3ds.backends.choose import backend_for
from d3ds.backends.ranks import on_rank_zero
from d3ds.config.schedule import EstimatorName
from d3ds.console import log
from d3ds.data.corpus import Corpus
from d3ds.data.samples import count_targets
from d3ds.policies.base import Window
from d3ds.policies.estimators import ESTIMATORS
from d3ds.policies.solvers import solve
from d3ds.scheduler.batches import Loader
from d3ds.scheduler.measure import measure
from d3ds.scheduler.meter import Meter
from d3ds.scheduler.probe import Probe
from d3ds.scheduler.sketcher import Sketcher
from d3ds.train.job import Job
from d3ds_kernels.hashing import key_of

_BATCHES_PER_STAGE = 8


def next_stage(engine: Any, job: Job, done: Sequence[str], loss_fn: LossFn) -> str:
    fixed = on_rank_zero(job.fixed_order)
    names = fixed or list(job.phases)
    left = [row for row, name in enumerate(names) if name not in done]
    if fixed or len(left) == 1:
        return names[left[0]]
    # Finished stages are measured too: the loss to lower is that of all stages.
    advantage = stage_advantage(engine, job, job.config.stage_estimator, loss_fn, len(done))
    if not np.isfinite(advantage).all():
        log.warning("the stages keep their listed order: the probe is not finite")
        return names[left[0]]
    among_left = advantage[np.ix_(left, left)]
    order = on_rank_zero(lambda: solve(among_left, job.config.schedule.solver))
    log.info("stages by influence: %s", ", ".join(names[left[place]] for place in order))
    return names[left[order[0]]]


def stage_advantage(
    engine: Any, job: Job, estimator: EstimatorName, loss_fn: LossFn, round_: int = 0
) -> np.ndarray:
    """S between all the stages, as listed. Each stands in as one large batch of its own data."""
    alone = [job.plan([name])[0] for name in job.phases]
    first_ids = np.cumsum([0, *(len(stage.corpus) for stage in alone)])
    batches = [
        first_id + stage.drawing.batches(0, _BATCHES_PER_STAGE).ravel()
        for first_id, stage in zip(first_ids, alone, strict=False)
    ]
    corpus = Corpus([part for stage in alone for part in stage.corpus.parts])
    settings = job.config.schedule.model_copy(update={"estimator": estimator})
    seed = job.config.train.seed
    backend = backend_for(engine)
    loader = Loader(backend, corpus, job.collate, count_targets)
    sketcher = Sketcher(backend.shards, settings.sketch_dim, seed)
    step_size, probe_seed = settings.step_size or job.config.train.lr, key_of(seed, round_)
    meter = Meter(Probe(loader, loss_fn), sketcher, settings, batches, step_size, probe_seed)
    measured = measure(meter, ESTIMATORS[estimator].needs)
    window = Window(np.empty((len(batches), 0)), measured, {}, step_size, probe_seed)
    return ESTIMATORS[estimator].estimate(window, settings).advantage
