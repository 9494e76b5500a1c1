"""Validation loss for each source, and for each stage's sources together."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from d3ds.backends.choose import backend_for
from d3ds.backends.ranks import sum_over_ranks
from d3ds.data.corpus import Part
from d3ds.data.samples import count_targets
from d3ds.scheduler.batches import Loader
from d3ds.train.engine import language_loss
from d3ds.train.job import Job


def validate(engine: Any, job: Job, limit: int | None) -> dict[str, Any]:
    """Every stage's sources are measured in every stage, so that forgetting shows."""
    named: dict[str, tuple[str, Part]] = {}
    for stage, parts in job.valid.items():
        for part in parts:
            is_taken = any(name == part.name for name, _ in named.values())
            named.setdefault(part.fingerprint, (f"{stage}/" * is_taken + part.name, part))
    if not named:
        return {}
    backend = backend_for(engine)
    engine.eval()
    with torch.no_grad(), backend.probing():
        local = [_totals(Loader(backend, part, job.collate), limit) for _, part in named.values()]
    engine.train()
    totals = dict(zip(named, sum_over_ranks(local, backend.device), strict=True))

    def mean(keys: Iterable[str]) -> float:
        loss, targets = np.sum([totals[key] for key in keys], axis=0)
        return float(loss / targets)

    results: dict[str, Any] = {"valid_loss": mean(named), "valid": {}}
    for key, (name, _) in named.items():
        loss = mean([key])
        results["valid"][name] = {"loss": loss, "perplexity": float(np.exp(min(loss, 700)))}
    if job.config.stages:
        results["stage_valid_loss"] = {
            stage: mean(part.fingerprint for part in parts)
            for stage, parts in job.valid.items()
            if parts
        }
    return results


def _totals(loader: Loader, limit: int | None) -> tuple[float, float]:
    """This rank's summed loss, and its number of targets."""
    size, batch_size = len(loader.dataset), loader.backend.batch_size
    count = min(limit or size, size)
    loss, targets = 0.0, 0.0
    for start in range(0, count, batch_size):
        ids = np.arange(start, min(start + batch_size, count)) * size // count
        for part in loader.load(ids):
            mean = float(language_loss(loader.backend.model, part.inputs))
            if part.share:
                loss += mean * count_targets(part.inputs)
                targets += count_targets(part.inputs)
    return loss, targets
