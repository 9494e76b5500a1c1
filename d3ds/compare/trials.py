"""The runs of a comparison. Each is an ordinary run, in a folder of its own."""

import copy
import gc
import json
import math
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

from d3ds.backends.ranks import on_all_ranks, on_rank_zero, world_size
from d3ds.compare.request import CompareOptions
from d3ds.compare.tuning import MOST_RATES, SEEDS_FROM_FIRST, at_rate, next_rate
from d3ds.config.run import RunConfig
from d3ds.console import log
from d3ds.errors import D3dsError, DivergedError
from d3ds.files import write_atomically
from d3ds.job.job import Job
from d3ds.job.naming import run_mark
from d3ds.job.resume import Resume
from d3ds.run.comparison import COMPARISON
from d3ds.train.opening import answers_of_rank_zero
from d3ds.train.stopping import StopRequest

_DIVERGED = "diverged.txt"


@dataclass(frozen=True)
class Trial:
    label: str
    config: RunConfig

    def summary(self) -> dict[str, Any] | None:
        path = self.config.output / "summary.json"
        return json.loads(path.read_text()) if path.exists() else None

    def tuning_loss(self) -> float | None:
        """None until it has ended, one way or the other."""
        if (self.config.output / _DIVERGED).exists():
            return math.inf
        return (self.summary() or {}).get("valid_loss")


class Trials:
    """All the runs. While the rate is being tuned, only those of the next rate are `unfinished`."""

    def __init__(self, request: CompareOptions, ranks: int) -> None:
        entries = request.entries()
        self.baseline, base = next(iter(entries.items()))
        job = Job(RunConfig.parse(base), ranks)
        if not any(job.valid.values()):
            raise D3dsError(f"{request.config}: data.valid: a comparison needs validation data")
        first = job.config.train.seed if request.first_seed is None else request.first_seed
        self.seeds = list(range(first, first + request.seeds))
        self.output, self._job = job.config.output, job
        self.loss_by_rate: dict[float, float] = {}
        self.tuning = self._tune(request) if request.tune_lr else []
        if self.loss_by_rate and not self.tuning:
            entries = self._entries_at(request, self.tuned_rate())
            base = entries[self.baseline]
        self.entries = {name: self._by_seed(name, values) for name, values in entries.items()}
        self.longer = [
            self._by_seed(
                f"{self.baseline}, {100 * share:g}% longer", _lengthened(base, job, share)
            )
            for share in request.longer_shares()
        ]

    def tuned_rate(self) -> float:
        return min(self.loss_by_rate, key=self.loss_by_rate.__getitem__)

    def unfinished(self) -> list[Trial]:
        """Seed by seed, so that a drift in the machine's speed falls on all entries alike."""
        if self.tuning:
            return self.tuning
        by_seed = zip(*self.entries.values(), *self.longer, strict=True)
        return [trial for trials in by_seed for trial in trials if trial.summary() is None]

    def check(self) -> None:
        for trials in [*self.entries.values(), *self.longer]:
            job = Job(trials[0].config, self._job.ranks)
            job.check()
            Resume(job).check()

    def _tune(self, request: CompareOptions) -> list[Trial]:
        """Read the losses of the rates that have been tried. Returns the runs to try next."""
        first, seeds = self._job.config.train.lr, [self.seeds[0] + n for n in SEEDS_FROM_FIRST]
        if "train.lr=" in self.baseline:
            raise D3dsError("--tune-lr: give the baseline's rate as train.lr, not in --policies")
        while (rate := next_rate(first, self.loss_by_rate)) is not None:
            if len(self.loss_by_rate) == MOST_RATES:
                raise D3dsError(
                    f"--tune-lr: {MOST_RATES} rates from {first:g} on have shown no best one. "
                    f"Start from train.lr={rate:g}"
                )
            values = self._entries_at(request, rate)[self.baseline]
            trials = self._by_seed(f"{self.baseline}, rate {rate:g}", values, seeds)
            if todo := [trial for trial in trials if trial.tuning_loss() is None]:
                return todo
            self.loss_by_rate[rate] = fmean(trial.tuning_loss() or 0 for trial in trials)
        return []

    def _entries_at(self, request: CompareOptions, rate: float) -> dict[str, dict[str, Any]]:
        overrides = (*request.overrides, *at_rate(self._job.config, rate))
        return replace(request, overrides=overrides).entries()

    def _by_seed(self, name: str, values: dict[str, Any], seeds: Sequence[int] = ()) -> list[Trial]:
        mark = run_mark(RunConfig.parse(values), self._job, with_seed=False)
        folder = self.output / COMPARISON / (re.sub(r"[^\w.+=]+", "-", name)[:80] + f"-{mark}")
        trials = []
        for seed in seeds or self.seeds:
            own = {**values, "output": str(folder / f"seed-{seed}")}
            own["train"] = {**(values.get("train") or {}), "seed": seed}
            trials.append(Trial(f"{name}, seed {seed}", RunConfig.parse(own)))
        return trials


def _lengthened(base: dict[str, Any], job: Job, share: float) -> dict[str, Any]:
    """Return the same run with more steps, and its learning-rate schedule stretched to match."""
    values = copy.deepcopy(base)
    for stage, own in zip(job.listed, values.get("stages") or [values], strict=True):
        train = stage.config.train
        full = stage.order.segments.samples(0, stage.steps) / train.batch_size  # fewer under a ramp
        steps = stage.steps + max(round(full * (1 + share)) - round(full), 1)
        own["train"] = {**(own.get("train") or {}), "steps": steps, "epochs": None, "tokens": None}
        for key in ("warmup_steps", "decay_steps"):
            if getattr(train, key):
                own["train"][key] = round(getattr(train, key) * steps / stage.steps)
    return values


def train_all(request: CompareOptions, stop: StopRequest) -> Trials:
    """Every rank calls this. All the runs share one launch."""
    while True:
        with answers_of_rank_zero(RunConfig.parse(next(iter(request.entries().values())))):
            trials = on_all_ranks(lambda: Trials(request, world_size()))
        todo, is_tuning = on_rank_zero(partial(_next_runs, trials))
        for number, trial in enumerate(todo, 1):
            log.info("run %d of %d: %s", number, len(todo), trial.label)
            _train(trial, stop, may_diverge=is_tuning)
        if not is_tuning:
            return trials


def _next_runs(trials: Trials) -> tuple[list[Trial], bool]:
    return trials.unfinished(), bool(trials.tuning)


def _train(trial: Trial, stop: StopRequest, may_diverge: bool) -> None:
    from d3ds.train.loop import train

    try:
        train(trial.config, stop)
    except D3dsError as error:
        if not (may_diverge and isinstance(error, DivergedError)):
            raise D3dsError(f"{trial.label}: {error}") from error
        log.info("%s has diverged", trial.label)
        on_rank_zero(partial(write_atomically, trial.config.output / _DIVERGED, f"{error}\n"))
    on_rank_zero(partial(shutil.rmtree, trial.config.output / "checkpoints", ignore_errors=True))
    gc.collect()  # the engine is held in reference cycles
