"""Messages for people. They go to standard error, which leaves standard output to data."""

import logging
import os
import sys
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import zip_longest
from typing import Any, TextIO

from d3ds.safe_text import printable, safe_message

log = logging.getLogger("d3ds")

_WARNED_VARIABLE = "D3DS_WARNED"
_MOST_PASSED_ON = 5000  # a variable holds 128 kB


def one_line(text: str) -> str:
    """Escape `text` for a table's cell or a progress bar's label."""
    if text.isascii() and text.isprintable():
        return text
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


class PrintableStream:
    """Wraps a text stream, and escapes the control characters in all that is written to it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(printable(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _SafeRecord(logging.LogRecord):
    def getMessage(self) -> str:
        return safe_message(super().getMessage())


def _make_safe(record: logging.LogRecord) -> bool:
    record.msg, record.args = safe_message(record.getMessage()), None
    return True


log.addFilter(_make_safe)  # also where a user's own handlers show it
_format_warning = warnings.formatwarning


class _Handler(logging.Handler):
    """Writes to standard error, and drops warnings that this process or its parent has given."""

    def __init__(self) -> None:
        super().__init__()
        self.warned = set(os.environ.get(_WARNED_VARIABLE, "").split())

    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        text = level + self.format(record)
        if record.levelno == logging.WARNING:
            if (digest := f"{zlib.crc32(text.encode()):x}") in self.warned:
                return
            self.warned.add(digest)
        # Looked up each time, because a live progress bar replaces sys.stderr.
        print(text, file=sys.stderr, flush=True)


def show_logs(level: int = logging.INFO) -> None:
    """Print d3ds's log, and make the logs and warnings of other libraries safe to show.

    Only programs call this; as a library, d3ds leaves logging alone.
    """
    logging.setLogRecordFactory(_SafeRecord)
    warnings.formatwarning = lambda *given, **more: safe_message(_format_warning(*given, **more))
    log.handlers = [_Handler()]
    log.setLevel(level)
    log.propagate = False


def warnings_given() -> dict[str, str]:
    """Environment variables that keep child processes from repeating this one's warnings."""
    hashes = [
        digest
        for handler in log.handlers
        if isinstance(handler, _Handler)
        for digest in handler.warned
    ]
    return {_WARNED_VARIABLE: " ".join(hashes[:_MOST_PASSED_ON])}


@contextmanager
def no_warnings() -> Iterator[None]:
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def stacked(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Combine decorators, such as options that commands share, as if they were written in turn."""
    return lambda function: reduce(lambda inner, outer: outer(inner), decorators[::-1], function)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Format a plain-text table. The first column is left-aligned, and the others right-aligned."""
    cells = [list(map(one_line, row)) for row in (titles, *rows)]
    first, *others = (max(map(len, column)) for column in zip_longest(*cells, fillvalue=""))
    lines = ("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in cells)
    return "\n".join(line.rstrip() for line in lines)
