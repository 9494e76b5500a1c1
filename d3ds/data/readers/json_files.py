"""Reads JSON lines, and streams JSON arrays of any size."""

import json
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

from d3ds.data.readers.records import (
    MAX_RECORD_CHARS,
    TOO_DEEP,
    TOO_LONG,
    BrokenFile,
    BrokenRecord,
    Numbered,
    Record,
    kind_of,
    within_depth,
)
from d3ds.data.readers.streams import bounded_lines

_DECODER = json.JSONDecoder(strict=False)  # accepts a raw tab inside a string
# Files joined by `cat` or `copy` have byte-order marks and Ctrl-Z inside.
_BLANK = " \t\n\ufeff\x1a"
_NOT_BLANK = re.compile(f"[^{_BLANK}]")
_OBJECT = re.compile(r'\s*\{\s*"[^"\n]*"\s*:')
_BLOCK_CHARS = 2**20


def reader_for(start: str) -> Callable[[IO[str]], Iterator[Numbered]] | None:
    """Choose the reader for a file that begins with `start`. Return None if it is not JSON."""
    if _OBJECT.match(start):
        return read_json_values if _spans_lines(start.lstrip()) else read_json_lines
    if re.match(r'\s*\[\s*\{\s*"', start):
        return read_json_values
    # JSON lines whose first line is broken must not be trained on as plain text.
    lines = [line for line in start.split("\n")[:20] if line.strip()]
    return read_json_lines if 2 * len(list(filter(_OBJECT.match, lines))) > len(lines) else None


def read_json_lines(text: IO[str]) -> Iterator[Numbered]:
    for number, line in enumerate(bounded_lines(text), 1):
        if line is None:
            yield number, BrokenRecord(TOO_LONG)
        elif line := line.strip(_BLANK):
            try:
                yield number, _as_record(_DECODER.decode(line))
            except (ValueError, RecursionError) as error:
                yield number, BrokenRecord(_describe(error))


def read_json_values(text: IO[str]) -> Iterator[Numbered]:
    """Yield the items of arrays, or objects that follow each other over any number of lines."""
    stream = _JsonStream(text)
    while stream.peek():
        if not stream.take("["):
            yield stream.line, _as_record(stream.value())
            continue
        while not stream.take("]"):
            if not stream.peek():
                raise BrokenFile("the file ends inside its JSON array", stream.line)
            yield stream.line, _as_record(stream.value())
            if not stream.take(",") and stream.peek() not in ("]", ""):
                raise BrokenFile("this is not valid JSON (expecting ',' or ']')", stream.line)


def _spans_lines(start: str) -> bool:
    """Whether the first object takes several lines."""
    try:
        return "\n" in start[: _DECODER.raw_decode(start)[1]]
    except (ValueError, RecursionError):
        return bool(re.match(r'\{\s*\n\s*"', start))


def _as_record(value: Any) -> Record | BrokenRecord:
    if not isinstance(value, dict):
        return BrokenRecord(f"this is {'null' if value is None else kind_of(value)}, not an object")
    try:
        return within_depth(value)
    except BrokenRecord as error:
        return error


def _describe(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(0, error.pos - 20) : error.pos + 20]
        return f"this is not valid JSON ({error.msg.removesuffix(' at').lower()} near {near!r})"
    return f"this JSON cannot be read ({error})"


class _JsonStream:
    """Hands a sliding buffer to `json`, one value at a time, and counts the lines.

    ijson cannot replace it: a document is identified by its line, which ijson does not give, and
    ijson refuses the NaN that pandas writes.
    """

    def __init__(self, text: IO[str]) -> None:
        self._text, self._buffer, self._at = text, "", 0
        self.line = 1

    def peek(self) -> str:
        """Move to the next character that is not blank, and return it. Return "" at the end."""
        while not (found := _NOT_BLANK.search(self._buffer, self._at)):
            self._move(len(self._buffer))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found.group()

    def take(self, character: str) -> bool:
        """Move past `character`, if it comes next."""
        if found := self.peek() == character:
            self._at += 1
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                line = self.line + self._buffer.count("\n", self._at, error.pos)
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(error.doc) - 16
                if not (cut_off and self._read_more()):
                    raise BrokenFile(_describe(error), line) from None
            except (ValueError, RecursionError) as error:
                raise BrokenFile(_describe(error), self.line) from None
            else:
                # A number that ends with the buffer may go on after it.
                if end < len(self._buffer) - 2 or not self._read_more():
                    self._move(end)
                    return value

    def _move(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        pending = len(self._buffer) - self._at
        if pending > MAX_RECORD_CHARS:
            raise BrokenFile(TOO_LONG, self.line)
        more = self._text.read(min(max(_BLOCK_CHARS, pending), MAX_RECORD_CHARS + 3 - pending))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)
