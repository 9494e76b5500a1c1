"""JSON lines, and JSON arrays of any size."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from d3ds.data.readers.records import (
    MAX_RECORD_CHARS,
    TOO_DEEP,
    TOO_LONG,
    BrokenRecord,
    Record,
    kind_of,
    within_depth,
)
from d3ds.data.readers.streams import BrokenFile, Numbered, bounded_lines

_DECODER = json.JSONDecoder(strict=False)  # takes a raw tab inside a string
_BLANK = (
    " \t\n\ufeff\x1a"  # files joined by `cat` or `copy` have byte-order marks and Ctrl-Z inside
)
_NOT_BLANK = re.compile(f"[^{_BLANK}]")
_BLOCK_CHARS = 2**20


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
    """The items of arrays, or objects that follow each other over any number of lines."""
    cursor = _Cursor(text)
    while cursor.peek():
        if cursor.take("["):
            yield from _items(cursor)
        else:
            yield cursor.line, _as_record(cursor.value())


def _items(cursor: "_Cursor") -> Iterator[Numbered]:
    while not cursor.take("]"):
        if not cursor.peek():
            raise BrokenFile("the file ends inside its JSON array", cursor.line)
        yield cursor.line, _as_record(cursor.value())
        if not cursor.take(",") and cursor.peek() not in ("]", ""):
            raise BrokenFile("this is not valid JSON (expecting ',' or ']')", cursor.line)


def spans_lines(start: str) -> bool:
    """Whether the first object of a file that begins with `start` takes several lines."""
    start = start.lstrip(_BLANK)
    try:
        return "\n" in start[: _DECODER.raw_decode(start)[1]]
    except (ValueError, RecursionError):
        return bool(re.match(r'\{\s*\n\s*"', start))


def _as_record(value: Any) -> Record | BrokenRecord:
    if not isinstance(value, dict):
        return BrokenRecord(
            f"this is {kind_of(value) if value is not None else 'null'}, not an object"
        )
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


class _Cursor:
    """Reads one JSON value at a time from a sliding buffer, and knows the line that it is on."""

    def __init__(self, text: IO[str]) -> None:
        self._text, self._buffer, self._place = text, "", 0
        self.line = 1

    def peek(self) -> str:
        """Move to the next character that is not blank. Empty at the end of the file."""
        while not (found := _NOT_BLANK.search(self._buffer, self._place)):
            self._move(len(self._buffer))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found.group()

    def take(self, character: str) -> bool:
        found = self.peek() == character
        if found:
            self._place += 1
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._place)
            except json.JSONDecodeError as error:
                line = self.line + self._buffer.count("\n", self._place, error.pos)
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

    def _move(self, place: int) -> None:
        self.line += self._buffer.count("\n", self._place, place)
        self._place = place

    def _read_more(self) -> bool:
        pending = len(self._buffer) - self._place
        if pending > MAX_RECORD_CHARS:
            raise BrokenFile(TOO_LONG, self.line)
        more = self._text.read(min(max(_BLOCK_CHARS, pending), MAX_RECORD_CHARS + 3 - pending))
        if more:
            self._buffer, self._place = self._buffer[self._place :] + more, 0
        return bool(more)
