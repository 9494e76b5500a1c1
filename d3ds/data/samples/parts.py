"""A named source as a map-style dataset: plain text cut to length, or conversations."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from d3ds.data.digest import digest_of
from d3ds.data.readers.records import ReadOptions
from d3ds.data.readers.sources import InputFiles
from d3ds.data.remote.array import RemoteArray
from d3ds.data.remote.url import Url
from d3ds.data.samples.packing import SampleTable, load_table, write_table
from d3ds.data.samples.sample import IGNORED, Sample, across
from d3ds.data.tokens.cache import Cache
from d3ds.data.tokens.flat import FlatIndex
from d3ds.data.tokens.token_file import Domain, TokenFile, seals_of


class Segment(NamedTuple):
    """The documents of one source within one token file."""

    file: TokenFile
    domain: Domain
    shard: InputFiles
    options: ReadOptions
    """With `shard`: how to read its records again."""


@dataclass(frozen=True)
class Stats:
    """What a source holds, and what was left out of it."""

    documents: int
    """Texts, or conversations that are trained on."""
    tokens: int
    """In those documents; conversations count as far as `seq_len`."""
    target_tokens: int
    """Terms of the loss in one pass over the samples."""
    truncated: int
    """Conversations that are cut at `seq_len`, and trained on up to there."""
    dropped: int
    """Empty texts, and conversations with no answer within `seq_len`."""
    skipped: int
    """Broken records, under `skip_broken`."""


class Concatenation:
    """Finds an index in sequences laid end to end."""

    def __init__(self, lengths: Iterable[int]) -> None:
        self._starts = list(accumulate(lengths, initial=0))
        self.ends, self.total = self._starts[1:], self._starts[-1]

    def locate(self, index: int) -> tuple[int, int]:
        """Which sequence, and where in it."""
        index = _within(index, self.total)
        which = bisect_right(self._starts, index) - 1
        return which, index - self._starts[which]


def _within(index: int, length: int) -> int:
    if not -length <= index < length:
        raise IndexError(f"index {index} is out of range for {length} samples")
    return int(index) % length


class Part(ABC):
    """One source's samples, which may come from many token files."""

    name: str
    weight: float | None = None
    fingerprint: str
    """Of the tokens, their masks and how they are cut; not of paths, times or the name."""
    seq_len: int
    stats: Stats
    segments: list[Segment]
    packed: bool = False
    """Whether its samples rely on the model to keep conversations or documents apart."""

    @cached_property
    def is_remote(self) -> bool:
        """Whether it reads some token file in place from a server."""
        return any(not s.shard.files and isinstance(s.shard.origin, Url) for s in self.segments)

    def checksum(self) -> str | None:
        """Of other tools' token files on a disk, of which the fingerprint covers a few blocks."""
        files = [segment.file for segment in self.segments if segment.file.manifest is None]
        return digest_of(seals_of(files)) if files and not self.is_remote else None

    def fetch_ahead(self, index: int) -> None:
        """Ask the server for what this sample needs, and do not wait."""
        for file, span in self._spans(index) if self.is_remote else ():
            for array in (file.tokens, file.mask):
                if isinstance(array, RemoteArray):
                    array.fetch_ahead(span)

    def _spans(self, index: int) -> Iterator[tuple[TokenFile, slice]]:
        """Where the sample's tokens lie, in order."""
        raise NotImplementedError

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Sample: ...

    @abstractmethod
    def lengths(self, ids: np.ndarray) -> np.ndarray:
        """[n, 2] from the index alone: each sample's tokens, and the size of its attention.

        That is the sum of the squared lengths of the stretches that attend to themselves.
        """

    @abstractmethod
    def per_sample(self, by_document: list[np.ndarray]) -> np.ndarray:
        """From a value for each document of each segment, the mean over each sample."""


class TextPart(Part):
    """Sample i is tokens [i * seq_len, (i + 1) * seq_len) of all documents in a row."""

    def __init__(
        self,
        name: str,
        segments: list[Segment],
        seq_len: int,
        vocab_size: int,
        separate: bool = False,
    ) -> None:
        self.name, self.packed = name, separate
        self.segments, self.seq_len, self._vocab_size = segments, seq_len, vocab_size
        domains = [segment.domain for segment in segments]
        self._stream = Concatenation(domain.tokens for domain in domains)
        self.fingerprint = self.fingerprint_of([domain.digest for domain in domains])
        self.stats = Stats(
            documents=sum(domain.documents for domain in domains),
            tokens=self._stream.total,
            target_tokens=len(self) * (seq_len - 1),
            truncated=0,
            dropped=sum(domain.dropped for domain in domains),
            skipped=sum(domain.skipped for domain in domains),
        )

    def fingerprint_of(self, digests: list[str]) -> str:
        return digest_of("text", self.seq_len, digests)

    def __len__(self) -> int:
        return self._stream.total // self.seq_len

    def __getitem__(self, index: int) -> Sample:
        ids, filled = np.empty(self.seq_len, np.int64), 0
        for file, span in self._spans(index):
            piece = file.tokens[span]
            if file.manifest is None or file.is_remote:  # only a part of the file has been seen
                file.check_ids(int(piece.min()), int(piece.max()), self._vocab_size)
            ids[filled : filled + len(piece)] = piece
            filled += len(piece)
        if not self.packed:
            return Sample(ids, ids.copy())
        bounds = self._document_bounds(index)
        positions = np.arange(self.seq_len) - np.repeat(bounds[:-1], np.diff(bounds))
        return Sample(ids, np.where(positions == 0, IGNORED, ids), positions)

    def _spans(self, index: int) -> Iterator[tuple[TokenFile, slice]]:
        start = _within(index, len(self)) * self.seq_len
        stop = start + self.seq_len
        while start < stop:
            which, place = self._stream.locate(start)
            file, domain, *_ = self.segments[which]
            count, first = min(stop - start, domain.tokens - place), domain.first_token + place
            yield file, slice(first, first + count)
            start += count

    def lengths(self, ids: np.ndarray) -> np.ndarray:
        sizes = np.tile([self.seq_len, self.seq_len**2], (len(ids), 1))
        for row, index in enumerate(ids.tolist() if self.packed else ()):
            # Every rank asks this of every sample, so a file with no index is not read for it.
            if not any(isinstance(file.index, FlatIndex) for file, _ in self._spans(index)):
                sizes[row, 1] = (np.diff(self._document_bounds(index)) ** 2).sum()
        return sizes

    def _document_bounds(self, index: int) -> np.ndarray:
        """Where documents begin in the sample; and its two ends."""
        bounds, filled = [0], 0
        for file, span in self._spans(index):
            within = file.index.documents_within(span.start, span.stop)
            bounds += (within - span.start + filled).tolist()
            filled += span.stop - span.start
            bounds.append(filled)
        return np.unique(bounds)

    def per_sample(self, by_document: list[np.ndarray]) -> np.ndarray:
        lengths = np.concatenate(
            [
                f.index.lengths[d.first_document : d.first_document + d.documents]
                for f, d, *_ in self.segments
            ]
        ).astype(np.int64)
        values, ends = np.concatenate(by_document), np.cumsum(lengths)
        cuts = np.arange(len(self) + 1) * self.seq_len
        means = (
            np.diff(np.interp(cuts, [0, *ends], [0, *np.cumsum(values * lengths)])) / self.seq_len
        )
        # A sample inside one document has its very value, so that ties stay ties.
        first, last = (np.searchsorted(ends, at, side="right") for at in (cuts[:-1], cuts[1:] - 1))
        return np.where(first == last, values[first], means)


class ChatPart(Part):
    """A sample is one conversation cut at `seq_len` or, with packing, several."""

    def __init__(
        self, name: str, segments: list[Segment], seq_len: int, packing: bool, cache: Cache
    ) -> None:
        self.name, self.packed = name, packing
        self.segments, self.seq_len = segments, seq_len
        self._tables = [self._table(segment, cache) for segment in segments]
        self._samples = Concatenation(map(len, self._tables))
        domains = [segment.domain for segment in segments]
        self.fingerprint = digest_of("chat", seq_len, packing, [d.digest for d in domains])
        counts = sum((table.counts for table in self._tables), Counter[str]())
        self.stats = Stats(
            documents=counts["documents"],
            tokens=counts["tokens"],
            target_tokens=counts["target_tokens"],
            truncated=counts["truncated"],
            dropped=counts["dropped"],
            skipped=sum(domain.skipped for domain in domains),
        )

    def _table(self, segment: Segment, cache: Cache) -> SampleTable:
        file, domain, *_ = segment
        key = digest_of(domain.digest, self.seq_len, self.packed)
        write = partial(
            write_table, file=file, domain=domain, seq_len=self.seq_len, packing=self.packed
        )
        return cache.once(f"samples/{key}", load_table, write)

    def __len__(self) -> int:
        return self._samples.total

    def __getitem__(self, index: int) -> Sample:
        chats = [_conversation(file, span) for file, span in self._spans(index)]
        if not self.packed:
            return chats[0]
        return Sample(
            np.concatenate([chat.input_ids for chat in chats]),
            np.concatenate([chat.labels for chat in chats]),
            np.concatenate([np.arange(len(chat.input_ids)) for chat in chats]),
        )

    def per_sample(self, by_document: list[np.ndarray]) -> np.ndarray:
        pairs = zip(self._tables, by_document, strict=True)
        return np.array(
            [values[table[n]].mean() for table, values in pairs for n in range(len(table))]
        )

    def lengths(self, ids: np.ndarray) -> np.ndarray:
        measures = [
            partial(self._lengths_in, *pair)
            for pair in zip(self.segments, self._tables, strict=True)
        ]
        return across(measures, self._samples.ends, ids)

    def _lengths_in(self, segment: Segment, table: SampleTable, places: np.ndarray) -> np.ndarray:
        firsts = table.bounds[:][places]
        counts = table.bounds[:][places + 1] - firsts
        starts = np.cumsum(counts) - counts
        members = table.members[:][np.repeat(firsts - starts, counts) + np.arange(counts.sum())]
        whole = segment.file.index.lengths[:][segment.domain.first_document + members]
        cut = np.minimum(whole, self.seq_len).astype(np.int64)
        return np.add.reduceat(np.column_stack([cut, cut**2]), starts)

    def _spans(self, index: int) -> Iterator[tuple[TokenFile, slice]]:
        which, place = self._samples.locate(index)
        file, domain, *_ = self.segments[which]
        for number in self._tables[which][place]:
            document = domain.first_document + number
            start = file.index.first_token(document)
            yield file, slice(start, start + min(int(file.index.lengths[document]), self.seq_len))


def _conversation(file: TokenFile, span: slice) -> Sample:
    assert file.mask is not None
    ids = file.tokens[span].astype(np.int64)
    labels = np.where(file.mask[span], ids, IGNORED)
    labels[0] = IGNORED  # or the conversation packed before this one would have to predict it
    return Sample(ids, labels)
