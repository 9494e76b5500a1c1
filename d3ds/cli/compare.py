"""`d3ds compare`."""

from dataclasses import fields
from typing import Any

import click

from d3ds.cli.train import config_options
from d3ds.compare.request import CompareOptions, request_options
from d3ds.config.run import RunConfig
from d3ds.console import log
from d3ds.evaluation.request import Scoring, scoring_options


@click.command()
@config_options
@request_options
@scoring_options
def compare(ranks: int | None, **options: Any) -> None:
    """Train CONFIG under each policy on paired seeds, and say which helps. It resumes.

    With --task, each run's model is also scored, as by `d3ds eval`.
    """
    from d3ds.job.loading import warn_about

    scoring = Scoring(**{field.name: options.pop(field.name) for field in fields(Scoring)})
    request = CompareOptions(**options)
    # Before the slow imports, so that a typo fails at once.
    warn_about(*map(RunConfig.parse, request.entries().values()))
    scoring.check()

    from d3ds.compare.report import describe, write_report
    from d3ds.compare.scores import score_runs
    from d3ds.compare.trials import Trials
    from d3ds.run.folder import REPORT
    from d3ds.train.launcher import choose_ranks, exit_unless_done, launch

    ranks = choose_ranks(ranks)
    trials = Trials(request, ranks)
    if trials.unfinished():
        trials.check()
        code = launch("d3ds.compare", request.arguments(), ranks)
        trials = Trials(request, ranks)  # with the rate that has been tuned since
        exit_unless_done(code, not trials.unfinished())
    if scoring.tasks:
        score_runs(trials.entries, scoring)
    click.echo(describe(write_report(trials)))
    log.info("the report is %s", trials.output / REPORT)
