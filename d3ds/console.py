"""Messages for people. They go to standard error, which leaves standard output to data."""

import io
import logging
import sys
from collections.abc import Iterable, Sequence

log = logging.getLogger("d3ds")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        return prefix + super().format(record)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a live progress bar replaces sys.stderr.
        print(self.format(record), file=sys.stderr, flush=True)


def show_logs(level: int = logging.INFO) -> None:
    """Print d3ds's log. Only programs call this; as a library, d3ds leaves logging alone."""
    handler = _Handler()
    handler.setFormatter(_Formatter())
    log.handlers = [handler]
    log.setLevel(level)
    log.propagate = False


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Plain text. The first column is set to the left, and the others to the right."""
    from rich.console import Console
    from rich.table import Table

    grid = Table(titles[0], box=None, pad_edge=False)
    for title in titles[1:]:
        grid.add_column(title, justify="right")
    for row in rows:
        grid.add_row(*row)
    text = io.StringIO()
    Console(file=text, width=250, markup=False, emoji=False, color_system=None).print(grid)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
