"""How close each estimator comes to the exact look-ahead, and a sketch to the full gradients."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from d3ds.backends.choose import backend_for
from d3ds.bench.figures import Figure, Options, figure
from d3ds.bench.workload import Workload, llama, workload
from d3ds.data.samples.sample import count_targets
from d3ds.loading.batches import Loader
from d3ds.measure.prober import Prober
from d3ds.measure.sketcher import Sketcher
from d3ds.order.shuffle import Shuffle
from d3ds.policies.d3 import D3
from d3ds.policies.diagnostics import cosine
from d3ds.train.engine import language_loss
from d3ds.window import Arrays, Window

_ESTIMATORS = ("secant", "hutchinson", "adam", "fisher", "first_order", "commutator")
_DIM = 3500
MODEL = {
    "model": llama(64, 2, 128),
    "data": {"seq_len": 64},
    "train": {"batch_size": 16, "micro_batch_size": 16, "lr": 3e-3},
    "deepspeed": "zero0",
}


def run(options: Options, seeds: int = 5) -> list[Figure]:
    seeds, steps, windows, length = (1, 3, 1, 3) if options.quick else (seeds, 300, 4, 12)
    samples = defaultdict(list)
    for seed in range(seeds):
        with workload(options, MODEL, f"train.seed={seed}") as load:
            load.train(steps, seed, policy="shuffle")
            probe = prober_of(load)
            memory: Arrays = {}
            for window in range(windows):
                own_seed = 1000 * (seed + 1) + window
                load.train(length, own_seed, policy="shuffle")
                shuffle = Shuffle(len(load.stage.corpus), probe.backend.batch_size, -own_seed)
                batches = shuffle.batches(0, length)
                names = [n for n in _ESTIMATORS if n in (options.estimators or _ESTIMATORS)]
                for name, found in cosines(load, probe, batches, names, memory, own_seed).items():
                    samples[f"{name}: cosine with the exact look-ahead"].append(found)
            for name, error in _projection_errors(
                probe, batches, 3 if options.quick else 200
            ).items():
                samples[f"{name}: error of inner products over a dense Gaussian's"].append(error)
    return [figure(name, values) for name, values in samples.items()]


def prober_of(load: Workload) -> Prober:
    config, backend = load.stage.config, backend_for(load.engine)
    loader = Loader(backend, load.stage.corpus, load.job.collate, count_targets)
    return Prober(loader, language_loss, config.schedule.sketch_dim, config.train.seed)


def cosines(
    load: Workload,
    probe: Prober,
    batches: np.ndarray,
    names: Sequence[str],
    memory: Arrays,
    seed: int,
) -> dict[str, float]:
    """Of each of these estimators' S with the exact one, and of the best that a sort could do."""
    exact = _advantage(load, probe, batches, "lookahead", {}, seed)
    found = {name: _advantage(load, probe, batches, name, memory, seed) for name in names}
    found["the best plain sort"] = exact.mean(axis=1)[:, None] - exact.mean(axis=1)
    return {name: cosine(advantage, exact) for name, advantage in found.items()}


def _advantage(
    load: Workload, probe: Prober, batches: np.ndarray, name: str, memory: Arrays, seed: int
) -> np.ndarray:
    policy = D3.from_settings(dict(load.stage.config.schedule) | {"estimator": name})
    window = Window(batches, {}, memory, load.stage.config.train.lr, seed)
    estimate = policy.estimate(replace(window, measured=probe.measure(policy.needs, window)))
    memory |= estimate.memory
    return estimate.advantage


def _projection_errors(probe: Prober, batches: np.ndarray, draws: int) -> dict[str, float]:
    """RMS errors on the batches' real gradients, scaled to length 1, over many projections."""
    with probe.session(0):
        gradients = [torch.cat(probe.gradient(batch)) for batch in probe.load(batches)]
    full = torch.nn.functional.normalize(torch.stack(gradients).cpu())
    shards, generator = probe.gradients.shards, torch.Generator().manual_seed(0)
    pieces = [row.split([len(shard) for shard in shards]) for row in full]
    # A Gaussian matrix looks the same in any basis, so only the gradients' own span need be drawn.
    in_own_span = torch.linalg.qr(full.T).R.T
    squares: dict[str, float] = defaultdict(float)
    for draw in range(draws):
        sketcher = Sketcher(shards, _DIM, draw)
        chosen = torch.randint(full.shape[1], (_DIM,), generator=generator)
        projections = {
            "gaussian": in_own_span @ torch.randn(len(full), _DIM, generator=generator) / _DIM**0.5,
            "the block hash": torch.stack([sketcher.sketch(row) for row in pieces]).float(),
            "k random coordinates": full[:, chosen] * (full.shape[1] / _DIM) ** 0.5,
        }
        for name, rows in projections.items():
            squares[name] += float((rows @ rows.T - full @ full.T).square().mean())
    gaussian = squares.pop("gaussian")
    return {name: (total / gaussian) ** 0.5 for name, total in squares.items()}
