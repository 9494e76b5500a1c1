"""`d3ds report`."""

from pathlib import Path

import click


@click.command()
@click.argument("run", type=click.Path(path_type=Path))
@click.option(
    "--output", type=click.Path(dir_okay=False, path_type=Path), help="[default: RUN/report.html]"
)
@click.option(
    "--window",
    "windows",
    type=click.IntRange(min=0),
    multiple=True,
    help="Also hold this window's matrix. Of a long run, the page has evenly spaced ones.",
)
def report(run: Path, output: Path | None, windows: tuple[int, ...]) -> None:
    """Write one HTML file on RUN: a run that is finished or going, a store, or a comparison."""
    from d3ds.report.page import write_report

    click.echo(write_report(run, output, windows))
