"""Turns the records of files into texts that are ready for the tokenizer."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import IO, NamedTuple, cast

import numpy as np

from d3ds.console import log
from d3ds.data.chat.branches import Branch
from d3ds.data.chat.flags import rejecting_flag, without_flags
from d3ds.data.chat.render import ChatFormat
from d3ds.data.chat.template import Span
from d3ds.data.fields import RECORD_FLAGS, shape_among
from d3ds.data.readers import TEXT_DOCUMENT_CHARS, Reader
from d3ds.data.readers.records import (
    BrokenRecord,
    EmptyShard,
    ReadOptions,
    Record,
    domain_of,
    field,
    plain_name,
    score_of,
    text_of,
    with_plain_names,
)
from d3ds.data.readers.sources import InputFiles
from d3ds.data.remote.url import DataPath, Url
from d3ds.data.tokens.tokenizer import Tokenizer
from d3ds.errors import D3dsError
from d3ds.files import reading

MAX_DOMAINS = 1000
_WARNINGS = 10
_FILES_AHEAD = 16


class Location(NamedTuple):
    """A record's file number within its shard, and its line and item as in `Origin`."""

    file: int
    line: int
    item: int


LOCATION = np.dtype([("file", "<u4"), ("line", "<u8"), ("item", "<u4")])


class Document(NamedTuple):
    """One text or conversation, ready for the tokenizer."""

    domain: str | None
    text: str
    spans: list[Span] | None
    """A conversation has the spans of characters to train on. Plain text has None."""
    location: Location
    score: float | None = None
    earlier: Sequence[Branch] = ()
    """A conversation's branches before its last, which `text` and `spans` hold."""


@dataclass
class DocumentReader:
    """Reads shards one after another, and counts the records that it leaves out."""

    tokenizer: Tokenizer
    options: ReadOptions
    advance: Callable[[int], None] = lambda _: None
    """This is called with the number of bytes that were read since its last call."""
    score_field: str | None = None

    def __post_init__(self) -> None:
        named = (self.options.text_field, self.options.domain_field, self.options.score_field)
        self._fields_named_like_flags = {plain_name(name) for name in named if name} & RECORD_FLAGS
        self._domains: set[str] = set()
        self._is_chat: bool | None = None
        self._continues_rendered = False
        self.dropped = self.skipped = 0
        self.notes: Counter[str] = Counter()
        """For each warning about conversations, this counts how many it applies to."""
        self.warnings: list[str] = []
        """The warnings are stored with the tokens, since the reading process may show none."""

    def read(self, shard: InputFiles) -> Iterator[Document]:
        found, skipped_before, dropped_before = False, self.skipped, self.dropped
        for file, path in enumerate(shard.files):
            if file + _FILES_AHEAD < len(shard.files) and isinstance(path, Url):
                cast(Url, shard.files[file + _FILES_AHEAD]).fetch_ahead()
            with reading(path):
                raw = path.open("rb")
            with raw:
                for document in self._read_file(file, path, raw):
                    found = True
                    yield document
        if not found:
            if broken := self.skipped - skipped_before:
                raise D3dsError(f"{shard.origin}: all {broken:,} records are broken")
            cause = " to train on" if self.dropped > dropped_before else ""
            raise EmptyShard(f"{shard.origin}: it is empty, with no text{cause}")

    def _read_file(self, file: int, path: DataPath, raw: IO[bytes]) -> Iterator[Document]:
        also = [*RECORD_FLAGS, *filter(None, [self.score_field])]
        reader, done = Reader(path, raw, self.options, also), 0
        self._is_chat, self._continues_rendered = None, False
        location = Location(file, 0, 0)
        for count, (number, record) in enumerate(reader):
            location = Location(file, number, location.item + 1 if number == location.line else 1)
            try:
                document = self._document(record, location)
            except BrokenRecord as error:
                self._skip(f"{reader.place(number)}: {error}")
                continue
            if len(self._domains) > MAX_DOMAINS:
                raise D3dsError(
                    f"{reader.place(number)}: the field '{self.options.domain_field}' has more "
                    f"than {MAX_DOMAINS:,} values, too many for domains"
                )
            if document.text and self.score_field and isinstance(record, dict):
                try:  # never skipped: the tokens are made, and each document needs its score
                    yield document._replace(score=score_of(record, self.score_field))
                except BrokenRecord as error:
                    raise D3dsError(f"{reader.place(number)}: {error}") from None
            elif document.text:
                yield document
            else:
                self.dropped += 1
            if count % 256 == 0:
                self.advance(raw.tell() - done)
                done = raw.tell()
        self.advance(path.stat().st_size - done)

    def _document(self, record: Record | BrokenRecord, location: Location) -> Document:
        if isinstance(record, BrokenRecord):
            raise record
        is_chat = self._is_chat
        if is_chat is None:  # a file's first good record decides, so a stray field changes nothing
            is_chat = self._starts_conversations(record)
        fields, spans, domain, earlier = record, None, None, list[Branch]()
        if self._fields_named_like_flags:
            fields = without_flags(record, self._fields_named_like_flags, is_chat=is_chat)
        if is_chat:
            *earlier, (text, spans) = self._chat_format.format_record(fields, self.notes)
        else:
            text = self._escaped(text_of(record, self.options.text_key))
            text = "" if rejecting_flag(with_plain_names(fields), is_chat=False) else text
        if self.options.domain_field:
            self._domains.add(domain := domain_of(record, self.options.domain_field))
        self._is_chat = is_chat
        return Document(domain, text, spans, location, earlier=earlier)

    def _escaped(self, text: str) -> str:
        """Escape the control tokens of plain text, unless a chat template has written it."""
        control = self.tokenizer.control_tokens
        is_rendered = self._continues_rendered or text.lstrip().startswith(control.tokens)
        # A long text file comes in pieces, which begin and end anywhere.
        self._continues_rendered = is_rendered and len(text) >= TEXT_DOCUMENT_CHARS
        return text if is_rendered else control.escape_document(text)

    def _starts_conversations(self, record: Record) -> bool:
        if self.options.text_field:
            return False
        if field(record, "text") is None:  # then one that lacks a value is a broken conversation
            return shape_among(map(plain_name, record)) is not None
        if (shape := shape_among(with_plain_names(record))) and field(record, "text"):
            log.info("reading %s as a conversation, and not the field 'text'", " and ".join(shape))
        return shape is not None

    @cached_property
    def _chat_format(self) -> ChatFormat:
        return ChatFormat(self.tokenizer)

    def _skip(self, problem: str) -> None:
        if not self.options.skip_broken:
            raise D3dsError(
                f"{problem}. To skip such records, set skip_broken (--skip-broken)"
            ) from None
        self.skipped += 1
        if self.skipped <= _WARNINGS:
            log.warning("skipped %s", problem)
            self.warnings.append(f"skipped {problem}")
