"""`d3ds blame`."""

from pathlib import Path

import click

from d3ds.cli.incident import print_entries
from d3ds.cli.paths import LocalPath


@click.command()
@click.argument("run", type=LocalPath())
@click.option(
    "--query",
    required=True,
    metavar="PATH",
    help="A few texts or conversations, in any format that data.train takes.",
)
@click.option("--top", type=click.IntRange(min=1), default=10, show_default=True)
@click.option("--raised", is_flag=True, help="Those that most raised the loss instead.")
def blame(run: Path, query: str, top: int, raised: bool) -> None:
    """Print the documents of RUN that most lowered the loss on the query. It needs schedule.watch.

    Into a pipe or a file, each is one line of JSON, and that file is a valid data.exclude.
    """
    from d3ds.blame import ranking
    from d3ds.data.readers.sources import find_shards

    find_shards(query)  # a typo fails before the model is loaded
    print_entries(ranking.blame(run, query, top, raised))
