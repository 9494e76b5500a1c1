"""The records of a file. Its content decides the format; its name only settles doubts."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from d3ds.console import log
from d3ds.data.readers import json_files, tables
from d3ds.data.readers.streams import COMPRESSED_SUFFIXES, DAMAGE, BrokenFile, Numbered, open_text
from d3ds.data.records import BrokenRecord, ReadOptions
from d3ds.errors import D3dsError

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson", ".jsonlines")
CSV_SUFFIXES = (".csv", ".tsv")
RECORD_SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, ".parquet")
TEXT_DOCUMENT_CHARS = 4 * 2**20

_START_CHARS = 2**16
_OBJECT = re.compile(r'\s*\{\s*"[^"\n]*"\s*:')
_ARRAY_OF_OBJECTS = re.compile(r'\s*\[\s*\{\s*"')


def suffix_of(path: Path) -> str:
    """`.jsonl` for `a.JSONL.gz`."""
    bare = path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path
    return bare.suffix.lower()


class Reader:
    def __init__(
        self, path: Path, raw: IO[bytes], options: ReadOptions, also: Sequence[str] = ()
    ) -> None:
        """`also` are more fields that the records must keep."""
        self._also = also
        self._path, self._raw, self._options = path, raw, options
        self._unit = "line"

    def place(self, number: int | None) -> str:
        return f"{self._path}, {self._unit} {number}" if number else str(self._path)

    def __iter__(self) -> Iterator[Numbered]:
        try:
            yield from self._records()
        except BrokenFile as error:
            raise D3dsError(f"{self.place(error.line)}: {error}") from None
        except DAMAGE as error:
            raise D3dsError(f"{self._path}: the file is damaged or cut short ({error})") from None

    def _records(self) -> Iterator[Numbered]:
        if re.match(rb"PAR1[\x00-\x1f]", self._raw.read(5)):
            self._unit = "row"
            yield from tables.read_parquet(self._raw, self._options, self._also)
            return
        with open_text(self._raw) as text:
            start = text.read(_START_CHARS)
        if start.strip() or len(start) == _START_CHARS:
            with open_text(self._raw) as text:
                yield from self._choose(text, start)

    def _choose(self, text: IO[str], start: str) -> Iterator[Numbered]:
        suffix = suffix_of(self._path)
        if _OBJECT.match(start) and not json_files.spans_lines(start):
            return json_files.read_json_lines(text)
        if _OBJECT.match(start) or _ARRAY_OF_OBJECTS.match(start):
            return json_files.read_json_values(text)
        lines = [line for line in start.split("\n")[:20] if line.strip()]
        if 2 * sum(bool(_OBJECT.match(line)) for line in lines) > len(lines):
            return json_files.read_json_lines(text)  # whose first line is broken
        header = tables.find_header(start, self._options)
        if header and (suffix in CSV_SUFFIXES or _is_beyond_doubt(header, start, suffix)):
            if "".join(start.split("\n")[: header.line - 1]).strip():
                log.warning("%s: ignoring what is above the header", self.place(header.line))
            return tables.read_csv(text, header, self._options)
        return self._by_suffix(text, start)

    def _by_suffix(self, text: IO[str], start: str) -> Iterator[Numbered]:
        suffix = suffix_of(self._path)
        if "\0" in start:
            problem = "it has NUL bytes, so it is not text, JSON, CSV or Parquet"
            return iter([(0, BrokenRecord(problem))])
        if suffix in CSV_SUFFIXES:
            raise tables.no_content([start.strip().partition("\n")[0]], self._options)
        if suffix not in RECORD_SUFFIXES:
            return _read_plain_text(text, self._options.text_key)
        if suffix == ".json" and start.lstrip().startswith("["):
            return json_files.read_json_values(text)
        return json_files.read_json_lines(text)


def _is_beyond_doubt(header: tables.Header, start: str, suffix: str) -> bool:
    """Whether a file with another extension is a table. Prose can hold ", text," as well."""
    is_first = not "".join(start.split("\n")[: header.line - 1]).strip()
    only_names = all(re.fullmatch(r"[\w.-]*", name.strip()) for name in header.names)
    unlike_prose = len(header.names) > 1 and not header.padded
    return is_first and only_names and (unlike_prose or suffix in RECORD_SUFFIXES)


def _read_plain_text(text: IO[str], key: str) -> Iterator[Numbered]:
    """A file is one document. A very long one is cut at line ends, to keep memory flat."""
    line = 1
    while document := text.read(TEXT_DOCUMENT_CHARS):
        document += text.readline(TEXT_DOCUMENT_CHARS)
        undecodable = re.search("[\ud800-\udfff]", document)
        offset = document.count("\n", 0, undecodable.start()) if undecodable else 0
        yield line + offset, {key: document}
        line += document.count("\n")
