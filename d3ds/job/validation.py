"""Which samples a job validates on."""

import numpy as np

from d3ds.data.samples.corpus import SourceDataset
from d3ds.job.job import Job


def validation_sources(job: Job) -> dict[str, tuple[str, SourceDataset]]:
    """Map each validation source's fingerprint to its reported name and its samples.

    Every stage is validated on the sources of all stages, so that forgetting shows.
    """
    named: dict[str, tuple[str, SourceDataset]] = {}
    for stage, parts in job.valid.items():
        for part in parts:
            is_taken = any(name == part.name for name, _ in named.values())
            name = f"{stage}/{part.name}" if is_taken else part.name
            named.setdefault(part.fingerprint, (name, part))
    return named


def validation_ids(part: SourceDataset, limit: int | None) -> np.ndarray:
    """Choose at most `limit` evenly spaced samples of `part`."""
    count = min(limit or len(part), len(part))
    return np.arange(count) * len(part) // count
