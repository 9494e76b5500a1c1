"""Opens a file as text, whatever its compression, encoding and line ends."""

import bz2
import io
import json
import lzma
import re
from _compression import DecompressReader
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

from backports import zstd
from isal import igzip_lib

from d3ds.data.readers.records import MAX_RECORD_CHARS, BrokenFile
from d3ds.errors import D3dsError

_LONG_WINDOWS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    rb"\x1f\x8b": partial(igzip_lib.IgzipDecompressor, flag=igzip_lib.DECOMP_GZIP),
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": partial(  # pzstd writes the second
        zstd.ZstdDecompressor, options=_LONG_WINDOWS
    ),
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.BZ2Decompressor,  # the second begins an empty stream
    rb"\xfd7zXZ\x00": partial(lzma.LZMADecompressor, lzma.FORMAT_XZ),
}
_DAMAGE: Any = (EOFError, OSError, UnicodeError, igzip_lib.error, lzma.LZMAError, zstd.ZstdError)


@contextmanager
def open_text(raw: IO[bytes]) -> Iterator[io.TextIOWrapper]:
    """Wrap `raw` in a text file that can be rewound. `raw` stays open afterwards.

    Undecodable bytes come out as surrogates, so that they break only the record that they are in.
    """
    start, content = peek(raw, 10), raw
    for magic, decompressor in _DECOMPRESSORS.items():
        if re.match(magic, start):
            # `gzip.open`, `bz2.open` and `lzma.open` use this class too, but make it pass over a
            # damaged later stream, which loses records in silence.
            content = io.BufferedReader(DecompressReader(raw, decompressor), 2**16)
    encoding = json.detect_encoding(peek(content, 4))
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    text = io.TextIOWrapper(content, encoding, errors)
    try:
        yield text
    finally:
        if not text.closed:
            text.detach()


def peek(file: Any, count: int) -> Any:
    """Return the first `count` bytes or characters, and leave the file at its start."""
    file.seek(0)
    start = file.read(count)
    file.seek(0)
    return start


def bounded_lines(text: IO[str]) -> Iterator[str | None]:
    """Yield each line, or None for one over the size limit, which is never held in memory."""
    while line := text.readline(MAX_RECORD_CHARS + 1):
        if len(line) <= MAX_RECORD_CHARS or line.endswith("\n"):
            yield line
            continue
        yield None
        while line and not line.endswith("\n"):
            line = text.readline(2**20)


@contextmanager
def naming_faults(path: object) -> Iterator[None]:
    """Turn what a reader raises for a broken or damaged file into an error that names the file."""
    try:
        yield
    except BrokenFile as error:
        line = f", line {error.line}" if error.line else ""
        raise D3dsError(f"{path}{line}: {error}") from None
    except _DAMAGE as error:
        raise D3dsError(f"{path}: the file is damaged or cut short ({error})") from None
