"""How close each estimator comes to the exact look-ahead, and a sketch to the full gradients."""

from collections import defaultdict

import numpy as np
import torch

from d3ds.backends.choose import backend_for
from d3ds.bench.figures import Figure, Options, figure
from d3ds.bench.workload import Workload, llama, workload
from d3ds.config.schedule import ScheduleConfig
from d3ds.data.order import Shuffle
from d3ds.data.samples import count_targets
from d3ds.policies.base import Arrays, Window
from d3ds.policies.diagnostics import cosine
from d3ds.policies.estimators import ESTIMATORS
from d3ds.scheduler.batches import Loader
from d3ds.scheduler.measure import measure
from d3ds.scheduler.meter import Meter
from d3ds.scheduler.probe import Probe
from d3ds.scheduler.sketcher import Sketcher
from d3ds.train.engine import language_loss

_ESTIMATORS = ("hutchinson", "secant", "adam", "fisher", "first_order", "commutator")
_TARGETS = {"hutchinson": "mean >= 0.65", "secant": "mean >= 0.85"}
_DIM = 3500


def run(options: Options, seeds: int = 5) -> list[Figure]:
    built_in = {
        "model": llama(64, 2, 128),
        "data": {"seq_len": 64},
        "train": {"batch_size": 16, "micro_batch_size": 16, "lr": 3e-3},
        "deepspeed": "zero0",
    }
    seeds, steps, windows, length = (1, 3, 1, 3) if options.quick else (seeds, 300, 4, 12)
    samples = defaultdict(list)
    for seed in range(seeds):
        with workload(options, built_in, f"train.seed={seed}") as load:
            load.train(steps, seed, policy="shuffle")
            probe = Probe(
                Loader(
                    backend_for(load.engine), load.stage.corpus, load.job.collate, count_targets
                ),
                language_loss,
            )
            memory: Arrays = {}
            for window in range(windows):
                own_seed = 1000 * (seed + 1) + window
                load.train(length, own_seed, policy="shuffle")
                shuffle = Shuffle(len(load.stage.corpus), probe.backend.batch_size, -own_seed)
                batches = shuffle.batches(0, length)
                exact = _advantage(load, probe, batches, "lookahead", {}, own_seed)
                for name in [n for n in _ESTIMATORS if n in (options.estimators or _ESTIMATORS)]:
                    found = _advantage(load, probe, batches, name, memory, own_seed)
                    samples[f"{name}: cosine with the exact look-ahead"].append(
                        cosine(found, exact)
                    )
                sort = exact.mean(axis=1)[:, None] - exact.mean(axis=1)
                samples["the best plain sort: that cosine"].append(cosine(sort, exact))
            for name, error in _projection_errors(
                probe, batches, 3 if options.quick else 200
            ).items():
                samples[f"{name}: error of inner products over a dense Gaussian's"].append(error)
    return [
        figure(n, values, _TARGETS.get(n.partition(":")[0], "")) for n, values in samples.items()
    ]


def _advantage(
    load: Workload, probe: Probe, batches: np.ndarray, name: str, memory: Arrays, seed: int
) -> np.ndarray:
    settings = ScheduleConfig.parse(load.stage.config.schedule.model_dump() | {"estimator": name})
    estimator, step_size = ESTIMATORS[settings.estimator], load.stage.config.train.lr
    sketcher = Sketcher(probe.backend.shards, settings.sketch_dim, load.stage.config.train.seed)
    measured = measure(
        Meter(probe, sketcher, settings, list(batches), step_size, seed), estimator.needs
    )
    estimate = estimator.estimate(Window(batches, measured, memory, step_size, seed), settings)
    memory |= estimate.memory
    return estimate.advantage


def _projection_errors(probe: Probe, batches: np.ndarray, draws: int) -> dict[str, float]:
    """RMS errors on the batches' real gradients, scaled to length 1, over many projections."""
    with probe.session(0):
        gradients = [
            torch.cat(probe.gradient(batch)).float() for batch in probe.load_all(list(batches))
        ]
    full = torch.nn.functional.normalize(torch.stack(gradients).cpu())
    shards, generator = probe.backend.shards, torch.Generator().manual_seed(0)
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
