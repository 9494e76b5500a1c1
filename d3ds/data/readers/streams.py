"""A file's bytes as text, whatever its compression, encoding and line ends."""

import bz2
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from backports import zstd

from d3ds.data.readers.records import MAX_RECORD_CHARS, BrokenRecord, Record
from d3ds.errors import D3dsError
from d3ds.files import encoding_of

Numbered = tuple[int, Record | BrokenRecord]
"""What readers yield: a line number, and the record that starts there or what is wrong with it."""

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")

_DAMAGE = (EOFError, OSError, UnicodeError, zlib.error, lzma.LZMAError, zstd.ZstdError)
_BLOCK_BYTES = 2**16
_SHORTEST_STREAM_BYTES = 9


class BrokenFile(Exception):
    """A fault after which the next record cannot be found, so that it cannot be skipped."""

    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line


@contextmanager
def naming_faults(path: object) -> Iterator[None]:
    """Turn what a reader raises for a broken or damaged file into a message for the user."""
    try:
        yield
    except BrokenFile as error:
        line = f", line {error.line}" if error.line else ""
        raise D3dsError(f"{path}{line}: {error}") from None
    except _DAMAGE as error:
        raise D3dsError(f"{path}: the file is damaged or cut short ({error})") from None


_LONG_WINDOWS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
_GZIP = rb"\x1f\x8b"
_ZSTD = rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"  # pzstd writes the second
_BZIP2 = rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"  # the second begins an empty stream
_XZ = rb"\xfd7zXZ\x00"
_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    _GZIP: lambda: zlib.decompressobj(wbits=31),
    _ZSTD: lambda: zstd.ZstdDecompressor(options=_LONG_WINDOWS),
    _BZIP2: bz2.BZ2Decompressor,
    _XZ: lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ),
}


def compression_of(raw: IO[bytes]) -> bytes | None:
    """The pattern of `_DECOMPRESSORS` that the file begins with. Leaves `raw` at its start."""
    raw.seek(0)
    start = raw.read(10)
    raw.seek(0)
    return next((magic for magic in _DECOMPRESSORS if re.match(magic, start)), None)


class _Archive(io.RawIOBase):
    """The content of all the streams in a compressed file.

    The standard library's files take a damaged stream after the first for the end of the file.
    """

    def __init__(self, raw: IO[bytes], magic: bytes) -> None:
        self._raw, self._magic = raw, magic
        self._stream, self._input = _DECOMPRESSORS[magic](), b""
        self._has_ended = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._has_ended:
            if self._stream.eof:
                self._next_stream()
                continue
            content = self._stream.decompress(self._input, len(buffer))
            self._input = getattr(self._stream, "unconsumed_tail", b"")  # only zlib hands it back
            if content:
                buffer[: len(content)] = content
                return len(content)
            if not self._stream.eof and not self._input:
                self._input = self._raw.read(_BLOCK_BYTES)
                if not self._input:
                    raise EOFError("it ends inside a compressed stream")
        return 0

    def _next_stream(self) -> None:
        rest = self._stream.unused_data
        if len(rest) < _SHORTEST_STREAM_BYTES:
            rest += self._raw.read(_SHORTEST_STREAM_BYTES)
        if rest.startswith(bytes(_SHORTEST_STREAM_BYTES)):  # fewer can only be padding
            raise OSError("it has zero bytes in place of a compressed stream")
        self._stream, self._input = _DECOMPRESSORS[self._magic](), rest.lstrip(b"\0")
        self._has_ended = not self._input


def _decompressed(raw: IO[bytes]) -> Any:
    magic = compression_of(raw)
    if magic is None:
        return raw
    return io.BufferedReader(_Archive(raw, magic), _BLOCK_BYTES)


def first_bytes(raw: IO[bytes], count: int) -> bytes:
    """After decompression."""
    return bytes(_decompressed(raw).read(count))


@contextmanager
def open_text(raw: IO[bytes]) -> Iterator[IO[str]]:
    """Read `raw` from its start, and leave it open.

    Undecodable bytes come out as surrogates, so that they break only the record that they are in.
    """
    encoding = encoding_of(first_bytes(raw, 4))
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
