"""Whether quotes mean anything in a table that tabs or bars separate.

Spreadsheets and pandas quote cells as in CSV. Databases and scripts just join them, so a cell may
open with a quote that never closes. Read in the first way, such a cell swallows the rows below it.
"""

import csv
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Quoting(NamedTuple):
    is_quoted: bool
    doubtful_line: int | None
    """Where a quoted cell first runs over lines that look like rows, counted from 1."""


def find_quoting(lines: Iterable[str], separator: str, width: int) -> Quoting:
    """Read all rows as quoted, and weigh the signs. `width` is the number of columns.

    A cell with a doubled quote, a separator or a line break inside its quotes shows a writer that
    quotes. A stray quote, or a cell that swallows whole rows, shows one that does not. Where the
    file shows both or neither, quotes count.
    """
    row_lines: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            row_lines.append(line)
            yield line

    def is_row(line: str) -> bool:
        # A line of code can hold as many tabs as a row does, but it begins with them.
        return line.count(separator) == width - 1 and not line.startswith("\t")

    quoted = unquoted = False
    doubtful_line = None
    rows = csv.reader(remembered(), delimiter=separator, strict=True)
    try:
        for row in rows:
            text = "".join(row_lines)
            filled = [line for line in row_lines if line.strip()]
            if len(row_lines) > 1 and 2 * sum(map(is_row, filled)) > len(filled):
                doubtful_line = doubtful_line or rows.line_num - len(row_lines) + 1
                unquoted = True
            elif '"' in text:
                for cell in row:
                    if any(mark in cell for mark in ('"', "\n", separator)):
                        is_escaped = '"' + cell.replace('"', '""') + '"' in text
                        quoted, unquoted = quoted or is_escaped, unquoted or not is_escaped
            row_lines.clear()
    except csv.Error:
        unquoted = True
    return Quoting(quoted or not unquoted, doubtful_line)
