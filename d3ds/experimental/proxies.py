"""Proxy runs: the user's config with other weights, in a folder below its output."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from d3ds.backends.ranks import on_rank_zero
from d3ds.config.order import MixConfig, OrderConfig
from d3ds.config.run import RunConfig
from d3ds.config.schedule import ScheduleConfig
from d3ds.errors import D3dsError
from d3ds.job.job import Job
from d3ds.job.naming import run_mark
from d3ds.run.record import MIXING
from d3ds.train.stopping import StopRequest

if TYPE_CHECKING:  # it loads DeepSpeed, which the command itself does not need
    from d3ds.train.objectives import Objective


def source_names(job: Job) -> list[str]:
    """Name the sources to weight, and refuse a config that proxies cannot train on."""
    names = [part.name for part in job.listed[0].corpus.parts]
    if job.config.stages or len(names) < 2:
        raise D3dsError("d3ds mix needs a config with two or more sources, and no stages")
    if job.config.mix.steer:
        raise D3dsError("mix.steer: proxies train on fixed weights; add --set mix.steer=false")
    return names


def proxy_config(
    config: RunConfig, job: Job, name: str, weights: dict[str, float] | None
) -> RunConfig:
    """Derive a proxy's config, which trains on `weights` in a plain shuffle."""
    changes = {
        "schedule": ScheduleConfig(policy="shuffle"),
        "order": OrderConfig(subset=config.order.subset),
    }
    proxy = config.model_copy(
        update=changes | ({"mix": MixConfig(weights=weights)} if weights else {})
    )
    folder = config.output / MIXING / f"{name}-{run_mark(proxy, job, with_seed=True)}"
    return proxy.model_copy(update={"output": folder})


def train_proxy(
    config: RunConfig, stop: StopRequest, objective: "Objective | None" = None
) -> dict[str, Any]:
    """Train a proxy, or resume it, and return its summary."""
    from d3ds.train.loop import train

    train(config, stop, objective)
    return on_rank_zero(lambda: json.loads(Path(config.output, "summary.json").read_text()))
