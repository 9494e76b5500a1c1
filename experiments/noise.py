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
from d3ds.data.samples import collate
from d3ds.data.targets import read_targets
from d3ds.measure.sketcher import Sketcher
from d3ds.policies import balance
from d3ds.train.job import Job
from d3ds.train.model import build_model
from d3ds.window import Window
from d3ds_kernels import balance as kernels

WARM_STEPS, DIM = 30, 3500
SETTINGS = balance.Balance()


def measure(job: Job, window: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two sketches of each sequence's preconditioned gradient, and each token's loss."""
    stage, model = job.listed[0], build_model(job.config.model, job.architecture).eval()
    named = dict(model.named_parameters())
    adam = torch.optim.Adam(named.values(), stage.config.train.lr / 10, betas=(0.9, 0.95))

    def backward(ids: np.ndarray) -> torch.Tensor:
        batch = collate([stage.corpus[i] for i in ids], job.tokenizer.pad_id)
        logits = model(batch["input_ids"], use_cache=False).logits[:, :-1].flatten(0, 1)
        losses = torch.nn.functional.cross_entropy(
            logits, batch["labels"][:, 1:].ravel(), reduction="none"
        )
        adam.zero_grad()
        losses.mean().backward()
        return losses.detach()

    for ids in stage.order.batches(stage.steps, stage.steps + WARM_STEPS):
        backward(ids)
        adam.step()
    moments = [adam.state[p]["exp_avg_sq"].ravel() for p in named.values()]
    roots = [(v + 0.01 * torch.cat(moments).mean()) ** -0.25 for v in moments]
    shards = [ParamShard(name, p, 0, p.numel()) for name, p in named.items()]
    sketchers, sketches, losses = [Sketcher(shards, DIM, seed) for seed in (0, 1)], [], []
    for sample in window.ravel():
        losses.append(backward([sample]))
        scaled = [p.grad.ravel().mul_(root) for p, root in zip(named.values(), roots, strict=True)]
        sketches.append([sketcher.sketch(scaled).numpy() for sketcher in sketchers])
    return np.array(sketches).swapaxes(0, 1), torch.cat(losses).numpy()


def by_surprise(
    features: balance.Features, losses: np.ndarray, shape: tuple[int, int]
) -> np.ndarray:
    """Token features, each weighted by the mean square of the model's loss on it."""
    moments = np.zeros((2, 2, kernels.BUCKETS))
    kernels.add_moments(*features, *moments)
    metric, mean = balance._metric(*moments, shape[0] * shape[1], len(losses))
    for group, buckets in enumerate(features[0]):
        counts = np.maximum(np.bincount(buckets, minlength=kernels.BUCKETS), 1)
        metric[group] *= np.bincount(buckets, losses**2, kernels.BUCKETS) / counts
    rest = (SETTINGS.candidates, SETTINGS.decay, np.uint64(0))
    return kernels.herd_sparse(*features, metric, mean, 0 * metric, *shape, *rest).reshape(shape)


def noise(centred: np.ndarray, batches: np.ndarray) -> float:
    residual, total = 0, 0.0
    for batch in batches:
        residual = SETTINGS.decay * residual + centred[batch].sum(axis=0)
        total += residual @ residual
    return total


def main(job: Job) -> None:
    stage = job.listed[0]
    window = stage.order.batches(0, stage.steps)
    read = partial(read_targets, stage.corpus)
    (to_plan, to_judge), losses = measure(job, window)
    to_judge -= to_judge.mean(axis=0)
    features = kernels.hash_features(*read(window.ravel()))
    measured = Window(
        window, {"group_gradient": to_plan.reshape(*window.shape, -1)}, {}, 0, 0, read
    )
    orders = {
        "tokens": SETTINGS.plan(measured).grouping,
        "tokens, weighted by surprise": by_surprise(features, losses, window.shape),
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
