"""How close D3's estimators come to the exact look-ahead, and a sketch to the full gradients."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import torch

from d3ds.backends.choose import backend_for
from d3ds.bench.figures import Figure, Options, figure
from d3ds.bench.workload import Workload, llama, workload
from d3ds.data.samples.sample import count_targets
from d3ds.loading.batches import Loader
from d3ds.measure.prober import Prober
from d3ds.measure.sketcher import Sketcher
from d3ds.model.loss import language_loss
from d3ds.policies.d3 import D3
from d3ds.policies.diagnostics import cosine
from d3ds.window import Arrays, Window

_ESTIMATORS = ("secant", "hutchinson", "adam", "fisher", "first_order", "commutator")
_SHAPES = [(8, 4), (20, 4), (8, 16), (8, 32)]  # a window's steps, and its batch size
_DIM = 3500
_CONFIG = {
    "model": llama(64, 2, 128),
    "data": {"seq_len": 64},
    "train": {"batch_size": 16, "micro_batch_size": 16, "lr": 3e-3},
    "deepspeed": "zero0",
}


def fidelity(options: Options, seeds: int = 5) -> list[Figure]:
    """Measure each estimator and the projection on a few windows of several trained models."""
    seeds, age, windows, steps, draws = (
        (1, 3, 1, 3, 3) if options.quick else (seeds, 300, 4, 12, 200)
    )
    names = [name for name in _ESTIMATORS if name in (options.estimators or _ESTIMATORS)]
    samples = defaultdict(list)
    for run in range(seeds):
        with workload(options, _CONFIG, f"train.seed={run}") as load:
            load.train(age, run, policy="shuffle")
            prober, memory = _prober(load), Arrays()
            for seed in range(1000 * (run + 1), 1000 * (run + 1) + windows):
                load.train(steps, seed, policy="shuffle")
                shape = steps, prober.backend.batch_size
                batches = np.random.default_rng(seed).choice(len(load.stage.corpus), shape, False)
                for name, value in _cosines(load, prober, batches, names, memory, seed).items():
                    samples[f"{name}: cosine with the exact look-ahead"].append(value)
            error = _projection_error(prober, batches, draws)
            samples["the block hash: error of inner products over a dense Gaussian's"].append(error)
    return [figure(name, values) for name, values in samples.items()]


def estimates(options: Options) -> Iterator[Figure]:
    """Measure the estimators on a grid of model ages, sources and window shapes.

    Small batches of one source on a young model are the hard case: each batch then has its own
    curvature, which no estimator measures.
    """
    names, generator = options.estimators or _ESTIMATORS[:3], np.random.default_rng(0)
    by_cell: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with workload(options, _CONFIG) as load:
        ages, shapes, repeats = [20, 100, 300], _SHAPES, 3
        if options.quick:
            ages, shapes, repeats = [2], [(3, 2)], 1
        elif load.job.config.model.name is not None:  # its cells cost more, and vary more
            ages, shapes, repeats = [20], _SHAPES[::2], 5
        corpus, prober = load.stage.corpus, _prober(load)
        sizes = {"all sources": len(corpus), "one source": len(corpus.parts[0])}
        for before, age in zip((0, *ages), ages, strict=False):
            load.train(age - before, age, policy="shuffle")
            for source, shape in product(sizes, shapes):
                cell = f"after {age} steps, {source}, {shape[0]} batches of {shape[1]}"
                memory = Arrays()
                for seed in range(repeats):
                    batches = generator.choice(sizes[source], shape, replace=False)
                    for name, value in _cosines(load, prober, batches, names, memory, seed).items():
                        by_cell[name][cell].append(value)
    for name, cells in by_cell.items():
        means = [np.mean(values) for values in cells.values()]
        yield from (figure(f"{name}: {cell}", values) for cell, values in cells.items())
        yield figure(f"{name}: all cells", means)
        yield figure(f"{name}: worst cell", min(means))


def _prober(load: Workload) -> Prober:
    config, backend = load.stage.config, backend_for(load.engine)
    loader = Loader(backend, load.stage.corpus, load.job.collate, count_targets)
    return Prober(loader, language_loss, config.schedule.sketch_dim, config.train.seed)


def _cosines(
    load: Workload,
    prober: Prober,
    batches: np.ndarray,
    names: Sequence[str],
    memory: Arrays,
    seed: int,
) -> dict[str, float]:
    """The cosine with the exact S of each estimator's S, and of the best S that a sort gives."""

    def advantage(estimator: str, memory: Arrays) -> np.ndarray:
        policy = D3.from_settings(dict(load.stage.config.schedule) | {"estimator": estimator})
        window = Window(batches, {}, memory, load.stage.config.train.lr, seed)
        estimate = policy.estimate(replace(window, measured=prober.measure(policy.needs, window)))
        memory |= estimate.memory
        return estimate.advantage

    exact = advantage("lookahead", {})
    matrices = {name: advantage(name, memory) for name in names}
    matrices["the best plain sort"] = exact.mean(axis=1)[:, None] - exact.mean(axis=1)
    return {name: cosine(matrix, exact) for name, matrix in matrices.items()}


def _projection_error(prober: Prober, batches: np.ndarray, draws: int) -> float:
    """Return the sketch's RMS error in inner products, over a dense Gaussian's."""
    with prober.session(0):
        gradients = [torch.cat(prober.gradient(batch)) for batch in prober.load(batches)]
    full = torch.nn.functional.normalize(torch.stack(gradients).cpu())
    shards, exact = prober.gradients.shards, full @ full.T
    pieces = [row.split([len(shard) for shard in shards]) for row in full]
    sketchers = (Sketcher(shards, _DIM, seed) for seed in range(draws))
    sketches = (torch.stack([s.sketch(row) for row in pieces]).float() for s in sketchers)
    error = np.mean([float((rows @ rows.T - exact).square().mean()) for rows in sketches])
    # With a Gaussian matrix, the product of unit vectors a and b has variance (1 + (a.b)^2) / k.
    return float(error * _DIM / (1 + exact.square()).mean().item()) ** 0.5
