"""What D3, selection and the record of each sample's loss add to the time of a training step."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.backends.ranks import from_all_ranks
from d3ds.bench.figures import Figure, Options, figure, seconds_of
from d3ds.bench.workload import Workload, demo_target, llama, workload
from d3ds.integrations.scheduler import Scheduler
from d3ds.model.loss import language_loss
from d3ds.train.totals import source_losses, unreported_norm

_COST_PER_WINDOW = ("hutchinson", "lookahead")  # so these are timed on a whole window
_BOOKKEEPING = ("sketch", "all_reduce", "solve", "store")
_WARM_STEPS = 3


def d3_schedules(options: Options) -> dict[str, dict[str, Any]]:
    """Return the keywords of `attach` for plain training, and for each `--estimator`."""
    return {"plain": {"policy": "shuffle"}} | {
        name: {"policy": name} if name == "balance" else {"policy": "d3", "estimator": name}
        for name in options.estimators or ("secant", "adam", "hutchinson")
    }


def _small_llama(options: Options, **data: str) -> dict[str, Any]:
    return {
        "model": llama(16, 1, 16) if options.quick else llama(256, 4, 688),
        "data": {"seq_len": 64, **data},
        "train": {"batch_size": 4 if options.quick else 16},
    }


def step(options: Options) -> Iterator[Figure]:
    config = _small_llama(options) | {"schedule": {"window": 2 if options.quick else 60}}
    seconds, shares = defaultdict(list), defaultdict(list)
    with workload(options, config) as load, tempfile.TemporaryDirectory() as scratch:
        window = load.stage.schedule.window
        for name, keywords in d3_schedules(options).items():  # compiles, and gives Adam its state
            load.train(2, store=Path(scratch, name), **keywords)
        for seed in range(1 if options.quick else 4):
            for name, keywords in d3_schedules(options).items():
                steps = window if name in _COST_PER_WINDOW else min(window, 20)
                spent = _train(load, steps, seed, store=Path(scratch, f"{name}-{seed}"), **keywords)
                seconds[name].append(spent["all"] / steps)
                shares[name].append(sum(spent[part] for part in _BOOKKEEPING) / spent["all"])
    yield from _over_plain(f"{load.label}, L = {window}", seconds)
    for name in list(shares)[1:]:
        yield figure(f"{name}: share of sketch, all-reduce, solve and store", shares[name])


def select(options: Options) -> Iterator[Figure]:
    """GREATS keeps half of the candidates, with a pass for each or with batched sketches."""
    schedules: dict[str, dict[str, Any]] = {
        "plain": {"policy": "shuffle"},
        "greats": {"policy": "greats"},
        "greats, batched": {"policy": "greats", "batched": True},
        "greats, batched, top_k": {"policy": "greats", "batched": True, "top_k": True},
    }
    seconds: dict[str, list[float]] = defaultdict(list)
    with workload(options, _small_llama(options, target=demo_target())) as load:
        target = load.job.target(load.stage.name)
        for seed, steps in enumerate([1, 1] if options.quick else [1, 4, 4, 4, 4]):
            for name, keywords in schedules.items():
                spent = _train(load, steps, seed, target=target, window=None, **keywords)
                seconds[name] += [spent["all"] / steps] if seed else []  # the first round compiles
    return _over_plain(load.label, seconds)


def _train(load: Workload, steps: int, seed: int, **keywords: Any) -> Any:
    """Train, and return the seconds that each part of the work took."""
    return load.train(steps, seed, **keywords)._planner.runner.stopwatch.seconds


def _over_plain(label: str, seconds: dict[str, list[float]]) -> Iterator[Figure]:
    plain = seconds.pop("plain")
    yield figure(f"{label}: seconds for a plain step", plain)
    for name, rounds in seconds.items():
        yield figure(f"{name}: step time over plain", np.divide(rounds, plain))


def record(options: Options) -> Iterator[Figure]:
    """The recording calls are timed themselves, as two whole runs differ by more than they cost."""
    config, steps = _small_llama(options), _WARM_STEPS + (2 if options.quick else 30)
    with workload(options, config) as load, tempfile.TemporaryDirectory(dir=".") as scratch:
        store = Path(from_all_ranks(scratch)[0], "store")
        scheduler = load.attach(steps, store=store, policy="shuffle", watch=False)
        timed = [_recorded_step(load, scheduler, batches) for batches in scheduler.by_step()]
        training, recording = np.array(from_all_ranks(timed))[:, _WARM_STEPS:].max(axis=0).T
    yield figure(f"{load.label}: seconds for a step", training)
    yield figure("recording: milliseconds a step", 1e3 * recording)
    yield figure("recording: share of a step", recording / training)


def _recorded_step(load: Workload, scheduler: Scheduler, batches: list[Any]) -> tuple[float, float]:
    """Take a step as the trainer does. Returns the seconds of training and those of recording."""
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
