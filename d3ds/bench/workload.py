"""A model and data for the benchmarks that train, and a bare loop around them."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from glob import escape
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.backends.ranks import on_all_ranks, on_rank_zero, world_size
from d3ds.bench.figures import Options
from d3ds.config.loading import apply_override, read_values
from d3ds.config.run import RunConfig
from d3ds.data.demo_text import write_demo_text
from d3ds.data.samples.sample import count_targets
from d3ds.data.tokens.cache import default_folder
from d3ds.integrations.attach import attach
from d3ds.integrations.scheduler import Scheduler
from d3ds.job.job import Job
from d3ds.model.loss import language_loss
from d3ds.plan.schedule import ScheduleWarning
from d3ds.train.engine import build_engine

PRETRAINED = {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"}


def llama(width: int, layers: int, inner: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "intermediate_size": inner}
    return {"architecture": "llama", "settings": {**sizes, "num_attention_heads": 4}}


def _demo_text() -> Path:
    return default_folder() / "demo-text"


def demo_target() -> str:
    """Return a `data.target` for the built-in text."""
    return f"{escape(str(_demo_text()))}/arithmetic.valid.jsonl"


def write_chats(folder: Path) -> str:
    """Write synthetic questions and answers, whose lengths are skewed as real ones are."""
    lengths = np.random.default_rng(0).lognormal([3, 5], 0.7, (2000, 2)).astype(int) + 1
    lines = (json.dumps({"question": "q" * q, "answer": "a" * a}) + "\n" for q, a in lengths)
    (path := folder / "made_up.jsonl").write_text("".join(lines))
    return str(path)


class Workload:
    def __init__(self, job: Job) -> None:
        self.job, self.stage = job, job.listed[0]
        self.engine = build_engine(job)
        self.parameters = sum(p.numel() for p in job.skeleton.parameters() if p.requires_grad)
        self.label = f"{self.parameters:,} parameters, {world_size()} rank(s)"

    def attach(self, steps: int, seed: int = 0, dataset: Any = None, **keywords: Any) -> Scheduler:
        settings = self.stage.config.schedule.model_dump(exclude_defaults=True) | keywords
        warnings.simplefilter("ignore", ScheduleWarning)  # one config serves several policies
        return attach(
            self.engine,
            dataset or self.stage.corpus,
            steps=steps,
            seed=seed,
            collate_fn=self.job.collate,
            loss_fn=language_loss,
            count_fn=count_targets,
            **settings,
        )

    def train(self, steps: int, seed: int = 0, **keywords: Any) -> Scheduler:
        """As the trainer does, but without its metrics and checkpoints."""
        scheduler = self.attach(steps, seed, **keywords)
        with scheduler._planner.runner.stopwatch("all"):
            for batch in scheduler:
                loss = language_loss(self.engine, batch) * scheduler.loss_weight
                self.engine.backward(loss)
                self.engine.step()
                float(loss.detach())
        return scheduler

    def next_step(self, scheduler: Scheduler, steps: Iterator[list[Any]]) -> None:
        """Train one step of `scheduler.by_step()`, so that several schedulers can take turns."""
        for batch, weight in zip(next(steps), scheduler.loss_weights, strict=True):
            self.engine.backward(language_loss(self.engine, batch) * weight)
            self.engine.step()
        scheduler.record_step()


def config_of(options: Options, built_in: dict[str, Any], *overrides: str) -> RunConfig:
    """Return the user's config, or else the benchmark's own on the demo's text."""
    text = _demo_text()
    on_rank_zero(partial(write_demo_text, text))
    values = {"output": "unused", **built_in}
    values["data"] = {"train": f"{escape(str(text))}/*.train.jsonl", **values["data"]}
    values["train"] = {"steps": 1, **values["train"]}
    if options.config is not None:
        values = read_values(Path(options.config), ())
    for override in (*options.overrides, *overrides):
        apply_override(values, override)
    return RunConfig.parse(values)


@contextmanager
def workload(options: Options, built_in: dict[str, Any], *overrides: str) -> Iterator[Workload]:
    config = config_of(options, built_in, *overrides)
    load = Workload(on_all_ranks(lambda: Job(config, world_size())))
    try:
        yield load
    finally:
        load.engine.destroy()
