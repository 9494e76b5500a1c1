"""The rows of a Parquet file, as the records that JSON lines of the same data would give."""

from collections.abc import Iterator, Sequence
from datetime import date, datetime, time
from decimal import Decimal
from typing import IO, Any

from d3ds.data.chat.conversations import shape_of
from d3ds.data.chat.unread import names_content
from d3ds.data.readers.streams import BrokenFile, Numbered
from d3ds.data.readers.tables import has_content, no_content, used_columns
from d3ds.data.records import ReadOptions, plain_name
from d3ds.extras import MissingExtraError, require


def read_parquet(raw: IO[bytes], options: ReadOptions, also: Sequence[str]) -> Iterator[Numbered]:
    try:
        require("pyarrow", "Parquet")
    except MissingExtraError as error:
        raise BrokenFile(str(error)) from None
    import pyarrow.parquet

    is_corrected = options.rules > 1
    try:
        file = pyarrow.parquet.ParquetFile(
            raw, buffer_size=2**20, pre_buffer=False, page_checksum_verification=is_corrected
        )
        columns = file.schema_arrow.names
        if not file.metadata.num_rows:
            return
        if not has_content(columns, options):
            raise no_content(columns, options)
        more = {plain_name(form) for name in also for form in (name, name.split(".")[0])}
        if not options.text_field and shape_of(dict.fromkeys(columns, True)):
            more |= set(filter(names_content, map(plain_name, columns)))  # to warn of them
        used = [name for name in columns if plain_name(name) in used_columns(options) | more]
        types = {column.name: column.type for column in file.schema_arrow}
        batches = file.iter_batches(256, columns=used, use_threads=False)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            if is_corrected:
                row = {name: _as_json(value, types[name]) for name, value in row.items()}
            yield number, row
    except pyarrow.ArrowException as error:
        raise BrokenFile(f"this Parquet file is damaged ({error})") from None


def _as_json(value: Any, kind: Any) -> Any:
    """`value`, whose Arrow type is `kind`, in the types of JSON."""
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
