"""Reads a benchmark: all texts of each record, whatever its fields, and which are its questions."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from d3ds.data.readers import Reader
from d3ds.data.readers.columns import column_forms
from d3ds.data.readers.records import (
    BrokenRecord,
    Numbered,
    ReadOptions,
    Record,
    checked_text,
    plain_name,
    unpacked,
    with_plain_names,
)
from d3ds.data.readers.sources import InputFiles
from d3ds.data.samples.origins import Origin
from d3ds.data.tokens.flat import open_flat
from d3ds.data.tokens.token_file import open_token_file
from d3ds.errors import D3dsError
from d3ds.files import reading
from d3ds.find.blocks import Blocks
from d3ds.find.sources import Sources

_QUESTION = re.compile(
    r"(.*[_ -])?(question|stem|problem|prompt|instruction|input|query|goal|premise|sentence|ctx)"
    r"s?[_ -]?\d*|(question[_ -])?text"
)
_ANSWER = re.compile(
    r"(.*[_ -])?(choice|option|ending|sol|solution|answer|response|output|completion|target)s?"
    r"([_ -]?\d+|[_ -]\w+)?|[a-e]"
)
_ANY, _NONE = re.compile(".*", re.DOTALL), re.compile("(?!)")
_TURNS = "messages|conversations?"
_WRAPPERS = ("examples", "data", "instances", "records", "rows")
_USERS = ("user", "human")


class QueryText(NamedTuple):
    text: str
    is_question: bool


Texts = tuple[QueryText, ...]
Benchmark = dict[Texts, list[Origin]]
"""Each distinct record, with the places of its copies."""


def read_benchmark(
    shards: Iterable[InputFiles],
    sources: Sources,
    text_fields: Iterable[str | None] = (),
    skip_broken: bool = False,
) -> Benchmark:
    """Read these shards. Any token files among them are spelt as those of `sources` are.

    A table's header is known by a question's name, or by one of `text_fields` or of the sources'.
    """
    fields = {*text_fields, *(file.extent.options.text_field for file in sources.files)}
    named = map(re.escape, column_forms(*filter(None, fields)))

    class AnyColumns(ReadOptions):
        text_columns = re.compile("|".join([_QUESTION.pattern, _TURNS, *named]))

    options, benchmark = AnyColumns(skip_broken=skip_broken), Benchmark()
    for shard in shards:
        for origin, texts in _read(shard, options) if shard.files else _spelt(shard, sources):
            benchmark.setdefault(texts, []).append(origin)
    return benchmark


def _read(shard: InputFiles, options: ReadOptions) -> Iterator[tuple[Origin, Texts]]:
    """A single file of plain text has a record on each line. In a folder, each is one record."""
    for path in shard.files:
        with reading(path):
            raw = path.open("rb")
        with raw:
            reader, origin = Reader(path, raw, options), Origin(str(path), 0)
            for line, record in _unwrapped(list(reader)):
                origin = Origin(origin.file, line, origin.item + 1 if line == origin.line else 1)
                try:
                    if isinstance(record, BrokenRecord):
                        raise record
                    if reader.is_plain_text and path == shard.origin:
                        yield from _lines(origin, checked_text(record["text"]))
                    else:
                        yield origin, _texts_of(record)
                except BrokenRecord as error:
                    if not options.skip_broken:
                        raise D3dsError(f"{reader.place(line)}: {error}") from None


def _unwrapped(records: list[Numbered]) -> list[Numbered]:
    """Take the records out of a file that is one object around them, as BIG-bench's tasks are."""
    if len(records) != 1 or isinstance(whole := records[0][1], BrokenRecord):
        return records
    fields = with_plain_names(whole)
    if any(_QUESTION.fullmatch(name) and isinstance(fields[name], str) for name in fields):
        return records
    for items in (fields.get(name) for name in _WRAPPERS):
        if isinstance(items, list) and all(isinstance(i, dict) and not _role_of(i) for i in items):
            return [(records[0][0], item) for item in items]
    return records


def _spelt(shard: InputFiles, sources: Sources) -> Iterator[tuple[Origin, Texts]]:
    if shard.is_flat:
        file = open_flat(shard.origin, shard.dtype, sources.tokenizer().eos_id)
    else:
        file = open_token_file(shard.origin)
        file.check_made_by(sources.tokenizer())
    for domain in file.domains:
        blocks = Blocks(file, domain, shard.is_flat)
        for tokens, bounds, numbers, _ in chain(*map(blocks.read, range(len(blocks)))):
            rows = zip(numbers.tolist(), np.split(tokens, bounds[1:-1]), strict=True)
            for number, branches in groupby(rows, itemgetter(0)):
                origin = Origin(str(shard.contents[0]), domain.first_document + number + 1)
                texts = (sources.vocabulary.text(own) for _, own in branches)
                yield origin, tuple(QueryText(text, True) for text in texts)


def _lines(first: Origin, text: str) -> Iterator[tuple[Origin, Texts]]:
    for number, line in enumerate(text.split("\n"), first.line):
        if line.strip():
            yield Origin(first.file, number), (QueryText(line, True),)


def _texts_of(record: Record) -> Texts:
    """Where no field has a question's name, any but a choice or an answer may be the question."""
    fields = {name: _cell(value) for name, value in record.items()}
    named = tuple(_within(fields, "", _QUESTION))
    return named if any(text.is_question for text in named) else tuple(_within(fields, "", _ANY))


def _cell(value: Any) -> Any:
    """Unpack the choices or the conversation that a table's cell holds as text."""
    parsed = unpacked(value)
    is_texts = isinstance(parsed, list) and all(isinstance(item, str | dict) for item in parsed)
    return parsed if is_texts or isinstance(parsed, dict) else value


def _within(value: Any, name: str, asking: re.Pattern[str]) -> Iterator[QueryText]:
    """Yield a field's texts. Those under a name that `asking` matches are questions.

    Nothing within a choice or an answer is one, nor any turn but the user's first.
    """
    if _ANSWER.fullmatch(name := plain_name(name)) and not _QUESTION.fullmatch(name):
        asking = _NONE
    if isinstance(value, str) and name != "bytes":  # those of an image
        yield QueryText(checked_text(value), bool(asking.fullmatch(name)))
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _within(
                item, key, _ANY if _role_of(value) and asking is not _NONE else asking
            )
    elif isinstance(value, list):
        first = next((item for item in value if _role_of(item) in _USERS), None)
        for item in value:
            yield from _within(
                item, name, _NONE if _role_of(item) and item is not first else asking
            )


def _role_of(value: Any) -> str | None:
    fields = with_plain_names(value) if isinstance(value, dict) else {}
    role = fields.get("role", fields.get("from"))
    return plain_name(role) if isinstance(role, str) else None
