"""`d3ds eval`."""

import json
from typing import Any

import click

from d3ds.evaluation.request import Scoring, scoring_options


@click.command("eval")
@click.argument("model")
@scoring_options
@click.option(
    "--base",
    metavar="NAME",
    help="For another trainer's ZeRO checkpoint: a hub name or folder with its config.json.",
)
@click.option("--tokenizer", metavar="NAME", help="[default: the model's]")
def evaluate(model: str, base: str | None, tokenizer: str | None, **options: Any) -> None:
    """Score MODEL: a run, a ZeRO checkpoint, or a transformers folder or hub name. Prints JSON.

    A run keeps its scores, and its report shows them.
    """
    scoring = Scoring(**options)
    if not scoring.tasks:
        raise click.UsageError("name a task, as in --task perplexity=valid.jsonl")
    scoring.check()

    from d3ds.evaluation import evaluate as evaluating
    from d3ds.evaluation.scored_model import ScoredModel
    from d3ds.report.page import refresh_report

    scored = ScoredModel.find(model, base, tokenizer)
    scores = {found.task: found.scores for found in evaluating.evaluate(scored, scoring)}
    click.echo(json.dumps(scores, indent=2))
    if scored.run is not None:
        refresh_report(scored.run)
