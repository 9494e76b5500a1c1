"""Scores from the config's model: its loss, or what its gradient sketches say of a target set."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from d3ds.backends.choose import backend_for
from d3ds.backends.ranks import on_all_ranks, on_rank_zero, rank, world_size
from d3ds.config.run import RunConfig
from d3ds.console import log
from d3ds.data.samples import count_targets
from d3ds.errors import D3dsError
from d3ds.offline.pool import chosen_ids, pool_of, target_of, write_scores
from d3ds.policies.base import Arrays, Measurement
from d3ds.scheduler.batches import Loader
from d3ds.scheduler.measure import measure
from d3ds.scheduler.meter import Meter
from d3ds.scheduler.probe import Probe
from d3ds.scheduler.sketcher import Sketcher
from d3ds.train.engine import build_engine, language_loss
from d3ds.train.job import Job
from d3ds.train.stopping import StopRequest

_CHUNK = 1024
_TARGET_SAMPLES = 512
_RIDGE = 0.1  # of the mean eigenvalue


def run(config: RunConfig, stop: StopRequest, method: str, output: str, limit: int | None) -> None:
    job = on_all_ranks(lambda: Job(config, world_size()))
    pool, seed = pool_of(job), config.train.seed
    ids, engine = chosen_ids(pool, limit, seed), build_engine(job)
    backend = backend_for(engine)
    loader = Loader(backend, pool, job.collate, count_targets)
    settings = config.schedule.model_copy(update={"group_size": 1})
    sketcher = Sketcher(backend.shards, settings.sketch_dim, seed)

    def measured(
        loader: Loader, ids: np.ndarray, need: Measurement, group: int = 1
    ) -> Iterator[Arrays]:
        grouped = settings.model_copy(update={"group_size": group})
        for start in range(0, len(ids), _CHUNK):
            meter = Meter(
                Probe(loader, language_loss),
                sketcher,
                grouped,
                [ids[start : start + _CHUNK]],
                0,
                seed,
            )
            yield measure(meter, {need})
            log.info("measured %d of %d samples", min(start + _CHUNK, len(ids)), len(ids))

    if method == "loss":
        found = np.concatenate([m["sample_loss"][0] for m in measured(loader, ids, "sample_loss")])
    else:
        target = target_of(job, method)
        chosen = chosen_ids(target, _TARGET_SAMPLES, seed)
        [whole] = measured(replace(loader, dataset=target), chosen, "group_gradient", len(chosen))
        rows = (m["group_gradient"][0] for m in measured(loader, ids, "group_gradient"))
        direction = whole["group_gradient"][0, 0]
        if method == "influence":
            found = np.concatenate([sketches @ direction for sketches in rows])
        else:
            found = datamodel(rows if rank() == 0 else (r[:1] for r in rows), direction)
    engine.destroy()

    def write() -> None:
        if not np.isfinite(found).all():
            raise D3dsError(f"the model's {method} is not finite for some samples")
        write_scores(Path(output), pool, ids, found)

    on_rank_zero(write)


def datamodel(chunks: Iterator[np.ndarray], target: np.ndarray) -> np.ndarray:
    """Each sketch's product with the target's, through the inverse of the sketches' covariance."""
    covariance, count = np.zeros((len(target), len(target))), 0
    with tempfile.TemporaryFile() as kept:
        for sketches in chunks:
            covariance += sketches.T @ sketches
            count += len(sketches)
            kept.write(sketches.astype(np.float32).tobytes())
        kept.flush()
        covariance[np.diag_indices(len(target))] += _RIDGE * covariance.trace() / len(target)
        direction = np.linalg.solve(covariance, target).astype(np.float32)
        return np.array(np.memmap(kept, np.float32, "r", shape=(count, len(target))) @ direction)
