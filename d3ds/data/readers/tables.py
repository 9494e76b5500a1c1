"""Reads CSV files that commas, tabs, semicolons or bars separate."""

import csv
import re
from collections.abc import Iterator
from itertools import islice, tee
from typing import IO, NamedTuple

from d3ds.console import counted
from d3ds.data.readers.columns import has_content, used_columns
from d3ds.data.readers.records import (
    MAX_RECORD_CHARS,
    TOO_LONG,
    BrokenFile,
    BrokenRecord,
    Numbered,
    ReadOptions,
    plain_name,
)
from d3ds.data.readers.streams import bounded_lines
from d3ds.data.readers.suffixes import CSV_SUFFIXES, RECORD_SUFFIXES

_SEPARATORS = ",\t;|"
_TITLE_LINES = 10
_SAMPLE_LINES = 20
_COLUMN_NAME = re.compile(r"[^\W\d][\w ()./%-]{0,39}")


class CsvHeader(NamedTuple):
    """The line of a table that names its columns."""

    line: int
    separator: str
    names: list[str]
    padded: bool
    """Whether spaces follow the separators. They are then stripped from the rows too."""


def find_header(start: str, options: ReadOptions, suffix: str) -> CsvHeader | None:
    """Find the first line that names the content's columns, which may lie below a title.

    The separator is the one that splits that line into the most cells.
    """
    lines = start.split("\n")[:_TITLE_LINES]
    # With one column, only the suffix tells which separator the rows must not hold.
    separators = "\t,;|" if suffix == ".tsv" else _SEPARATORS
    for above, line in enumerate(lines):
        for separator in sorted(separators, key=lambda mark: -len(_cells(line, mark))):
            if has_content(names := _cells(line, separator), options):
                header = CsvHeader(above + 1, separator, names, f"{separator} " in line)
                # Below a full row, this is a row of data in which a cell happens to say "text".
                filled = (sum(map(bool, _cells(title, separator))) for title in lines[:above])
                is_data = len(names) > 1 and any(count >= len(names) for count in filled)
                return None if is_data or _is_prose(start, header, options, suffix) else header
    return None


def column_names(start: str) -> list[str] | None:
    """Return the names in the first line, if the text is plainly a table with any columns."""
    first = start.lstrip().partition("\n")[0]
    for separator in _SEPARATORS:
        names = first.split(separator)
        is_header = all(_COLUMN_NAME.fullmatch(name.strip('"')) for name in names)
        if is_header and _is_regular(start.strip(), separator):
            return names
    return None


def read_csv(text: IO[str], header: CsvHeader, options: ReadOptions) -> Iterator[Numbered]:
    names = [plain_name(name) for name in header.names]
    for name in sorted(used_columns(options)):
        if names.count(name) > 1:
            raise BrokenFile(f"two columns are called '{name}'", header.line)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    is_quoted = header.separator not in "\t|" or _uses_quoting(text, header)
    fewest = 1 + max(at for at, name in enumerate(names) if name)
    most = max(len(names), _common_width(_rows(text, header, is_quoted)))
    for number, row in _rows(text, header, is_quoted):
        if fewest <= len(row) <= most and not _is_filled(row[fewest:]):
            yield number, dict(zip(header.names, row, strict=False))
        else:
            counts = f"the row has {counted(len(row), 'cell')} and the header {fewest}"
            advice = "quote each cell that holds a separator or a line break, and name each column"
            yield number, BrokenRecord(f"{counts}; {advice}")


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def _is_prose(start: str, header: CsvHeader, options: ReadOptions, suffix: str) -> bool:
    """Whether the header is only a sentence that happens to hold ", text,"."""
    if suffix in CSV_SUFFIXES:
        return False
    is_first = not "".join(start.split("\n")[: header.line - 1]).strip()
    is_regular = _is_regular(start, header.separator, header.line)
    if options.text_field:  # the user expects records, and here is their field
        return not (is_first or is_regular)
    only_names = all(re.fullmatch(r"[\w.-]*", name.strip()) for name in header.names)
    is_compact = suffix in RECORD_SUFFIXES or (len(header.names) > 1 and not header.padded)
    has_tabs = is_regular and header.separator == "\t"
    return not (is_first and ((only_names and is_compact) or has_tabs))


def _is_regular(start: str, separator: str, header_line: int = 1) -> bool:
    """Whether the header has several cells, and most of the next lines have as many."""
    header, *lines = start.split("\n")[header_line - 1 : header_line + _SAMPLE_LINES]
    counts = [line.count(separator) for line in lines if line.strip()]
    return separator in header and 2 * counts.count(header.count(separator)) > len(counts)


def _uses_quoting(text: IO[str], header: CsvHeader) -> bool:
    """Whether quotes are syntax or text, in a table that tabs or bars separate.

    Spreadsheets and pandas quote cells as in CSV, which a cell with an escaped quote, separator or
    line break shows. Databases and scripts just join them, which a stray quote shows. It takes a
    pass through the whole file, since `csv` in either mode misreads the other kind in silence.
    """
    separator = header.separator

    def is_row(line: str) -> bool:
        # A line of code can hold as many tabs as a row does, but it begins with them.
        return line.count(separator) == len(header.names) - 1 and not line.startswith("\t")

    to_parse, as_written = tee(_body(text, header))
    rows = csv.reader(to_parse, delimiter=separator, strict=True)
    has_escape, has_stray, spans_rows_at, lines_read = False, False, None, 0
    try:
        for row in rows:
            lines = list(islice(as_written, rows.line_num - lines_read))
            written, filled = "".join(lines), list(filter(str.strip, lines))
            if len(lines) > 1 and 2 * sum(map(is_row, filled)) > len(filled):
                spans_rows_at = spans_rows_at or header.line + lines_read + 1
            elif '"' in written:
                for cell in (c for c in row if '"' in c or "\n" in c or separator in c):
                    is_escaped = '"' + cell.replace('"', '""') + '"' in written
                    has_escape |= is_escaped
                    has_stray |= not is_escaped
            lines_read = rows.line_num
    except csv.Error:
        has_stray = True
    if spans_rows_at and has_escape == has_stray:
        raise BrokenFile(
            "a cell opens with a quote that closes only in what looks like a later row. "
            "Save the file with commas, or as JSON lines",
            spans_rows_at,
        )
    return has_escape or not has_stray


def _common_width(rows: Iterator[tuple[int, list[str]]]) -> int:
    """Return how many cells the first rows all have, or 0. Some tools end each with a separator."""
    first = [row for _, row in islice(rows, _SAMPLE_LINES)]
    # An unquoted comma in a sentence leaves a cell that begins with a space.
    is_prose = any(cell.startswith(" ") for row in first for cell in row[1:])
    is_even = len(first) > 1 and len(set(map(len, first))) == 1
    return len(first[0]) if is_even and not is_prose else 0


def _rows(text: IO[str], header: CsvHeader, is_quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield each row with its first line's number. Blank rows and repeated headers are skipped."""
    rows = csv.reader(
        _body(text, header),
        delimiter=header.separator,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        strict=True,
        skipinitialspace=header.padded,
    )
    number = header.line + 1
    try:
        for row in rows:
            if _is_filled(row) and row != header.names:
                yield number, row
            number = header.line + rows.line_num + 1
    except csv.Error as error:
        problem = TOO_LONG if "field limit" in str(error) else f"a quote is misplaced ({error})"
        raise BrokenFile(problem, number) from None


def _body(text: IO[str], header: CsvHeader) -> Iterator[str]:
    """Rewind the file, and yield the lines below the header."""
    text.seek(0)
    for number, line in islice(enumerate(bounded_lines(text), 1), header.line, None):
        if line is None:
            raise BrokenFile(TOO_LONG, number)
        yield line.removeprefix("\ufeff")  # files joined by `cat` have byte-order marks inside


def _is_filled(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells)
