"""Reads the records of a file. Its content decides the format, and its name only breaks ties."""

import io
import re
from collections.abc import Iterator, Sequence
from typing import IO

from d3ds.data.readers import json_files, tables
from d3ds.data.readers.columns import missing_column
from d3ds.data.readers.parquet import read_arrow, read_parquet
from d3ds.data.readers.records import BrokenFile, BrokenRecord, Numbered, ReadOptions
from d3ds.data.readers.streams import naming_faults, open_text, peek
from d3ds.data.readers.suffixes import COMPRESSED_SUFFIXES, CSV_SUFFIXES, RECORD_SUFFIXES, suffix_of
from d3ds.data.remote.url import DataPath

TEXT_DOCUMENT_CHARS = 4 * 2**20

_START_CHARS = 2**16
_COLUMNAR = {rb"PAR1[\0-\x1f]": read_parquet, rb"ARROW1\0\0|\xff{4}": read_arrow}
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


class Reader:
    """Iterates over the records of one open file, each with its line or row number.

    Parquet and Arrow files yield only the columns that `options` needs and those in `also`.
    """

    def __init__(
        self, path: DataPath, raw: IO[bytes], options: ReadOptions, also: Sequence[str] = ()
    ) -> None:
        self._path, self._raw, self._options, self._also = path, raw, options, also
        self._unit, self.is_plain_text = "line", False

    def place(self, number: int | None) -> str:
        """Name a record for a message, as in `web.jsonl, line 3`."""
        return f"{self._path}, {self._unit} {number}" if number else str(self._path)

    def __iter__(self) -> Iterator[Numbered]:
        with naming_faults(self._path):
            for magic, read_rows in _COLUMNAR.items():
                if re.match(magic, peek(self._raw, 8)):
                    self._unit = "row"
                    yield from read_rows(self._raw, self._options, self._also)
                    return
            with open_text(self._raw) as text:
                yield from self._records_in(text)

    def _records_in(self, text: io.TextIOWrapper) -> Iterator[Numbered]:
        """Choose the reader by the file's start. What is no known format is plain text."""
        first_bytes = peek(text.buffer, 512)
        for magic, problem in _NOT_DATA.items():  # `skip_broken` must not hide these
            if re.match(magic, first_bytes, re.DOTALL):
                raise BrokenFile(problem)
        start, suffix, options = peek(text, _START_CHARS), suffix_of(self._path), self._options
        if not start.strip() and len(start) < _START_CHARS:
            return iter(())
        if read_json := json_files.reader_for(start):
            return read_json(text)
        if header := tables.find_header(start, options, suffix):
            return tables.read_csv(text, header, options)
        if self._path.suffix.lower() in COMPRESSED_SUFFIXES and text.buffer is self._raw:
            raise BrokenFile("it is not compressed as its name says. Fetch it again, or rename it")
        # Token ids would pass for UTF-16 or UTF-32 with no byte-order mark, but for the lowest.
        if re.search("[\0-\x08]" if text.encoding.endswith(("-le", "-be")) else "\0", start):
            return iter([(0, BrokenRecord(_BINARY))])
        if suffix == ".json" and start.lstrip().startswith("["):
            return json_files.read_json_values(text)
        if suffix in RECORD_SUFFIXES and suffix not in CSV_SUFFIXES:
            return json_files.read_json_lines(text)
        if (columns := tables.column_names(start)) or suffix in CSV_SUFFIXES:
            raise missing_column(columns or start.strip().split("\n")[:1], options)
        if field := options.text_field:
            raise BrokenFile(f"it is plain text, with no field '{field}'. Leave out text_field")
        self.is_plain_text = True
        return _read_plain_text(text)


def _read_plain_text(text: IO[str]) -> Iterator[Numbered]:
    """Yield the file as one document. A very long one is cut at line ends, to keep memory flat."""
    line = 1
    while document := text.read(TEXT_DOCUMENT_CHARS):
        document += text.readline(TEXT_DOCUMENT_CHARS)
        fault = re.search("[\0\ud800-\udfff]", document)
        offset = document.count("\n", 0, fault.start()) if fault else 0
        yield line + offset, BrokenRecord(_BINARY) if "\0" in document else {"text": document}
        line += document.count("\n")
