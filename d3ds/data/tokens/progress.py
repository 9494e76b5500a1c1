"""How far the reading of files has come: a bar on a terminal, a line now and then in a log."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from d3ds.console import log, one_line

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def showing_progress(label: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the number of bytes read since its last call."""
    if not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO)):
        log.info("%s (%.1f MB)", label, total_bytes / 1e6)
        yield _Lines(label, total_bytes).advance
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

    columns = (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(escape(one_line(label)), total=total_bytes)
        yield lambda count: bar.advance(task, count)


class _Lines:
    """Progress for a log file, where a bar cannot be redrawn."""

    def __init__(self, label: str, total: int) -> None:
        self._label, self._total, self._done = label, max(total, 1), 0
        self._shown = time.monotonic()

    def advance(self, count: int) -> None:
        self._done += count
        if time.monotonic() - self._shown >= _SECONDS_BETWEEN_LINES:
            self._shown = time.monotonic()
            log.info("%s: %.0f%%", self._label, 100 * self._done / self._total)
