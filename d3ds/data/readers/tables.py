"""CSV with any usual separator."""

import csv
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import islice
from typing import IO

from d3ds.console import counted
from d3ds.data.fields import OPTIONAL_FIELDS, SHAPES
from d3ds.data.readers.records import (
    MAX_RECORD_CHARS,
    TOO_LONG,
    BrokenRecord,
    ReadOptions,
    plain_name,
)
from d3ds.data.readers.streams import BrokenFile, Numbered, bounded_lines

_SEPARATORS = ",\t;|"
_TITLE_LINES = 10
_SAMPLE_LINES = 20
_COLUMN_NAME = re.compile(r"[^\W\d][\w ()./%-]{0,39}")

OpenText = Callable[[], AbstractContextManager[IO[str]]]
"""Reads the file from its start again."""


@dataclass(frozen=True)
class Header:
    """The line of a table that names its columns."""

    line: int
    separator: str
    names: list[str]
    padded: bool
    """Spaces follow its separators, so in the rows too they are not a part of the cell."""


def used_columns(options: ReadOptions) -> set[str]:
    names = {options.text_key, options.domain_field or options.text_key}
    if not options.text_field:
        names |= {name for shape in SHAPES for name in shape} | set(OPTIONAL_FIELDS)
    return {plain_name(form) for name in names for form in (name, name.partition(".")[0])}


def has_content(columns: list[str], options: ReadOptions) -> bool:
    names = set(map(plain_name, columns))
    if not options.text_field and any(names.issuperset(shape) for shape in SHAPES):
        return True
    return bool(names & {plain_name(options.text_key), plain_name(options.text_key.split(".")[0])})


def find_header(start: str, options: ReadOptions, suffix: str) -> Header | None:
    """The first line to name the columns that hold the content. Titles may come above it."""
    lines = start.split("\n")[:_TITLE_LINES]
    # With one column, only the suffix tells which separator the rows must not hold.
    separators = "\t,;|" if suffix == ".tsv" else _SEPARATORS
    for above, line in enumerate(lines):
        for separator in sorted(separators, key=lambda s: -len(_cells(line, s))):
            names = _cells(line, separator)
            if has_content(names, options):
                # Below a full row, this is a row of data in which a cell happens to say "text".
                filled = (sum(map(bool, _cells(title, separator))) for title in lines[:above])
                is_data = len(names) > 1 and any(count >= len(names) for count in filled)
                return (
                    None
                    if is_data
                    else Header(above + 1, separator, names, f"{separator} " in line)
                )
    return None


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def is_regular(start: str, separator: str, header_line: int = 1) -> bool:
    """Whether most of the first lines have as many cells as the header, and that has several."""
    header, *lines = start.split("\n")[header_line - 1 : header_line + _SAMPLE_LINES]
    counts = [line.count(separator) for line in lines if line.strip()]
    return separator in header and 2 * counts.count(header.count(separator)) > len(counts)


def column_names(start: str) -> list[str] | None:
    """The names in the first line, if a text file that begins with `start` is plainly a table."""
    first = start.lstrip().partition("\n")[0]
    for separator in _SEPARATORS:
        names = first.split(separator)
        is_header = len(names) > 1 and all(_COLUMN_NAME.fullmatch(n.strip('"')) for n in names)
        if is_header and is_regular(start.strip(), separator):
            return names
    return None


def read_csv(open_text: OpenText, header: Header, options: ReadOptions) -> Iterator[Numbered]:
    names = [plain_name(name) for name in header.names]
    for name in sorted(used_columns(options)):
        if names.count(name) > 1:
            raise BrokenFile(f"two columns are called '{name}'", header.line)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    is_quoted = header.separator not in "\t|" or _is_quoted(open_text, header)
    widest = _widest_row(_rows(open_text, header, is_quoted), header)
    named = 1 + max(at for at, name in enumerate(names) if name)
    for number, row in _rows(open_text, header, is_quoted):
        if named <= len(row) <= widest and not _is_filled(row[named:]):
            yield number, dict(zip(header.names, row, strict=False))
            continue
        counts = f"the row has {counted(len(row), 'cell')} and the header {named}"
        advice = "quote each cell that holds a separator or a line break, and name each column"
        yield number, BrokenRecord(f"{counts}; {advice}")


def _is_quoted(open_text: OpenText, header: Header) -> bool:
    """Whether quotes mean anything in a table that tabs or bars separate.

    Spreadsheets and pandas quote cells as in CSV, which a cell with an escaped quote, separator or
    line break shows. Databases and scripts just join them, which a stray quote shows.
    """
    separator, lines = header.separator, list[str]()

    def remembered(line: str) -> str:
        lines.append(line)
        return line

    def is_row(line: str) -> bool:
        # A line of code can hold as many tabs as a row does, but it begins with them.
        return line.count(separator) == len(header.names) - 1 and not line.startswith("\t")

    has_escape = has_stray = False
    spans_rows_at = None
    with open_text() as text:
        body = map(remembered, islice(_whole_lines(text), header.line, None))
        rows = csv.reader(body, delimiter=separator, strict=True)
        try:
            for row in rows:
                written, filled = "".join(lines), list(filter(str.strip, lines))
                if len(lines) > 1 and 2 * sum(map(is_row, filled)) > len(filled):
                    spans_rows_at = spans_rows_at or header.line + rows.line_num - len(lines) + 1
                elif '"' in written:
                    for cell in (c for c in row if '"' in c or "\n" in c or separator in c):
                        is_escaped = '"' + cell.replace('"', '""') + '"' in written
                        has_escape |= is_escaped
                        has_stray |= not is_escaped
                lines.clear()
        except csv.Error:
            has_stray = True
    if spans_rows_at and has_escape == has_stray:
        raise BrokenFile(
            "a cell opens with a quote that closes only in what looks like a later row. "
            "Save the file with commas, or as JSON lines",
            spans_rows_at,
        )
    return has_escape or not has_stray


def _widest_row(rows: Iterator[tuple[int, list[str]]], header: Header) -> int:
    """The most cells that a row may have: more than the header's if all rows end in separators."""
    first = [row for _, row in islice(rows, _SAMPLE_LINES)]
    # An unquoted comma in a sentence leaves a cell that begins with a space.
    is_prose = any(cell.startswith(" ") for row in first for cell in row[1:])
    is_even = len(first) > 1 and len(set(map(len, first))) == 1 and not is_prose
    return max(len(header.names), len(first[0]) if is_even else 0)


def _rows(open_text: OpenText, header: Header, is_quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """Each with the line that it begins on. Blank rows and repeats of the header are left out."""
    number = header.line + 1
    with open_text() as text:
        rows = csv.reader(
            islice(_whole_lines(text), header.line, None),
            delimiter=header.separator,
            quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
            strict=True,
            skipinitialspace=header.padded,
        )
        try:
            for row in rows:
                if _is_filled(row) and row != header.names:
                    yield number, row
                number = header.line + rows.line_num + 1
        except csv.Error as error:
            problem = TOO_LONG if "field limit" in str(error) else f"a quote is misplaced ({error})"
            raise BrokenFile(problem, number) from None


def _whole_lines(text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(bounded_lines(text), 1):
        if line is None:
            raise BrokenFile(TOO_LONG, number)
        yield line.removeprefix("\ufeff")


def _is_filled(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells)


def no_content(columns: list[str], options: ReadOptions) -> BrokenFile:
    found = ", ".join(repr(name[:80]) for name in columns[:12])
    advice = "" if options.text_field else ". Name the text with text_field (--text-field)"
    return BrokenFile(f"no column is called '{options.text_key}' (found {found}){advice}")
