"""A file's bytes as text, whatever its compression, encoding and line ends."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from backports import zstd

from d3ds.data.records import MAX_RECORD_CHARS, BrokenRecord, Record
from d3ds.files import encoding_of

Numbered = tuple[int, Record | BrokenRecord]
"""What readers yield: a line number, and the record that starts there or what is wrong with it."""

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
DAMAGE = (EOFError, OSError, UnicodeError, zlib.error, lzma.LZMAError, zstd.ZstdError)
"""What reading raises when a file is cut short or corrupt."""


class BrokenFile(Exception):
    """A fault after which the next record cannot be found, so that it cannot be skipped."""

    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line


def _decompressed(raw: IO[bytes]) -> Any:
    raw.seek(0)
    start = raw.read(10)
    raw.seek(0)
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=raw, mode="rb")
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", start):  # pzstd writes the second
        long_windows: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
        return zstd.ZstdFile(raw, options=long_windows)
    if re.match(rb"BZh[1-9]1AY&SY", start):
        return bz2.BZ2File(raw)
    return lzma.LZMAFile(raw) if start.startswith(b"\xfd7zXZ\x00") else raw


@contextmanager
def open_text(raw: IO[bytes]) -> Iterator[IO[str]]:
    """Read `raw` from its start, and leave it open.

    Undecodable bytes come out as surrogates, so that they break only the record that they are in.
    """
    encoding = encoding_of(_decompressed(raw).read(4))
    errors = "surrogateescape" if encoding == "utf-8-sig" else "surrogatepass"
    text = io.TextIOWrapper(_decompressed(raw), encoding, errors)
    try:
        yield text
    finally:
        if not text.closed:
            text.detach()


def bounded_lines(text: IO[str]) -> Iterator[str | None]:
    """The lines, with None for one that is over the limit. That one is never held in memory."""
    while line := text.readline(MAX_RECORD_CHARS + 1):
        if len(line) <= MAX_RECORD_CHARS or line.endswith("\n"):
            yield line
            continue
        yield None
        while line and not line.endswith("\n"):
            line = text.readline(2**20)
