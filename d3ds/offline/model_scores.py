"""Scores from the config's model: its loss, or what its gradient sketches say of a target set."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

import numpy as np
import torch

from d3ds.backends.choose import backend_for
from d3ds.backends.ranks import on_rank_zero, rank
from d3ds.config.run import RunConfig
from d3ds.console import log
from d3ds.data.samples.corpus import Corpus
from d3ds.errors import D3dsError
from d3ds.job.layout import loader_for
from d3ds.measure.gradients import GroupGradients
from d3ds.measure.losses import SampleLosses
from d3ds.measure.prober import Prober, Tensors
from d3ds.model.loss import language_loss
from d3ds.offline.pool import chosen_ids, pool_of, target_of, write_scores
from d3ds.train.engine import build_engine
from d3ds.train.opening import open_job
from d3ds.train.stopping import StopRequest
from d3ds.watch.batched import BatchedSketcher
from d3ds.window import ArraySpec, Measurement, Window

_CHUNK = 1024
_TARGET_SAMPLES = 512
_RIDGE = 0.1  # of the mean eigenvalue


@dataclass
class _BatchedTarget(Measurement):
    """Measures the target's gradient, projected as batched sketches are: [1, 1, k].

    Influence stores no sketches, so it can afford larger ones, and it applies Adam's
    preconditioner. A datamodel uses the sketches' covariance instead.
    """

    is_for_influence: bool
    arrays = MappingProxyType({"sketch": ArraySpec(())})

    def run(self, prober: Prober, window: Window) -> Tensors:
        sketcher = BatchedSketcher(prober, None if self.is_for_influence else prober.sketch_dim)
        gradient = prober.scaled_gradient(*prober.load(window.samples))
        vector = prober.preconditioned(gradient) if self.is_for_influence else gradient
        return {"sketch": sketcher.projection.of_shards(prober, vector)[None, None] / prober.scale}


@dataclass
class _BatchedSamples(Measurement):
    """Measures each sample's sketch, [1, n, k], or its product with `direction`, [1, n]."""

    direction: np.ndarray | None = None
    arrays = MappingProxyType({"samples": ArraySpec(())})

    def run(self, prober: Prober, window: Window) -> Tensors:
        [batch] = prober.load(window.samples)
        with prober.keep_weights_gathered():
            if self.direction is None:
                return {"samples": BatchedSketcher(prober, prober.sketch_dim).sketches(batch)[None]}
            direction = torch.from_numpy(self.direction).to(prober.backend.device)
            return {"samples": BatchedSketcher(prober, None).scores(batch, direction)[None]}


def run(
    config: RunConfig,
    stop: StopRequest,
    method: str,
    output: Path,
    limit: int | None,
    batched: bool = False,
) -> None:
    """Score the config's samples by `method`, and write them to `output`. Every rank calls this."""
    job = open_job(config)
    pool, seed = pool_of(job), config.train.seed
    ids, engine = chosen_ids(pool, limit, seed), build_engine(job)
    backend = backend_for(engine)

    def measured(dataset: Corpus, ids: np.ndarray, what: Measurement) -> Iterator[np.ndarray]:
        loader = loader_for(backend, job, dataset)
        prober = Prober(loader, language_loss, config.schedule.sketch_dim, seed)
        for start in range(0, len(ids), _CHUNK):
            window = Window(ids[None, start : start + _CHUNK], seed=seed)
            [[scores]] = prober.measure([what], window).values()
            yield scores
            log.info("measured %d of %d samples", min(start + _CHUNK, len(ids)), len(ids))

    if method == "loss":
        scores = np.concatenate(list(measured(pool, ids, SampleLosses())))
    else:
        target, is_influence = target_of(job, method), method == "influence"
        of_target = _BatchedTarget(is_influence) if batched else GroupGradients()
        [[direction]] = measured(target, chosen_ids(target, _TARGET_SAMPLES, seed), of_target)
        if is_influence and batched:
            scores = np.concatenate(list(measured(pool, ids, _BatchedSamples(direction))))
        else:
            rows = measured(pool, ids, _BatchedSamples() if batched else GroupGradients(1))
            if is_influence:
                scores = np.concatenate([sketches @ direction for sketches in rows])
            else:
                scores = datamodel(rows if rank() == 0 else (r[:1] for r in rows), direction)
    engine.destroy()

    def write() -> None:
        if not np.isfinite(scores).all():
            raise D3dsError(f"the model's {method} is not finite for some samples")
        write_scores(output, pool, ids, scores)

    on_rank_zero(write)


def datamodel(chunks: Iterator[np.ndarray], target: np.ndarray) -> np.ndarray:
    """Multiply each sketch with the target's, through the inverse of the sketches' covariance.

    The sketches wait in a temporary file until the covariance is known.
    """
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
