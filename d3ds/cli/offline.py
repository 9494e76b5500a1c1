"""`d3ds score`, `d3ds select` and `d3ds mix`."""

import json
import tempfile
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from d3ds.cli.paths import LocalPath, OutputFile
from d3ds.cli.train import config_options
from d3ds.config.loading import load_config, load_to_train
from d3ds.config.run import RunConfig
from d3ds.console import log

if TYPE_CHECKING:
    from d3ds.job.job import Job

_TEXT_METHODS = ("length", "compression", "dsir")
_MODEL_METHODS = ("loss", "influence", "datamodel")
_output = click.option("--output", required=True, type=OutputFile())
_limit = click.option(
    "--limit", type=click.IntRange(min=1), help="Score only this many random samples."
)
_batched = click.option(
    "--batched",
    is_flag=True,
    help="influence and datamodel: sketch a whole micro-batch in each pass, on each rank.",
)
_method = click.Choice([*_TEXT_METHODS, *_MODEL_METHODS])
# `order` may name the very files that these commands are about to write, so it is left out.
_WITHOUT_ORDER = ("order={}",)


@click.command()
@config_options
@click.option("--method", required=True, type=_method)
@_output
@_limit
@_batched
def score(config: Path, ranks: int | None, overrides: tuple[str, ...], **options: Any) -> None:
    """Write a score for each sample of CONFIG, for order.score or `d3ds select`.

    loss, influence and datamodel use the config's model. dsir and the last two need data.target.
    """
    _check_batched(options["batched"], options["method"])
    loaded, job = _load(config, ranks, (*overrides, *_WITHOUT_ORDER), options["output"])
    _score(loaded, job, **options)
    log.info("the scores are in %s", options["output"])


@click.command()
@config_options
@click.option("--scores", type=LocalPath(), help="A file of scores.")
@click.option("--score-field", metavar="FIELD", help="Or the field of the records that holds them.")
@click.option("--method", type=_method, help="Or score now. dsir then samples by importance.")
@click.option(
    "--top", type=click.FloatRange(min=0, min_open=True), help="How many to keep; below 1, a share."
)
@click.option("--threshold", type=float, help="Or keep those that score at least this.")
@click.option(
    "--lowest", is_flag=True, help="Keep the lowest scores, or those up to the threshold."
)
@_output
@_limit
@_batched
def select(
    config: Path,
    ranks: int | None,
    overrides: tuple[str, ...],
    scores: Path | None,
    score_field: str | None,
    method: str | None,
    top: float | None,
    threshold: float | None,
    lowest: bool,
    output: Path,
    limit: int | None,
    batched: bool,
) -> None:
    """Choose samples of CONFIG by score, for order.subset. Prints the counts by source as JSON."""
    if [scores, score_field, method].count(None) != 2 or (top is None) == (threshold is None):
        raise click.UsageError(
            "give one of --scores, --score-field and --method, and --top or --threshold"
        )
    _check_batched(batched, method)
    named = [f"order.score_field={json.dumps(score_field)}"] if score_field else []
    loaded, job = _load(config, ranks, (*overrides, *_WITHOUT_ORDER, *named), output, scores)

    from d3ds.config.order import OrderConfig
    from d3ds.data.samples.scores import scores_for, write_per_sample
    from d3ds.data.tokens.cache import Cache
    from d3ds.offline import select as choosing
    from d3ds.offline.pool import pool_of

    sign = -1 if lowest else 1
    pool = pool_of(job)
    parts = pool.parts
    with tempfile.TemporaryDirectory() as scratch:
        if method is not None:
            _score(loaded, job, method, scores := Path(scratch, "scores.npz"), limit, batched)
        source = OrderConfig(score=str(scores) if scores else None, score_field=score_field)
        values = scores_for(parts, source, job.tokenizer, Cache(job.config.data.cache))
    seed = job.config.train.seed if method == "dsir" and top is not None else None
    kept = choosing.select(sign * values, top, threshold and sign * threshold, seed)
    write_per_sample(output, "selection", parts, kept)
    by_part = pool.by_part(kept)
    counts = {
        p.name: {"kept": int(k.sum()), "of": len(k)} for p, k in zip(parts, by_part, strict=True)
    }
    click.echo(json.dumps(counts))


@click.group()
def mix() -> None:
    """Write weights for mix.weights: from a steered run, or by training proxies, which resumes."""


@mix.command()
@click.argument("run", type=LocalPath())
@click.option("--stage", help="Of a run with stages.")
@click.option("--mean", is_flag=True, help="The mean over the steered steps, and not the last.")
@_output
def steered(run: Path, stage: str | None, mean: bool, output: Path) -> None:
    """Write the weights that mix.steer has reached in RUN."""
    import numpy as np

    from d3ds.order.weights import write_weights
    from d3ds.run.reader import open_run

    found = {name: w[~np.isnan(w)] for name, w in open_run(run).mix_weights(stage).items()}
    weights = {name: float(w.mean() if mean else w[-1]) for name, w in found.items()}
    write_weights(output, weights, method="steer")
    click.echo(output.read_text(), nl=False)


def _mix_command(command: Callable[..., None]) -> click.Command:
    return mix.command()(config_options(_output(command)))


@_mix_command
def doremi(config: Path, ranks: int | None, overrides: tuple[str, ...], output: Path) -> None:
    """Train a reference, then a proxy whose loss moves to the sources where it lags."""
    load_to_train(config, overrides)  # the proxies go below its output
    loaded, job = _load(config, ranks, overrides, output)

    from d3ds.experimental.proxies import source_names

    source_names(job)
    _run_on_ranks(loaded, job, "d3ds.experimental.doremi", output)
    click.echo(output.read_text(), nl=False)


@_mix_command
@click.option("--runs", type=click.IntRange(min=4), default=64, show_default=True)
def regmix(
    config: Path, ranks: int | None, overrides: tuple[str, ...], output: Path, runs: int
) -> None:
    """Train proxies on random mixtures, and predict the one with the lowest loss on data.valid."""
    load_to_train(config, overrides)  # the proxies go below its output
    loaded, job = _load(config, ranks, overrides, output)

    from d3ds.experimental.regmix import check

    check(job, runs)
    _run_on_ranks(loaded, job, "d3ds.experimental.regmix", output, runs=runs)
    click.echo(output.read_text(), nl=False)


def _load(
    config: Path, ranks: int | None, overrides: tuple[str, ...], output: Path, *inputs: Path | None
) -> tuple[RunConfig, "Job"]:
    """Load the config, and refuse an `output` that would overwrite one of the inputs."""
    from d3ds.run.outputs import check_output, inputs_of

    loaded = load_config(config, overrides)  # before the slow imports
    check_output(output, chain(inputs, inputs_of(config, loaded)))

    from d3ds.job.job import Job
    from d3ds.train.launcher import choose_ranks

    return loaded, Job(loaded, choose_ranks(ranks))


def _run_on_ranks(loaded: RunConfig, job: "Job", module: str, output: Path, **options: Any) -> None:
    from d3ds.train.call import call_on_ranks

    job.check()
    call_on_ranks(job.ranks, f"{module}:run", config=loaded, output=output, **options)


def _check_batched(batched: bool, method: str | None) -> None:
    if batched and method not in ("influence", "datamodel"):
        raise click.UsageError("--batched goes with --method influence or datamodel")


def _score(
    loaded: RunConfig, job: "Job", method: str, output: Path, limit: int | None, batched: bool
) -> None:
    from d3ds.errors import D3dsError
    from d3ds.offline.pool import chosen_ids, pool_of, target_of, write_scores
    from d3ds.offline.text_scores import text_scores

    if method in _MODEL_METHODS:
        if job.config.model.name is None and job.start is None:
            raise D3dsError(
                f"the method '{method}' needs trained weights: model.name or model.checkpoint"
            )
        if method != "loss":
            target_of(job, method)
        _run_on_ranks(
            loaded,
            job,
            "d3ds.offline.model_scores",
            output,
            method=method,
            limit=limit,
            batched=batched,
        )
        return
    pool = pool_of(job)
    ids = chosen_ids(pool, limit, job.config.train.seed)
    write_scores(output, pool, ids, text_scores(job, pool, ids, method))
