"""The options of `d3ds find`, which the command and its ranks both parse."""

from dataclasses import dataclass
from pathlib import Path

import click

from d3ds.console import stacked


@dataclass(frozen=True)
class FindOptions:
    """Where to search, and for what."""

    path: Path
    text: str | None = None
    query: str | None = None
    duplicates: bool = False
    overrides: tuple[str, ...] = ()
    output: Path | None = None
    """The file that the launcher's rank 0 writes."""

    def __post_init__(self) -> None:
        if (self.text is not None) + (self.query is not None) + self.duplicates != 1:
            raise click.UsageError("give one of --text, --query and --duplicates")


find_options = stacked(
    click.option("--text", help="A passage. Its case and spacing do not count."),
    click.option(
        "--query", metavar="FILE", help="A benchmark, in any format that data.train takes."
    ),
    click.option(
        "--duplicates",
        is_flag=True,
        help="Each later exact copy of a document. For near-duplicates, use datatrove.",
    ),
    click.option(
        "--set",
        "overrides",
        multiple=True,
        metavar="KEY=VALUE",
        help="Override a key of the config.",
    ),
)
