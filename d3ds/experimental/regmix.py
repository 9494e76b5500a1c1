"""RegMix: train proxies on random mixtures, and regress their loss on the weights."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from d3ds.backends.ranks import on_all_ranks, on_rank_zero
from d3ds.config.run import RunConfig
from d3ds.console import log
from d3ds.errors import D3dsError
from d3ds.experimental.proxies import proxy_config, source_names, train_proxy
from d3ds.extras import require
from d3ds.job.job import Job
from d3ds.order.weights import write_weights
from d3ds.train.opening import open_job
from d3ds.train.stopping import StopRequest

Predictor = Callable[[np.ndarray], np.ndarray]
RUNS_FOR_TREES = 200
_DRAWS, _BEST = 100_000, 128
_RIDGES = np.logspace(-4, 2, 13)


def check(job: Job, runs: int) -> list[str]:
    """Refuse a job that RegMix cannot run, and return the names of its sources."""
    if not job.config.data.valid:
        raise D3dsError("data.valid: regmix needs the validation data whose loss it is to lower")
    if runs >= RUNS_FOR_TREES:
        require("lightgbm", f"regmix with {RUNS_FOR_TREES} runs or more")
    return source_names(job)


def run(config: RunConfig, stop: StopRequest, output: Path, runs: int) -> None:
    job = open_job(config)
    names, prior = on_all_ranks(lambda: check(job, runs)), np.array(job.listed[0].draws())
    tried, summaries = mixtures(prior, runs, config.train.seed), []
    for number, weights in enumerate(tried.tolist()):
        log.info("proxy %d of %d", number + 1, runs)
        mixture = dict(zip(names, weights, strict=True))
        proxy = proxy_config(config, job, f"regmix-{number}", mixture)
        summaries.append(train_proxy(proxy, stop))
        on_rank_zero(partial(shutil.rmtree, proxy.output / "checkpoints", ignore_errors=True))

    def write() -> None:
        best = best_mixture(
            prior, tried, np.array([summary["valid_loss"] for summary in summaries])
        )
        seconds = sum(summary["train_seconds"] for summary in summaries)
        write_weights(
            output,
            dict(zip(names, best, strict=True)),
            method="regmix",
            proxy_seconds=seconds,
        )

    on_rank_zero(write)


def mixtures(prior: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Draw Dirichlet mixtures around the root of `prior`. A larger `count` extends the list."""
    strengths = np.random.RandomState([seed, 0]).uniform(0.1, 5, (count, 1))
    shapes = strengths * np.sqrt(prior) / np.sqrt(prior).sum()
    draws = np.random.RandomState([seed, 1]).standard_gamma(shapes) + 1e-300
    return np.asarray(draws / draws.sum(axis=1, keepdims=True))


def best_mixture(prior: np.ndarray, tried: np.ndarray, losses: np.ndarray) -> list[float]:
    """Fit the losses, and average the random mixtures with the lowest predicted loss."""
    predict = (_trees if len(tried) >= RUNS_FOR_TREES else _ridge)(tried, losses)
    candidates = mixtures(prior, _DRAWS, seed=2**32 - 1)
    return list(candidates[np.argsort(predict(candidates))[:_BEST]].mean(axis=0))


def _ridge(tried: np.ndarray, losses: np.ndarray) -> Predictor:
    """Fit ridge regression on the weights and their logs. A linear fit would pick one source."""

    def features(weights: np.ndarray) -> np.ndarray:
        return np.hstack([weights, np.log(weights + 0.01) / 4, np.full((len(weights), 1), 100)])

    known = features(tried)

    def fitter(ridge: float) -> np.ndarray:
        return np.linalg.solve(known.T @ known + ridge * np.eye(known.shape[1]), known.T)

    def leave_one_out_error(ridge: float) -> float:
        hat = known @ fitter(ridge)
        return float(np.square((losses - hat @ losses) / (1 - hat.diagonal())).sum())

    coefficients = fitter(min(_RIDGES, key=leave_one_out_error)) @ losses
    return lambda weights: features(weights) @ coefficients


def _trees(tried: np.ndarray, losses: np.ndarray) -> Predictor:
    import lightgbm

    settings = {"learning_rate": 0.01, "deterministic": True, "num_threads": 1, "verbosity": -1}
    booster = lightgbm.train(settings, lightgbm.Dataset(tried, losses), 1000)
    return lambda weights: np.asarray(booster.predict(weights))
