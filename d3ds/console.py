"""Messages for people. They go to standard error, which leaves standard output to data."""

import logging
import sys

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
