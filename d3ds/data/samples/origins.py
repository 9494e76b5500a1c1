"""Maps a sample to the files and lines of its documents, and a document to its samples.

Beside each token file in the cache lies a table with each document's location. It holds a file's
number in its shard and no path, so a moved or copied file shares the entry and keeps its name.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from d3ds.data.prefix import member
from d3ds.data.remote.url import real_name
from d3ds.data.samples.conversations import ChatDataset
from d3ds.data.samples.packing import NEIGHBOURHOOD
from d3ds.data.samples.parts import Concatenation, Extent, SourceDataset
from d3ds.data.tokens.documents import LOCATION, Location
from d3ds.data.tokens.flat import FlatIndex
from d3ds.data.tokens.mapped import MappedArray
from d3ds.data.tokens.token_file import LOCATIONS


class Origin(NamedTuple):
    """The file and the line at which a document begins."""

    file: str
    line: int
    """Lines count from 1. In Parquet and Arrow this is the row.

    In a token file it is the document's number or, without an index, that of its first token.
    """
    item: int = 1
    """Items count from 1 among the records that begin on that line, as in a JSON array."""

    def as_json(self) -> dict[str, Any]:
        fields = {"file": self.file, "line": self.line}
        return fields | {"item": self.item} if self.item > 1 else fields


class DocumentSpan(NamedTuple):
    """The tokens `start` to `stop` of a sample, which all belong to one document."""

    sample: int
    start: int
    stop: int
    origin: Origin


class Origins:
    """Looks up the documents of one part's samples by bisection, without reading its files."""

    def __init__(self, part: SourceDataset) -> None:
        self._part = part
        self.documents = [
            (_FlatDocuments if extent.shard.is_flat else Documents)(extent)
            for extent in part.extents
        ]

    def in_sample(self, sample: int) -> list[DocumentSpan]:
        """Return the pieces of a sample in order. `sample` is numbered within its source."""
        if isinstance(self._part, ChatDataset):
            return list(self._conversations_in(self._part, sample))
        seq_len, pieces, start = self._part.seq_len, [], 0
        while start < seq_len:
            which, token = self._tokens.locate(sample * seq_len + start)
            documents = self.documents[which]
            number = documents.holding_token(token)
            stop = min(seq_len, start + documents.end(number) - token)
            pieces.append(DocumentSpan(sample, start, stop, documents.origin(number)))
            start = stop
        return pieces

    def of_document(self, origin: Origin) -> list[DocumentSpan] | None:
        """Return the pieces that a document fills, or None if the source has no such document.

        The list is empty if no sample holds the document, as with text after the last full sample.
        """
        found = list(self.numbers_of(origin))
        return [piece for pair in found for piece in self.pieces_of(*pair)] if found else None

    def numbers_of(self, origin: Origin) -> Iterator[tuple[int, int]]:
        """Yield the index in `documents` of each extent that has a document, and its number."""
        for which, file in self.files.get(real_name(origin.file), ()):
            number = self.documents[which].find(Location(file, origin.line, origin.item))
            if number is not None:
                yield which, number

    @cached_property
    def files(self) -> dict[str, list[tuple[int, int]]]:
        """Map each file's real name to pairs of (index in `documents`, number in its shard)."""
        found = defaultdict(list)
        for which, (_, _, shard, _) in enumerate(self._part.extents):
            for number, path in enumerate(shard.files):
                found[real_name(path)].append((which, number))
            if not shard.files:
                for suffix in ("", ".bin", ".idx"):
                    found[real_name(member(shard.origin, suffix))].append((which, 0))
        return found

    @cached_property
    def _tokens(self) -> Concatenation:
        return Concatenation(extent.domain.tokens for extent in self._part.extents)

    def _conversations_in(self, part: ChatDataset, sample: int) -> Iterator[DocumentSpan]:
        start = 0
        for which, number, length in part.conversations_in(sample):
            yield DocumentSpan(sample, start, start + length, self.documents[which].origin(number))
            start += length

    def pieces_of(self, which: int, number: int) -> list[DocumentSpan]:
        part, documents = self._part, self.documents[which]
        origin = documents.origin(number)
        if isinstance(part, ChatDataset):
            table, among = part._tables[which], number // NEIGHBOURHOOD
            first = bisect_left(table.members[:], among, key=lambda n: n // NEIGHBOURHOOD)
            at = first + np.flatnonzero(table.members[first : first + NEIGHBOURHOOD] == number)
            if not len(at):
                return []
            sample = part._samples._starts[which] + bisect_right(table.bounds[:], at[0]) - 1
            return [piece for piece in self.in_sample(sample) if piece.origin == origin]
        seq_len, before = part.seq_len, self._tokens._starts[which]
        start, stop = before + documents.start(number), before + documents.end(number)
        return [
            DocumentSpan(n, max(start - n * seq_len, 0), min(stop - n * seq_len, seq_len), origin)
            for n in range(start // seq_len, min(-(-stop // seq_len), len(part)))
            if stop > start
        ]


class Documents:
    """Locates one domain's documents, numbered from 0, in the tokens and in the input files."""

    def __init__(self, extent: Extent) -> None:
        self._segment = extent
        self._file, self._shard = extent.file, extent.shard
        self._first, self._numbers = extent.domain.first_document, range(extent.domain.documents)

    def start(self, number: int) -> int:
        """Return its first token within the domain. A document may have several sequences."""
        sequence = int(self._file.index.documents[self._first + number])
        return self._file.index.first_token(sequence) - self._segment.domain.first_token

    def end(self, number: int) -> int:
        return self.start(number + 1)

    def holding_token(self, token: int) -> int:
        return bisect_right(self._numbers, token, key=self.start) - 1

    def origin(self, number: int) -> Origin:
        file, line, item = self._location(number)
        return Origin(str(self._shard.contents[file].absolute()), line, item)

    def find(self, location: Location) -> int | None:
        number = bisect_left(self._numbers, location, key=self._location)
        return number if number in self._numbers and self._location(number) == location else None

    def _location(self, number: int) -> Location:
        if not self._shard.files:
            return Location(0, self._first + number + 1, 1)
        return Location(*self._locations[self._first + number].tolist())

    @cached_property
    def _locations(self) -> MappedArray:
        path, count = self._file.tokens.path.with_suffix(LOCATIONS), len(self._file.index.lengths)
        assert isinstance(path, Path)  # in the cache
        return MappedArray(path, LOCATION, count)


class _FlatDocuments(Documents):
    """Numbers a flat file's documents by their first tokens, since counting would read it all."""

    @property
    def _index(self) -> FlatIndex:
        return cast(FlatIndex, self._file.index)

    def start(self, number: int) -> int:
        return number

    def end(self, number: int) -> int:
        return self._index.document_end(number)

    def holding_token(self, token: int) -> int:
        return self._index.document_start(token)

    def find(self, location: Location) -> int | None:
        token = location.line - 1
        is_inside = location.item == 1 and token < self._segment.domain.tokens
        return token if is_inside and self.holding_token(token) == token else None
