"""`d3ds rewind`."""

from pathlib import Path

import click

from d3ds.cli.paths import LocalPath
from d3ds.console import log


@click.command()
@click.argument("run", type=LocalPath())
@click.option("--step", type=click.IntRange(min=0), required=True, help="The last step to keep.")
def rewind(run: Path, step: int) -> None:
    """Take RUN back to its newest checkpoint not after a step. What came after is set aside."""
    from d3ds.run import rewind

    reached, aside = rewind.rewind(run, step)
    rest = f"what came after is in {aside}" if aside else "nothing came after"
    log.info("%s is at step %d; %s", run, reached, rest)
