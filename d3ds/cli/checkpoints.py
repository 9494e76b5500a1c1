"""`d3ds rewind` and `d3ds branch`."""

import json
import sys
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


@click.command()
@click.argument("run", type=LocalPath())
@click.option("--step", type=click.IntRange(min=0), required=True, help="The last step to share.")
@click.option("--output", type=LocalPath(), required=True, help="The new run's folder.")
def branch(run: Path, step: int, output: Path) -> None:
    """Make a run of its own, at RUN's newest checkpoint not after a step. RUN may be training."""
    from d3ds.run.branch import branch

    reached = branch(run, step, output)
    log.info(
        "%s is at step %d of %s. Go on with `d3ds train %s`, and --amend for other data",
        *(output, reached, run, output / "config.yaml"),
    )
    if not sys.stdout.isatty():
        click.echo(json.dumps({"output": str(output), "parent": str(run), "step": reached}))
