"""The samples that a config could train on, in any of its stages."""

from pathlib import Path

import numpy as np

from d3ds.data.samples.corpus import Corpus
from d3ds.data.samples.scores import write_per_sample
from d3ds.errors import D3dsError
from d3ds.job.job import Job
from d3ds.order.shuffle import shuffled_batches


def pool_of(job: Job) -> Corpus:
    orders = [list(job.phases)]
    if job.config.stage_order == "influence":  # any stage may come to replay any other
        orders.append(orders[0][::-1])
    parts = (part for order in orders for stage in job.plan(order) for part in stage.corpus.parts)
    return Corpus(list({part.fingerprint: part for part in parts}.values()))


def chosen_ids(pool: Corpus, limit: int | None, seed: int) -> np.ndarray:
    if limit is None or limit >= len(pool):
        return np.arange(len(pool))
    return np.sort(shuffled_batches(len(pool), limit, 1, seed)[0])


def write_scores(path: Path, pool: Corpus, ids: np.ndarray, found: np.ndarray) -> None:
    """Write the scores that were `found`, and NaN for all other samples."""
    scores = np.full(len(pool), np.nan)
    scores[ids] = found
    write_per_sample(path, "scores", pool.parts, scores)


def target_of(job: Job, method: str) -> Corpus:
    target = job.target(next(iter(job.phases)))
    if target is None:
        raise D3dsError(f"data.target: the method '{method}' needs a target set")
    return target
