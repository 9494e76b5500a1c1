"""`stage_order: influence`: choosing the next stage as D3 chooses the next batch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from d3ds.backends.base import LossFn
from d3ds.backends.choose import backend_for
from d3ds.backends.ranks import on_rank_zero
from d3ds.config.schedule import EstimatorName
from d3ds.console import log
from d3ds.data.samples.corpus import Corpus
from d3ds.job.job import Job
from d3ds.job.layout import loader_for
from d3ds.measure.prober import Prober
from d3ds.policies.d3 import D3
from d3ds.policies.solvers import solve
from d3ds.window import Window
from d3ds_kernels.hashing import key_of

_BATCHES_PER_STAGE = 8


def next_stage(engine: Any, job: Job, done: Sequence[str], loss_fn: LossFn) -> str:
    names = list(job.phases)
    left = [row for row, name in enumerate(names) if name not in done]
    # Finished stages are measured too: the loss to lower is that of all stages.
    advantage = stage_advantage(engine, job, job.config.stage_estimator, loss_fn, len(done))
    if not np.isfinite(advantage).all():
        log.warning("the stages keep their listed order: the probe is not finite")
        return names[left[0]]
    among_left = advantage[np.ix_(left, left)]
    order = on_rank_zero(lambda: solve(among_left, _d3(job, job.config.stage_estimator).solver))
    log.info("stages by influence: %s", ", ".join(names[left[place]] for place in order))
    return names[left[order[0]]]


def stage_advantage(
    engine: Any, job: Job, estimator: EstimatorName, loss_fn: LossFn, round_: int = 0
) -> np.ndarray:
    """Estimate S between the stages, as listed. Each is one large batch of its own data."""
    alone = [job.plan([name], history={})[0] for name in job.phases]
    first_ids = np.cumsum([0, *(len(stage.corpus) for stage in alone)])
    batches = [
        first_id + stage.order.typical_ids(stage.order.segments.samples(0, _BATCHES_PER_STAGE))
        for first_id, stage in zip(first_ids, alone, strict=False)
    ]
    corpus = Corpus([part for stage in alone for part in stage.corpus.parts])
    policy, settings, seed = _d3(job, estimator), job.config.schedule, job.config.train.seed
    loader = loader_for(backend_for(engine), job, corpus)
    step_size = settings.step_size or job.config.train.lr
    window = Window(_ragged(batches), step_size=step_size, seed=key_of(seed, round_))
    measured = Prober(loader, loss_fn, settings.sketch_dim, seed).measure(policy.needs, window)
    return policy.estimate(replace(window, measured=measured)).advantage


def _d3(job: Job, estimator: EstimatorName) -> D3:
    return D3.from_settings(dict(job.config.schedule) | {"estimator": estimator})


def _ragged(batches: list[np.ndarray]) -> np.ndarray:
    """Stages may differ in their batch size."""
    rows = np.empty(len(batches), object)
    for place, batch in enumerate(batches):
        rows[place] = batch
    return rows
