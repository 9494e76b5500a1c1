"""What it costs to keep each sample's loss, the gradient norm and the loss by source."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.backends.ranks import from_all_ranks
from d3ds.bench.figures import Figure, Options, figure, seconds_of
from d3ds.bench.workload import Workload, llama, workload
from d3ds.integrations.scheduler import Scheduler
from d3ds.model.loss import language_loss
from d3ds.store.losses import SAMPLE, STEP
from d3ds.train.tally import source_losses, unreported_norm

_WARM_STEPS = 3


def run(options: Options) -> list[Figure]:
    """The calls are timed themselves: two whole runs differ by more than 1% anyway."""
    built_in = {
        "model": llama(16, 1, 16) if options.quick else llama(256, 4, 688),
        "data": {"seq_len": 64},
        "train": {"batch_size": 16},
    }
    with workload(options, built_in) as load, tempfile.TemporaryDirectory(dir=".") as scratch:
        steps = _WARM_STEPS + (2 if options.quick else 30)
        store = Path(from_all_ranks(scratch)[0], "store")
        scheduler = load.attach(steps, store=store, policy="shuffle", watch=False)
        timed = [_timed_step(load, scheduler, batches) for batches in scheduler.by_step()]
        training, recording = np.array(from_all_ranks(timed))[:, _WARM_STEPS:].max(axis=0).T
    return [
        figure(f"{load.label}: seconds for a step", training),
        figure("recording: milliseconds a step", 1e3 * recording),
        figure("recording: share of a step", recording / training),
        figure("bytes kept for a sample", SAMPLE.itemsize),
        figure("bytes kept for a step", STEP.itemsize),
    ]


def _timed_step(load: Workload, scheduler: Scheduler, batches: list[Any]) -> tuple[float, float]:
    """The seconds of training, and those of recording, as the trainer does both."""
    engine, recording, norms = load.engine, [], []

    def train() -> None:
        for batch, weight in zip(batches, scheduler.loss_weights, strict=True):
            loss = language_loss(engine, batch)
            recording.append(seconds_of(partial(scheduler.record_loss, loss)))
            engine.backward(loss * weight)
            if batch is batches[-1]:
                recording.append(seconds_of(lambda: norms.append(unreported_norm(engine))))
            engine.step()
        from_all_ranks(None)  # the trainer waits here for the slowest rank in any case

    def write() -> None:
        recorded = scheduler.record_step(norms[0])
        assert recorded is not None
        source_losses(load.stage.corpus, recorded)

    return seconds_of(train) - sum(recording), sum(recording) + seconds_of(write)
