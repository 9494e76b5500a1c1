"""Decides which columns of a CSV, Parquet or Arrow table hold the text or the conversation."""

from d3ds.data.fields import OPTIONAL_FIELDS, SHAPES, shape_among
from d3ds.data.readers.records import BrokenFile, ReadOptions, plain_name


def column_forms(*fields: str) -> set[str]:
    """Return the columns that can hold these fields: `meta.set` or `meta`, for `meta.set`."""
    return {plain_name(form) for name in fields for form in (name, name.partition(".")[0])}


def used_columns(options: ReadOptions) -> set[str]:
    names = [options.text_key, options.domain_field or options.text_key]
    if not options.text_field:
        names += [*OPTIONAL_FIELDS, *(name for shape in SHAPES for name in shape)]
    return column_forms(*names)


def has_conversation(columns: list[str], options: ReadOptions) -> bool:
    return not options.text_field and shape_among(map(plain_name, columns)) is not None


def has_content(columns: list[str], options: ReadOptions) -> bool:
    if options.text_columns:
        return any(options.text_columns.fullmatch(plain_name(name)) for name in columns)
    has_text = not column_forms(options.text_key).isdisjoint(map(plain_name, columns))
    return has_text or has_conversation(columns, options)


def missing_column(columns: list[str], options: ReadOptions) -> BrokenFile:
    found = ", ".join(repr(name[:80]) for name in columns[:12])
    advice = "" if options.text_field else ". Name the text with text_field (--text-field)"
    if options.text_columns:
        advice = "Rename the questions' column, or add a header"
        return BrokenFile(f"no column is called 'question' or 'text' (found {found}). {advice}")
    return BrokenFile(f"no column is called '{options.text_key}' (found {found}){advice}")
