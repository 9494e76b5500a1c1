"""Scores from the config's model: its loss, or what its gradient sketches say of a target set."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from d3ds.backends.choose import backend_for
from d3ds.backends.ranks import on_all_ranks, on_rank_zero, rank, world_size
from d3ds.config.run import RunConfig
from d3ds.console import log
from d3ds.data.corpus import Corpus
from d3ds.errors import D3dsError
from d3ds.measure.gradients import GroupGradients
from d3ds.measure.losses import SampleLosses
from d3ds.measure.prober import Prober
from d3ds.offline.pool import chosen_ids, pool_of, target_of, write_scores
from d3ds.train.engine import build_engine, language_loss
from d3ds.train.job import Job
from d3ds.train.layout import loader_for
from d3ds.train.stopping import StopRequest
from d3ds.window import Measurement, Window

_CHUNK = 1024
_TARGET_SAMPLES = 512
_RIDGE = 0.1  # of the mean eigenvalue


def run(config: RunConfig, stop: StopRequest, method: str, output: str, limit: int | None) -> None:
    job = on_all_ranks(lambda: Job(config, world_size()))
    pool, seed = pool_of(job), config.train.seed
    ids, engine = chosen_ids(pool, limit, seed), build_engine(job)
    backend = backend_for(engine)

    def measured(dataset: Corpus, ids: np.ndarray, what: Measurement) -> Iterator[np.ndarray]:
        loader = loader_for(backend, job, dataset)
        prober = Prober(loader, language_loss, config.schedule.sketch_dim, seed)
        for start in range(0, len(ids), _CHUNK):
            window = Window(ids[None, start : start + _CHUNK], seed=seed)
            [[found]] = prober.measure([what], window).values()
            yield found
            log.info("measured %d of %d samples", min(start + _CHUNK, len(ids)), len(ids))

    if method == "loss":
        found = np.concatenate(list(measured(pool, ids, SampleLosses())))
    else:
        target = target_of(job, method)
        [[direction]] = measured(
            target, chosen_ids(target, _TARGET_SAMPLES, seed), GroupGradients()
        )
        rows = measured(pool, ids, GroupGradients(1))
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
