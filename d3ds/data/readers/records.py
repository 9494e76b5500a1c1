"""Defines a record, its limits and its errors, and looks up its fields."""

import ast
import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

from d3ds.config.limits import is_deeper_than
from d3ds.errors import D3dsError

MAX_RECORD_CHARS = 32 * 2**20
MAX_DEPTH = 100
TOO_LONG = f"the record is longer than the limit of {MAX_RECORD_CHARS:,} characters"
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_DEPTH} levels"

Record = dict[str, Any]


class BrokenRecord(Exception):
    """One record is unreadable, and can be skipped. Whoever catches this adds the file and line."""


Numbered = tuple[int, Record | BrokenRecord]
"""Readers yield a line or row number, with the record that starts there or with its error."""


class BrokenFile(Exception):
    """The next record cannot be found after this error, so it cannot be skipped."""

    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line


class EmptyShard(D3dsError):
    """A shard has no document. Among other shards that is only worth a warning."""


@dataclass(frozen=True)
class ReadOptions:
    """These options, a file's content and the tokenizer together decide the file's tokens."""

    text_field: str | None = None
    domain_field: str | None = None
    skip_broken: bool = False
    score_field: str | None = None
    """This field is a score, even if it has the name of a training flag such as `weight`."""
    text_columns: ClassVar[re.Pattern[str] | None] = None
    """A subclass that sets this reads all of a table's columns. One of these marks CSV's header."""

    @property
    def text_key(self) -> str:
        return self.text_field or "text"


def plain_name(name: str) -> str:
    return name.strip().lower()


def is_missing(value: Any) -> bool:
    """pandas stores an empty cell as NaN, and Python's `json` writes that out."""
    return value is None or (isinstance(value, float) and not math.isfinite(value))


def field(record: Record, name: str) -> Any:
    """Return a field's value, or None. Letter case is ignored, and dots lead into objects."""
    if not is_missing(value := record.get(name)):
        return value
    wanted = plain_name(name)
    for key, value in record.items():
        if not is_missing(value) and plain_name(key) == wanted:
            return value
    outer, dot, inner = name.partition(".")
    nested = unpacked(field(record, outer)) if dot else None
    return field(nested, inner) if isinstance(nested, dict) else None


def with_plain_names(record: Record) -> Record:
    """Return the fields that have a value, under lower-case names. `text` wins over `Text`."""
    fields: Record = {}
    for key, value in record.items():
        if not is_missing(value) and ((name := plain_name(key)) == key or name not in fields):
            fields[name] = value
    return fields


def unpacked(value: Any) -> Any:
    """Parse a list or object that a string holds as JSON or as a Python literal, as in CSV."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return within_depth(json.loads(value, strict=False))
    except RecursionError:
        raise BrokenRecord(TOO_DEEP) from None
    except ValueError:
        pass
    # A list that pandas read from Parquet is a NumPy array, which prints with no commas. Python
    # would join its strings into one, so only objects are taken from such a list.
    if not re.search(r"""\[\s*(['"])(?:(?!\1)[^\\]|\\.)*\1\s+['"]""", value):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            parsed = ast.literal_eval(re.sub(r"\}\n *\{", "}, {", value.strip()))
            return within_depth(json.loads(json.dumps(parsed)))
    return value


def map_values(value: Any, change: Callable[[Any], Any], *, keys: bool = False) -> Any:
    """Copy nested lists and objects, and apply `change` to each leaf."""
    if isinstance(value, dict):
        return {
            change(key) if keys else key: map_values(item, change, keys=keys)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [map_values(item, change, keys=keys) for item in value]
    return change(value)


def within_depth(value: Any) -> Any:
    if is_deeper_than(value, MAX_DEPTH):
        raise BrokenRecord(TOO_DEEP)
    return value


def checked_text(text: str) -> str:
    if len(text) > MAX_RECORD_CHARS:
        raise BrokenRecord(TOO_LONG)
    try:
        text.encode()
    except UnicodeEncodeError as error:  # readers turn bytes that are not UTF-8 into surrogates
        before = text[max(0, error.start - 20) : error.start]
        raise BrokenRecord(f"the text after {before!r} is not valid UTF-8") from None
    return text


def kind_of(value: Any) -> str:
    """Name a value's type in the words of JSON, for messages."""
    names = {dict: "an object", list: "a list", str: "text", bool: "true or false"}
    names |= {int: "a number", float: "a number", type(None): "missing"}
    return names.get(type(value), type(value).__name__)


def text_of(record: Record, name: str) -> str:
    value = field(record, name)
    if value is None:
        raise BrokenRecord(f"{_absent(record, name)}. Name the text with text_field (--text-field)")
    if not isinstance(value, str):
        raise BrokenRecord(f"the field '{name}' is {kind_of(value)}, not text")
    return checked_text(value)


def domain_of(record: Record, name: str) -> str:
    value = field(record, name)
    if value is None or not str(value).strip():
        raise BrokenRecord(f"{_absent(record, name)}, so it has no domain")
    if not isinstance(value, str | int | float):
        raise BrokenRecord(f"the field '{name}' is {kind_of(value)}, not the name of a domain")
    return checked_text(str(value).strip())


def score_of(record: Record, name: str) -> float:
    value = field(record, name)
    if value is None:
        raise BrokenRecord(f"{_absent(record, name)}, so it has no score")
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and math.isfinite(float(value)):
            return float(value)
    raise BrokenRecord(f"the score '{name}' is {repr(value)[:40]}, which is no finite number")


def _absent(record: Record, name: str) -> str:
    if record.get(name) is not None and is_missing(record[name]):
        return f"the field '{name}' is {record[name]}, which is no value"
    fields = ", ".join(repr(key[:40]) for key in list(record)[:12]) or "none"
    return f"the record has no value for '{name}' (its fields: {fields})"
