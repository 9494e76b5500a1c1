"""Reads Parquet and Arrow files into the records that the same data in JSON would give."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import date, datetime, time
from decimal import Decimal
from itertools import count
from typing import IO, Any

from d3ds.data.fields import names_content
from d3ds.data.readers.columns import (
    column_forms,
    has_content,
    has_conversation,
    missing_column,
    used_columns,
)
from d3ds.data.readers.records import BrokenFile, Numbered, ReadOptions, plain_name
from d3ds.data.readers.streams import peek
from d3ds.extras import MissingExtraError, require

_ROWS = 256
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def read_parquet(raw: IO[bytes], options: ReadOptions, also: Sequence[str]) -> Iterator[Numbered]:
    with _reading("Parquet"):
        import pyarrow.parquet

        file = pyarrow.parquet.ParquetFile(
            raw, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        )
        if file.metadata.num_rows:
            used = _columns_to_read(file.schema_arrow.names, options, also)
            yield from _rows(file.iter_batches(_ROWS, columns=used, use_threads=False))


def read_arrow(raw: IO[bytes], options: ReadOptions, also: Sequence[str]) -> Iterator[Numbered]:
    """Read Arrow's stream format, which `datasets` writes, or its file format."""
    with _reading("Arrow"):
        import pyarrow.ipc

        raw.seek(-len(_END_OF_STREAM), os.SEEK_END)
        is_closed = raw.read() == _END_OF_STREAM
        if peek(raw, 6) == b"ARROW1":
            file = pyarrow.ipc.open_file(raw)
            batches = map(file.get_batch, range(file.num_record_batches))
        elif is_closed:
            batches = file = pyarrow.ipc.open_stream(raw)
        else:  # Arrow itself takes a cut between two batches for the end
            raise BrokenFile("this Arrow file is cut short")
        used = _columns_to_read(file.schema.names, options, also)
        yield from _rows(_checked_slices(batches, used))


@contextmanager
def _reading(kind: str) -> Iterator[None]:
    try:
        require("pyarrow", kind)
    except MissingExtraError as error:
        raise BrokenFile(str(error)) from None
    import pyarrow

    try:
        yield
    except pyarrow.ArrowException as error:
        raise BrokenFile(f"this {kind} file is damaged ({error})") from None


def _columns_to_read(columns: list[str], options: ReadOptions, also: Sequence[str]) -> list[str]:
    if options.text_columns:
        return columns
    if not has_content(columns, options):
        raise missing_column(columns, options)
    wanted = used_columns(options) | column_forms(*also)
    if has_conversation(columns, options):  # `chat` must see any content that it would lose
        wanted |= set(filter(names_content, map(plain_name, columns)))
    return [name for name in columns if plain_name(name) in wanted]


def _checked_slices(batches: Iterable[Any], columns: list[str]) -> Iterator[Any]:
    for batch in batches:
        used = batch.select(columns)
        used.validate(full=True)  # a damaged offset would crash the process
        yield from (used.slice(start, _ROWS) for start in range(0, len(used), _ROWS))


def _rows(batches: Iterable[Any]) -> Iterator[Numbered]:
    numbers = count(1)
    for batch in batches:
        types = {column.name: column.type for column in batch.schema}
        for row in batch.to_pylist():
            row = {name: _as_json(value, types[name]) for name, value in row.items()}
            yield next(numbers), row


def _as_json(value: Any, kind: Any) -> Any:
    """Convert a value of the Arrow type `kind` to the types of JSON."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        with suppress(ValueError, RecursionError):  # `datasets` stores irregular objects thus
            return json.loads(value)
    kind = getattr(kind, "storage_type", kind)  # of an extension type
    if isinstance(value, dict):
        # A struct has the fields of all rows, and fills those that this row lacks with null.
        present = ((key, item) for key, item in value.items() if item is not None)
        return {key: _as_json(item, kind.field(key).type) for key, item in present}
    if isinstance(value, list) and hasattr(kind, "item_type"):  # a map comes as a list of pairs
        return {str(key): _as_json(item, kind.item_type) for key, item in value}
    if isinstance(value, list):
        return [_as_json(item, kind.value_type) for item in value]
    if isinstance(value, bytes):  # some writers do not mark their strings as text
        return value.decode(errors="surrogateescape")
    if isinstance(value, datetime) and value.time() == time() and not value.tzinfo:
        return value.date().isoformat()  # Arrow's JSON reader turns "2024-05-17" into a timestamp
    if isinstance(value, date | time):
        return value.isoformat()
    return float(value) if isinstance(value, Decimal) else value
