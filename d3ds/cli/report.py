"""`d3ds report`."""

from pathlib import Path

import click

from d3ds.cli.paths import LocalPath


@click.command()
@click.argument("run", type=LocalPath())
@click.option("--output", type=LocalPath(dir_okay=False), help="[default: RUN/report.html]")
@click.option(
    "--window",
    "windows",
    type=click.IntRange(min=0),
    multiple=True,
    help="Also hold this window's matrix. Of a long run, the page has evenly spaced ones.",
)
def report(run: Path, output: Path | None, windows: tuple[int, ...]) -> None:
    """Write one HTML file on RUN: a run that is finished or going, a store, or a comparison.

    On a run's rewound/N, it shows the steps that were set aside, in set-aside.html.
    """
    from d3ds.report.page import write_report

    click.echo(write_report(run, output, windows))
