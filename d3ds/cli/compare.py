"""`d3ds compare`."""

from typing import Any

import click

from d3ds.cli.train import config_options, exit_unless_done
from d3ds.compare.request import Request, request_options


@click.command()
@config_options
@request_options
def compare(ranks: int | None, **options: Any) -> None:
    """Train CONFIG under each policy on paired seeds, and say which helps. It resumes."""
    request = Request(**options)
    request.entries()  # before the slow imports, so that a typo fails at once

    from d3ds.compare.report import describe, write_report
    from d3ds.compare.trials import Trials
    from d3ds.train.launcher import choose_ranks, launch

    ranks = choose_ranks(ranks)
    trials = Trials(request, ranks)
    if trials.unfinished():
        trials.check()
        code = launch("d3ds.compare", request.arguments(), ranks)
        exit_unless_done(code, not trials.unfinished())
    click.echo(describe(write_report(trials)))
