"""The records of a file. Its content decides the format; its name only breaks ties."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import IO

from d3ds.data.readers import json_files, tables
from d3ds.data.readers.parquet import read_arrow, read_parquet
from d3ds.data.readers.records import BrokenRecord, ReadOptions
from d3ds.data.readers.streams import (
    COMPRESSED_SUFFIXES,
    BrokenFile,
    Numbered,
    compression_of,
    first_bytes,
    naming_faults,
    open_text,
)
from d3ds.data.remote.url import DataPath

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson", ".jsonlines")
CSV_SUFFIXES = (".csv", ".tsv")
RECORD_SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, ".parquet", ".arrow")
TEXT_DOCUMENT_CHARS = 4 * 2**20

_START_CHARS = 2**16
_BINARY = "it has NUL bytes, so it is not text. Token ids are read only from .bin and .npy files"
_NOT_DATA = {
    rb"(\xef\xbb\xbf)?version https://(git-lfs|hawser)\.github\.com/spec/": (
        "this is a Git LFS pointer, not the data. Fetch that with `git lfs pull`"
    ),
    rb"(\.\./)*(\.git)?/annex/objects/\S+\s*$": (
        "this is a git-annex pointer, not the data. Fetch that with `git annex get`"
    ),
    rb"PK\x03\x04|.{257}ustar(\x0000|  \x00)|7z\xbc\xaf|Rar!\x1a": (
        "this is an archive of files, such as zip or tar. Unpack it"
    ),
    rb"\x04\x22\x4d\x18|\x1f[\x8b\x9d]|\x28\xb5\x2f\xfd|BZh\d1AY|\xfd7zXZ|PAR1[\0-\x1f]": (
        "it is compressed twice, or not with gzip, zstd, bzip2 or xz. Decompress it"
    ),
}
_OBJECT = re.compile(r'\s*\{\s*"[^"\n]*"\s*:')
_ARRAY_OF_OBJECTS = re.compile(r'\s*\[\s*\{\s*"')


def suffix_of(path: DataPath) -> str:
    """`.jsonl` for `a.JSONL.gz`."""
    bare = path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path
    return bare.suffix.lower()


class Reader:
    """Iterates over the numbered records of one open file, whatever its format."""

    def __init__(
        self, path: DataPath, raw: IO[bytes], options: ReadOptions, also: Sequence[str] = ()
    ) -> None:
        """`also` are more fields that the records must keep."""
        self._also = also
        self._path, self._raw, self._options = path, raw, options
        self._suffix = suffix_of(path)
        self._open_text = partial(open_text, raw)
        self._is_misnamed = path.suffix.lower() in COMPRESSED_SUFFIXES and not compression_of(raw)
        self._unit = "line"

    def place(self, number: int | None) -> str:
        return f"{self._path}, {self._unit} {number}" if number else str(self._path)

    def __iter__(self) -> Iterator[Numbered]:
        with naming_faults(self._path):
            yield from self._records()

    def _records(self) -> Iterator[Numbered]:
        magic = self._raw.read(8)
        is_arrow = re.match(rb"ARROW1\0\0|\xff{4}", magic)
        if is_arrow or re.match(rb"PAR1[\x00-\x1f]", magic):
            self._unit = "row"
            read_rows = read_arrow if is_arrow else read_parquet
            yield from read_rows(self._raw, self._options, self._also)
            return
        with self._open_text() as text:
            start = text.read(_START_CHARS)
        first = first_bytes(self._raw, 512)
        for pattern, problem in _NOT_DATA.items():  # `skip_broken` must not hide these
            if re.match(pattern, first, re.DOTALL):
                raise BrokenFile(problem)
        if self._is_misnamed and re.search("[\0\ud800-\udfff]", start[:100]):
            raise BrokenFile(f"the file is damaged: it does not begin as {self._path.suffix} does")
        if not start.strip() and len(start) < _START_CHARS:
            return
        read = _json_reader(start)
        if read is None and (header := self._header(start)):
            yield from tables.read_csv(self._open_text, header, self._options)
            return
        with self._open_text() as text:
            if read:
                yield from read(text)
            # Token ids of 16 bits would pass for UTF-16, but for the lowest of them.
            elif re.search("[\0-\x08]" if 0 in first[:2] else "\0", start):
                yield 0, BrokenRecord(_BINARY)
            else:
                yield from self._by_suffix(text, start)

    def _header(self, start: str) -> tables.Header | None:
        """None unless the file is a table. Prose can hold ", text," as well."""
        header = tables.find_header(start, self._options, self._suffix)
        if header is None or self._suffix in CSV_SUFFIXES:
            return header
        is_first = not "".join(start.split("\n")[: header.line - 1]).strip()
        only_names = all(re.fullmatch(r"[\w.-]*", name.strip()) for name in header.names)
        unlike_prose = len(header.names) > 1 and not header.padded
        if is_first and only_names and (unlike_prose or self._suffix in RECORD_SUFFIXES):
            return header
        is_regular = tables.is_regular(start, header.separator, header.line)
        if self._options.text_field:  # the user expects records, and here is their field
            return header if is_first or is_regular else None
        return header if is_regular and header.separator == "\t" and is_first else None

    def _by_suffix(self, text: IO[str], start: str) -> Iterator[Numbered]:
        if self._suffix == ".json" and start.lstrip().startswith("["):
            return json_files.read_json_values(text)
        if self._suffix in RECORD_SUFFIXES and self._suffix not in CSV_SUFFIXES:
            return json_files.read_json_lines(text)
        columns, field = tables.column_names(start), self._options.text_field
        if columns or self._suffix in CSV_SUFFIXES:
            raise tables.no_content(columns or start.strip().split("\n")[:1], self._options)
        if self._is_misnamed:
            raise BrokenFile("it is not compressed as its name says. Fetch it again, or rename it")
        if field:
            raise BrokenFile(f"it is plain text, with no field '{field}'. Leave out text_field")
        return _read_plain_text(text)


def _json_reader(start: str) -> Callable[[IO[str]], Iterator[Numbered]] | None:
    """The reader for a file that begins with `start`, if that is JSON."""
    if _OBJECT.match(start) and not json_files.spans_lines(start):
        return json_files.read_json_lines
    if _OBJECT.match(start) or _ARRAY_OF_OBJECTS.match(start):
        return json_files.read_json_values
    lines = [line for line in start.split("\n")[:20] if line.strip()]
    if 2 * sum(bool(_OBJECT.match(line)) for line in lines) > len(lines):
        return json_files.read_json_lines  # whose first line is broken
    return None


def _read_plain_text(text: IO[str]) -> Iterator[Numbered]:
    """A file is one document. A very long one is cut at line ends, to keep memory flat."""
    line = 1
    while document := text.read(TEXT_DOCUMENT_CHARS):
        document += text.readline(TEXT_DOCUMENT_CHARS)
        fault = re.search("[\0\ud800-\udfff]", document)
        offset = document.count("\n", 0, fault.start()) if fault else 0
        yield line + offset, BrokenRecord(_BINARY) if "\0" in document else {"text": document}
        line += document.count("\n")
