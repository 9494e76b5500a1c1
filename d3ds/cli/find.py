"""`d3ds find`."""

from typing import Any

import click

from d3ds.cli.incident import print_entries
from d3ds.cli.paths import LocalPath
from d3ds.find.request import FindOptions, find_options


@click.command()
@click.argument("path", metavar="RUN|CONFIG", type=LocalPath())
@find_options
def find(**given: Any) -> None:
    """Print the documents of the training data that hold a text, overlap a benchmark, or repeat.

    For a run, a match comes with the steps that trained it. Into a pipe or a file, each is one line
    of JSON, and that file is a valid data.exclude.
    """
    options = FindOptions(**given)

    from d3ds.find.search import search

    print_entries(search(options))
