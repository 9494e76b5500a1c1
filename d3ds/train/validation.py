"""Validation loss for each source, and for each stage's sources together."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from d3ds.backends.choose import backend_for
from d3ds.backends.ranks import sum_over_ranks
from d3ds.job.job import Job
from d3ds.job.layout import loader_for
from d3ds.job.validation import validation_ids, validation_sources
from d3ds.loading.batches import Loader
from d3ds.model.loss import router_loss, run_model


def validate(engine: Any, job: Job, limit: int | None) -> dict[str, Any]:
    """Measure the next-token loss, as fields for the metrics and summary. Every rank calls this."""
    named = validation_sources(job)
    if not named:
        return {}
    backend = backend_for(engine)
    loaders = [loader_for(backend, job, part) for _, part in named.values()]
    engine.eval()
    with torch.no_grad(), backend.probing():
        local = [_totals(loader, limit) for loader in loaders]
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
    """Return this rank's summed loss and its number of target tokens."""
    ids, size = validation_ids(loader.dataset, limit), loader.backend.batch_size
    model, means, counts = loader.backend.model, [], []
    for parts in loader.load_each(np.split(ids, range(size, len(ids), size)), first_step=0):
        for part in parts:
            output = run_model(model, part.inputs)
            if part.count:  # else it is a dummy batch
                means.append(output.loss - router_loss(model, output))
                counts.append(part.count)
            del output  # it has the logits, if the head is not tiled
    if not means:
        return 0.0, 0.0
    pairs = list(zip(torch.stack(means).tolist(), counts, strict=True))
    return sum(mean * count for mean, count in pairs), float(sum(count for _, count in pairs))
