"""What `watch` adds to a step, and how well the stored sketches rank samples for a target."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import spearmanr

import d3ds
from d3ds.backends.ranks import on_rank_zero
from d3ds.bench.figures import Figure, Options, figure, in_turns
from d3ds.bench.workload import PRETRAINED, Workload, demo_target, llama, workload
from d3ds.measure.gradients import target_batch
from d3ds.measure.prober import Prober
from d3ds.watch.projection import Projection

_SCORED = 48
_TARGET_SAMPLES = 8


def run(options: Options) -> Iterator[Figure]:
    built_in = {
        "model": llama(16, 1, 16) if options.quick else PRETRAINED,
        "data": {"seq_len": 64, "target": demo_target()},
        "train": {"batch_size": 8},
    }
    rounds = 1 if options.quick else 5
    with workload(options, built_in) as load, ExitStack() as stack:
        store = on_rank_zero(lambda: stack.enter_context(tempfile.TemporaryDirectory(dir=".")))
        for group in load.engine.optimizer.param_groups:
            group["lr"] = 0.0  # so that the exact scores are taken at the sketches' weights
        plain = load.attach(rounds + 1, policy="shuffle", watch=False)
        watched = load.attach(rounds + 1, policy="shuffle", watch=True, store=store)
        with closing(plain.by_step()) as unwatched, closing(watched.by_step()) as steps:
            cpu_seconds: dict[d3ds.Scheduler, list[float]] = {plain: [], watched: []}
            works = {
                "plain": partial(_step, load, plain, unwatched, cpu_seconds[plain]),
                "watch": partial(_step, load, watched, steps, cpu_seconds[watched]),
            }
            in_turns(works, 1)  # gives Adam its state
            seconds = in_turns(works, rounds)
            watched.state_dict()
        assert watched._watching is not None
        prober, projection = watched._prober, watched._watching.watcher.projection
        ratios = seconds["watch"] / seconds["plain"]
        yield figure(f"{load.label}: seconds for a plain step", seconds["plain"])
        yield figure(f"watch, {projection.dim:,} numbers: step time over plain", ratios)
        if load.engine.device.type == "cpu":  # other load on the machine disturbs this far less
            ratios = np.divide(cpu_seconds[watched][1:], cpu_seconds[plain][1:])
            yield figure("the same in the processor time of the main thread", ratios)
        if (target := load.job.target(load.stage.name)) is not None:
            prober.target = prober._loader.of(target)
            yield from _fidelity(prober, projection, Path(store))


def _step(load: Workload, scheduler: d3ds.Scheduler, steps: Any, cpu_seconds: list[float]) -> None:
    started = time.thread_time()
    load.next_step(scheduler, steps)
    cpu_seconds.append(time.thread_time() - started)


def _fidelity(prober: Prober, projection: Projection, store: Path) -> Iterator[Figure]:
    """Compare stored scores with exact ones, <g, P t>, from a backward pass for each sample."""
    run = d3ds.open_run(store)
    sketches = np.concatenate([run.watched().sketches(step) for step in range(run.steps)])
    exact = []
    with prober.session(0), prober.keep_weights_gathered():
        gradient = prober.scaled_gradient(target_batch(prober, _TARGET_SAMPLES, 0))
        direction = [piece.clone() for piece in prober.preconditioned(gradient)]
        stored = sketches[:_SCORED] @ projection.summed(prober, direction).cpu().numpy()
        is_watched = [projection.layer_of(shard) is not None for shard in prober.gradients.shards]
        for sample in prober.load(run.ledger.reshape(-1, 1)[:_SCORED]):
            pairs = zip(prober.scaled_gradient(sample), direction, strict=True)
            terms = [sample.count * piece.float().dot(way) for piece, way in pairs]
            watched = (term for term, counts in zip(terms, is_watched, strict=True) if counts)
            exact.append([prober.total(terms), prober.total(watched)])
    whole, in_layers = (spearmanr(stored, scores).statistic for scores in np.transpose(exact))
    yield figure(f"Spearman of {len(stored)} stored scores with the exact ones", whole)
    yield figure("the same, with exact scores over the watched layers only", in_layers)
