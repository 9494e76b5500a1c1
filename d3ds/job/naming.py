"""Names for the runs that d3ds starts by itself, so that no stale result is ever reused."""

import os
from pathlib import Path
from typing import Any

from d3ds.config.run import RunConfig
from d3ds.data.digest import digest_of, sampled_hash
from d3ds.job.defaults import with_defaults
from d3ds.job.job import Job
from d3ds.plan.schedule import Schedule

_HARMLESS = {
    "checkpoint_every",
    "keep_checkpoints",
    "checkpoint_in_background",
    "log_every",
    "eval_every",
}


def run_mark(config: RunConfig, job: Job, *, with_seed: bool) -> str:
    """Hash all that decides the result. `job` has the same model and data."""
    ignored = _HARMLESS if with_seed else _HARMLESS | {"seed"}
    settings = config.model_dump(
        mode="json", exclude_defaults=True, exclude={"output": True, "train": ignored}
    )
    keys = ("model", "model.checkpoint", "data.tokenizer", "data.train")
    inputs = [part[key] for part in job.identity.values() for key in keys if key in part]
    inputs += [part.fingerprint for parts in job.valid.values() for part in parts]
    # The default rates of trained weights are not the schema's, which `settings` leaves out.
    for written, filled in zip(config.phases, with_defaults(config).phases, strict=True):
        rates = [(train.lr, train.muon_lr) for train in (written.train, filled.train)]
        inputs += rates[1:] if rates[0] != rates[1] else []
    # Files that settings name, such as a DeepSpeed JSON or scores, count by their content.
    named = _strings(settings | {"data": settings["data"].get("target")})
    files = [sampled_hash(Path(text)) for text in named if os.path.isfile(text)]  # noqa: PTH113
    inputs += filter(None, (Schedule(phase.schedule).code() for phase in config.phases))
    return digest_of(settings, inputs, files)[:8]


def _strings(value: Any) -> list[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [text for item in value for text in _strings(item)]
    return [value] if isinstance(value, str) else []
