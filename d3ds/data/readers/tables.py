"""CSV with any usual separator, and Parquet."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import IO

from d3ds.data.conversations import OPTIONAL_FIELDS, SHAPES
from d3ds.data.readers.streams import BrokenFile, Numbered, bounded_lines
from d3ds.data.records import (
    MAX_RECORD_CHARS,
    TOO_LONG,
    BrokenRecord,
    ReadOptions,
    Record,
    plain_name,
)
from d3ds.extras import MissingExtraError, require

_SEPARATORS = ",\t;|"
_TITLE_LINES = 10


@dataclass(frozen=True)
class Header:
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


def _has_content(columns: list[str], options: ReadOptions) -> bool:
    names = set(map(plain_name, columns))
    if not options.text_field and any(names.issuperset(shape) for shape in SHAPES):
        return True
    return bool(names & {plain_name(options.text_key), plain_name(options.text_key.split(".")[0])})


def find_header(start: str, options: ReadOptions) -> Header | None:
    """The first line to name the columns that hold the content. Titles may come above it."""
    lines = start.split("\n")[:_TITLE_LINES]
    for above, line in enumerate(lines):
        for separator in sorted(_SEPARATORS, key=lambda s: -len(_cells(line, s))):
            names = _cells(line, separator)
            if _has_content(names, options):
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


def read_csv(text: IO[str], header: Header, options: ReadOptions) -> Iterator[Numbered]:
    names = [plain_name(name) for name in header.names]
    for name in sorted(used_columns(options)):
        if names.count(name) > 1:
            raise BrokenFile(f"two columns are called '{name}'", header.line)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    lines = islice(_whole_lines(text), header.line, None)
    rows = csv.reader(
        lines, delimiter=header.separator, strict=True, skipinitialspace=header.padded
    )
    number = header.line + 1
    try:
        for row in rows:
            if any(cell.strip() for cell in row) and row != header.names:
                yield number, _as_record(row, header.names)
            number = header.line + rows.line_num + 1
    except csv.Error as error:
        problem = TOO_LONG if "field limit" in str(error) else f"a quote is misplaced ({error})"
        raise BrokenFile(problem, number) from None


def _whole_lines(text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(bounded_lines(text), 1):
        if line is None:
            raise BrokenFile(TOO_LONG, number)
        yield line.removeprefix("\ufeff")


def _as_record(row: list[str], names: list[str]) -> Record | BrokenRecord:
    if any(cell.strip() for cell in row[len(names) :]):
        return BrokenRecord(
            f"the row has {len(row)} cells and the header {len(names)}; "
            "a cell that holds the separator needs quotes"
        )
    return dict(zip(names, row, strict=False))


def read_parquet(raw: IO[bytes], options: ReadOptions, also: Sequence[str]) -> Iterator[Numbered]:
    try:
        require("pyarrow", "Parquet")
    except MissingExtraError as error:
        raise BrokenFile(str(error)) from None
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
        columns = file.schema_arrow.names
        if not _has_content(columns, options):
            raise no_content(columns, options)
        more = {plain_name(form) for name in also for form in (name, name.split(".")[0])}
        used = [name for name in columns if plain_name(name) in used_columns(options) | more]
        batches = file.iter_batches(256, columns=used, use_threads=False)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except pyarrow.ArrowException as error:
        raise BrokenFile(f"this Parquet file is damaged ({error})") from None


def no_content(columns: list[str], options: ReadOptions) -> BrokenFile:
    found = ", ".join(repr(name[:80]) for name in columns[:12])
    advice = "" if options.text_field else ". Name the text with text_field (--text-field)"
    return BrokenFile(f"no column is called '{options.text_key}' (found {found}){advice}")
