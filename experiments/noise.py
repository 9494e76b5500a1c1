"""How much of a model's real gradient noise does balancing cancel?

python experiments/noise.py CONFIG [--set KEY=VALUE]...

It takes 30 steps to give Adam a state, and sketches the gradient of each sequence of one window.
An order's noise is the mean square of the decayed sum of its batches' centred gradients.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch

from d3ds.backends.shards import ParamShard
from d3ds.config.loading import load_config
from d3ds.console import table
from d3ds.data.samples.sample import collate
from d3ds.data.samples.targets import read_targets
from d3ds.job.job import Job
from d3ds.measure.sketcher import Sketcher
from d3ds.model.build import build_model
from d3ds.order.shuffle import shuffled_batches
from d3ds.policies import balance
from d3ds.window import Window

WARM_STEPS, DIM = 30, 3500
SETTINGS = balance.Balance()


def drawn(stage, steps):
    """Return the first batches of a plain shuffle of the stage's samples."""
    train = stage.config.train
    return shuffled_batches(len(stage.corpus), train.batch_size, steps, train.seed)


def measure(job: Job, window: np.ndarray) -> np.ndarray:
    """Two independent sketches of each sequence's preconditioned gradient."""
    stage, model = job.listed[0], build_model(job.config.model, job.architecture).eval()
    named = dict(model.named_parameters())
    adam = torch.optim.Adam(named.values(), stage.config.train.lr / 10, betas=(0.9, 0.95))

    def backward(ids: np.ndarray) -> None:
        batch = collate([stage.corpus[i] for i in ids], job.tokenizer.pad_id)
        logits = model(batch["input_ids"], use_cache=False).logits[:, :-1].flatten(0, 1)
        adam.zero_grad()
        torch.nn.functional.cross_entropy(logits, batch["labels"][:, 1:].ravel()).backward()

    for ids in drawn(stage, stage.steps + WARM_STEPS)[stage.steps :]:
        backward(ids)
        adam.step()
    moments = [adam.state[p]["exp_avg_sq"].ravel() for p in named.values()]
    roots = [(v + 0.01 * torch.cat(moments).mean()) ** -0.25 for v in moments]
    shards = [ParamShard(name, p, 0, p.numel()) for name, p in named.items()]
    sketchers, sketches = [Sketcher(shards, DIM, seed) for seed in (0, 1)], []
    for sample in window.ravel():
        backward([sample])
        scaled = [p.grad.ravel().mul_(root) for p, root in zip(named.values(), roots, strict=True)]
        sketches.append([sketcher.sketch(scaled).numpy() for sketcher in sketchers])
    return np.array(sketches).swapaxes(0, 1)


def noise(centred: np.ndarray, batches: np.ndarray) -> float:
    residual, total = 0, 0.0
    for batch in batches:
        residual = SETTINGS.decay * residual + centred[batch].sum(axis=0)
        total += residual @ residual
    return total


def main(job: Job) -> None:
    stage = job.listed[0]
    window = drawn(stage, stage.steps)
    read = partial(read_targets, stage.corpus)
    to_plan, to_judge = measure(job, window)
    to_judge -= to_judge.mean(axis=0)
    measured = Window(
        window, {"group_gradient": to_plan.reshape(*window.shape, -1)}, {}, 0, 0, read
    )
    orders = {
        "tokens": SETTINGS.plan(measured).grouping,
        "gradients of sequences": balance.Balance(features="gradients").plan(measured).grouping,
    }
    shuffles = (
        np.random.default_rng(n).permutation(window.size).reshape(window.shape) for n in range(20)
    )
    shuffled = np.mean([noise(to_judge, batches) for batches in shuffles])
    rows = [
        [name, f"{1 - noise(to_judge, order) / shuffled:.0%}"] for name, order in orders.items()
    ]
    print(table(["balanced by", "noise cancelled"], rows))
    tokens = read(window.ravel())[0].reshape(window.size, -1)
    _, repeats = np.unique(tokens[:, :-1] << 32 | tokens[:, 1:], return_counts=True)
    energies = np.sort(np.square(to_judge).sum(axis=1))
    worst = energies[-window.size // 20 :].sum() / energies.sum()
    spectrum = np.linalg.svd(to_judge, compute_uv=False) ** 2
    print(
        f"targets whose pair occurs once in the window: {(repeats == 1).sum() / repeats.sum():.0%}"
    )
    print(f"noise in the worst 5% of sequences: {worst:.0%}")
    print(f"noise in the 10 strongest directions: {spectrum[:10].sum() / spectrum.sum():.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--set", action="append", default=[])
    arguments = parser.parse_args()
    main(Job(load_config(arguments.config, arguments.set), ranks=1))
