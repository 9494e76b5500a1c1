"""The runs of a comparison. Each is an ordinary run, in a folder of its own."""

import copy
import gc
import json
import re
import shutil
from dataclasses import dataclass
from functools import partial
from typing import Any

from d3ds.backends.ranks import on_all_ranks, on_rank_zero, world_size
from d3ds.compare.request import Request
from d3ds.config.run import RunConfig
from d3ds.console import log
from d3ds.errors import D3dsError
from d3ds.run.comparison import COMPARISON
from d3ds.train.folder import RunFolder
from d3ds.train.job import Job
from d3ds.train.naming import run_mark
from d3ds.train.stopping import StopRequest


@dataclass(frozen=True)
class Trial:
    label: str
    config: RunConfig

    def summary(self) -> dict[str, Any] | None:
        path = self.config.output / "summary.json"
        return json.loads(path.read_text()) if path.exists() else None


class Trials:
    def __init__(self, request: Request, ranks: int) -> None:
        entries = request.entries()
        self.baseline, base = next(iter(entries.items()))
        job = Job(RunConfig.parse(base), ranks)
        if not any(job.valid.values()):
            raise D3dsError(f"{request.config}: data.valid: a comparison needs validation data")
        first = job.config.train.seed if request.first_seed is None else request.first_seed
        self.seeds = list(range(first, first + request.seeds))
        self.output, self._job = job.config.output, job
        self.entries = {name: self._by_seed(name, values) for name, values in entries.items()}
        self.longer = [
            self._by_seed(
                f"{self.baseline}, {100 * share:g}% longer", _lengthened(base, job, share)
            )
            for share in request.longer_shares()
        ]

    def unfinished(self) -> list[Trial]:
        """Seed by seed, so that a drift in the machine's speed falls on all entries alike."""
        by_seed = zip(*self.entries.values(), *self.longer, strict=True)
        return [trial for trials in by_seed for trial in trials if trial.summary() is None]

    def check(self) -> None:
        for trials in [*self.entries.values(), *self.longer]:
            job = Job(trials[0].config, self._job.ranks)
            job.check()
            RunFolder(job).check()

    def _by_seed(self, name: str, values: dict[str, Any]) -> list[Trial]:
        mark = run_mark(RunConfig.parse(values), self._job, with_seed=False)
        folder = self.output / COMPARISON / (re.sub(r"[^\w.+=]+", "-", name)[:80] + f"-{mark}")
        trials = []
        for seed in self.seeds:
            own = {**values, "output": str(folder / f"seed-{seed}")}
            own["train"] = {**(values.get("train") or {}), "seed": seed}
            trials.append(Trial(f"{name}, seed {seed}", RunConfig.parse(own)))
        return trials


def _lengthened(base: dict[str, Any], job: Job, share: float) -> dict[str, Any]:
    """The same run with more steps, and its whole learning-rate schedule stretched to match."""
    values = copy.deepcopy(base)
    for stage, own in zip(job.listed, values.get("stages") or [values], strict=True):
        sizes, train = stage.drawing.sizes, stage.config.train
        full = sizes.drawn_before(stage.steps) / stage.drawing.batch_size  # fewer under a ramp
        steps = stage.steps + max(round(full * (1 + share)) - round(full), 1)
        own["train"] = {**(own.get("train") or {}), "steps": steps, "epochs": None, "tokens": None}
        for key in ("warmup_steps", "decay_steps"):
            if getattr(train, key):
                own["train"][key] = round(getattr(train, key) * steps / stage.steps)
    return values


def train_all(request: Request, stop: StopRequest) -> Trials:
    """Every rank calls this. All the runs share one launch."""
    from d3ds.train.loop import train

    trials = on_all_ranks(lambda: Trials(request, world_size()))
    todo = on_rank_zero(trials.unfinished)
    for number, trial in enumerate(todo, 1):
        log.info("run %d of %d: %s", number, len(todo), trial.label)
        try:
            train(trial.config, stop)
        except D3dsError as error:
            raise D3dsError(f"{trial.label}: {error}") from error
        on_rank_zero(
            partial(shutil.rmtree, trial.config.output / "checkpoints", ignore_errors=True)
        )
        gc.collect()  # the engine is held in reference cycles
    return trials
