"""Shows the progress of reading files: as a bar on a terminal, and as a few lines in a log."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from d3ds.console import log, one_line

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def showing_progress(label: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with the number of bytes that were read since its last call."""
    if not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO)):
        log.info("%s (%.1f MB)", label, total_bytes / 1e6)
        done, shown = 0, time.monotonic()

        def advance(count: int) -> None:
            nonlocal done, shown
            done += count
            if time.monotonic() - shown >= _SECONDS_BETWEEN_LINES:
                shown = time.monotonic()
                log.info("%s: %.0f%%", label, 100 * done / max(total_bytes, 1))

        yield advance
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

    columns = (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(escape(one_line(label)), total=total_bytes)
        yield lambda count: bar.advance(task, count)
