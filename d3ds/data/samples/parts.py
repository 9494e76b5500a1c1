"""A named source as a map-style dataset: plain text cut to length, or conversations."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np

from d3ds.data.digest import digest_of
from d3ds.data.readers.records import ReadOptions
from d3ds.data.readers.sources import InputFiles
from d3ds.data.remote.array import RemoteArray
from d3ds.data.remote.url import Url
from d3ds.data.samples.packing import SampleTable, load_table, write_table
from d3ds.data.samples.prefixes import WIDTH, load_signatures, write_signatures
from d3ds.data.samples.sample import IGNORED, Sample, across
from d3ds.data.tokens.cache import Cache
from d3ds.data.tokens.flat import FlatIndex
from d3ds.data.tokens.forks import Forks, Marked, forks_by_document, unfolded
from d3ds.data.tokens.mapped import MappedArray
from d3ds.data.tokens.token_file import Domain, TokenFile, checksums_of
from d3ds.rows import codes_of, piece_of, pieces_in, samples_of, spans_of, uncut


class Extent(NamedTuple):
    """The documents of one source within one token file."""

    file: TokenFile
    domain: Domain
    shard: InputFiles
    options: ReadOptions
    """These and `shard` say how to read its records again."""


class Cut(NamedTuple):
    """How a source is cut into samples. A greater one is coarser."""

    seq_len: int = 0
    packed: bool = False
    """Whether a sample holds several conversations."""


@dataclass(frozen=True)
class Stats:
    """What a source holds, and what was left out of it."""

    documents: int
    """Texts, or conversations that are trained on."""
    tokens: int
    """The tokens of those documents; each branch of a conversation counts, as far as `seq_len`."""
    target_tokens: int
    """Terms of the loss in one pass over the samples."""
    truncated: int
    """Conversations that are cut at `seq_len`, and trained on up to there."""
    dropped: int
    """The number of empty texts, and of conversations with no answer within `seq_len`."""
    skipped: int
    """Broken records, under `skip_broken`."""
    branched: int = 0
    """Conversations that are trained in several branches."""


class Concatenation:
    """Finds an index in sequences laid end to end."""

    def __init__(self, lengths: Iterable[int]) -> None:
        self._starts = list(accumulate(lengths, initial=0))
        self.ends, self.total = self._starts[1:], self._starts[-1]

    def locate(self, index: int) -> tuple[int, int]:
        """Return the number of the sequence, and the index within it."""
        index = _within(index, self.total)
        which = bisect_right(self._starts, index) - 1
        return which, index - self._starts[which]


def _within(index: int, length: int) -> int:
    if not -length <= index < length:
        raise IndexError(f"index {index} is out of range for {length} samples")
    return int(index) % length


class SourceDataset(ABC):
    """One source's samples, which may come from many token files."""

    name: str
    weight: float | None = None
    fingerprint: str
    """A hash of the tokens, their masks and how they are cut; not of paths or the name."""
    content: str
    """Like `fingerprint`, but the same however the tokens are cut."""
    seq_len: int
    stats: Stats
    extents: list[Extent]
    packed: bool = False
    """Whether its samples rely on the model to keep conversations or documents apart."""

    @cached_property
    def is_remote(self) -> bool:
        """Whether it reads some token file in place from a server."""
        return any(not s.shard.files and isinstance(s.shard.origin, Url) for s in self.extents)

    @property
    def has_branches(self) -> bool:
        return self.stats.branched > 0

    @property
    def cut(self) -> Cut:
        return Cut(self.seq_len)

    @cached_property
    def files(self) -> list[str]:
        """A hash of the tokens of each of its files."""
        return [extent.domain.digest for extent in self.extents]

    @property
    def sample_tokens(self) -> int:
        """The tokens of all its samples, without padding."""
        return self.stats.tokens

    def recut(self, cut: Cut) -> "SourceDataset":
        """Return the same source, cut into other samples."""
        raise NotImplementedError

    def overlaps(self, samples: np.ndarray, cut: Cut) -> tuple[np.ndarray, np.ndarray]:
        """Pair each index into `samples` with each sample of `cut` that shares a token with it."""
        raise NotImplementedError

    def checksum(self) -> str | None:
        """Hash other tools' token files whole, as the fingerprint covers only a few blocks."""
        files = [extent.file for extent in self.extents if extent.file.manifest is None]
        return digest_of(checksums_of(files)) if files and not self.is_remote else None

    def fetch_ahead(self, index: int) -> None:
        """Ask the server for what this sample needs, and do not wait."""
        for file, span in self._spans(index) if self.is_remote else ():
            for array in (file.tokens, file.mask):
                if isinstance(array, RemoteArray):
                    array.fetch_ahead(span)

    def _spans(self, index: int) -> Iterator[tuple[TokenFile, slice]]:
        """Yield where the sample's tokens lie, in order."""
        raise NotImplementedError

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Sample: ...

    @abstractmethod
    def lengths(self, ids: np.ndarray) -> np.ndarray:
        """Return [n, 2] from the index alone: each sample's tokens, and its attention's size.

        That is the sum of the squared lengths of the stretches that attend to themselves.
        """

    def row_counts(self, ids: np.ndarray) -> np.ndarray:
        """Return [n, 1]: the number of each sample's `rows`."""
        return np.ones((len(ids), 1), np.int64)

    def signatures(self, ids: np.ndarray) -> np.ndarray:
        """Return the signatures of these samples' prefixes, without reading them. 0 is unknown."""
        return np.zeros((len(ids), WIDTH), np.uint32)

    @abstractmethod
    def per_sample(self, by_document: list[np.ndarray]) -> np.ndarray:
        """Average over each sample the values that are given for each file's documents."""


class TextDataset(SourceDataset):
    """Sample i is tokens [i * seq_len, (i + 1) * seq_len) of all documents in a row."""

    def __init__(
        self,
        name: str,
        extents: list[Extent],
        seq_len: int,
        vocab_size: int,
        separate: bool = False,
    ) -> None:
        self.name, self.packed = name, separate
        self.extents, self.seq_len, self._vocab_size = extents, seq_len, vocab_size
        domains = [extent.domain for extent in extents]
        self._stream = Concatenation(domain.tokens for domain in domains)
        self.fingerprint, self.content = (
            self.fingerprint_of(self.files),
            digest_of("text", self.files),
        )
        self.stats = Stats(
            documents=sum(domain.documents for domain in domains),
            tokens=self._stream.total,
            target_tokens=len(self) * (seq_len - 1),
            truncated=0,
            dropped=sum(domain.dropped for domain in domains),
            skipped=sum(domain.skipped for domain in domains),
        )

    @property
    def sample_tokens(self) -> int:
        return len(self) * self.seq_len

    def recut(self, cut: Cut) -> SourceDataset:
        return TextDataset(self.name, self.extents, cut.seq_len, self._vocab_size, self.packed)

    def overlaps(self, samples: np.ndarray, cut: Cut) -> tuple[np.ndarray, np.ndarray]:
        firsts = samples * self.seq_len // cut.seq_len
        ends = -(-(samples + 1) * self.seq_len // cut.seq_len)
        return _ranges(firsts, np.minimum(ends, self._stream.total // cut.seq_len))

    def fingerprint_of(self, digests: list[str]) -> str:
        return digest_of("text", self.seq_len, digests)

    def __len__(self) -> int:
        return self._stream.total // self.seq_len

    def __getitem__(self, index: int) -> Sample:
        """Read a sample. `index` may carry the codes of a shift and a piece."""
        number, count = piece_of(index)
        if self.is_remote and count > 1:  # one cached request serves all of a sample's pieces
            ids = self._tokens(uncut(index)).reshape(count, -1)[number].copy()
        else:
            ids = self._tokens(index)
        if not self.packed:
            return Sample(ids, ids.copy())
        bounds = self._document_bounds(index)
        positions = np.arange(len(ids)) - np.repeat(bounds[:-1], np.diff(bounds))
        return Sample(ids, np.where(positions == 0, IGNORED, ids), positions)

    def fetch_ahead(self, index: int) -> None:
        super().fetch_ahead(uncut(index))

    def _tokens(self, index: int) -> np.ndarray:
        runs = []
        for file, span in self._spans(index):
            runs.append(file.tokens[span])
            if file.manifest is None or file.is_remote:  # only a part of the file has been seen
                file.check_ids(int(runs[-1].min()), int(runs[-1].max()), self._vocab_size)
        return np.concatenate(runs, dtype=np.int64, casting="unsafe")

    def _spans(self, index: int) -> Iterator[tuple[TokenFile, slice]]:
        size, length = len(self), self.seq_len
        ranges: list[list[int]] = []
        for sample, span in spans_of(index, _within(samples_of(index), size), size, length):
            if ranges and sample:  # it follows on, so one read serves both
                ranges[-1][1] += span.stop
            else:
                ranges.append([sample * length + span.start, sample * length + span.stop])
        for start, stop in ranges:
            while start < stop:
                which, place = self._stream.locate(start)
                file, domain, *_ = self.extents[which]
                count, first = min(stop - start, domain.tokens - place), domain.first_token + place
                yield file, slice(first, first + count)
                start += count

    def lengths(self, ids: np.ndarray) -> np.ndarray:
        length = self.seq_len // pieces_in(ids)
        sizes = np.tile([length, length**2], (len(ids), 1))
        for row, index in enumerate(ids.tolist() if self.packed else ()):
            # Every rank asks this of every sample, so a file with no index is not read for it.
            if not any(isinstance(file.index, FlatIndex) for file, _ in self._spans(index)):
                sizes[row, 1] = (np.diff(self._document_bounds(index)) ** 2).sum()
        return sizes

    def _document_bounds(self, index: int) -> np.ndarray:
        """Return where documents begin in the sample, and its two ends."""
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
                for f, d, *_ in self.extents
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


class ChatDataset(SourceDataset):
    """A sample is one conversation or, with packing, several. Each branch is cut at `seq_len`."""

    def __init__(
        self, name: str, extents: list[Extent], seq_len: int, packing: bool, cache: Cache
    ) -> None:
        self.name, self.packed = name, packing
        self.extents, self.seq_len = extents, seq_len
        self._cache, self._owners = cache, dict[Cut, np.ndarray]()
        self._tables = [self._table(extent, cache) for extent in extents]
        self._samples = Concatenation(map(len, self._tables))
        domains = [extent.domain for extent in extents]
        self.fingerprint = digest_of("chat", seq_len, packing, self.files)
        self.content = digest_of("chat", self.files)
        counts = sum((table.counts for table in self._tables), Counter[str]())
        self.stats = Stats(
            documents=counts["documents"],
            tokens=counts["tokens"],
            target_tokens=counts["target_tokens"],
            truncated=counts["truncated"],
            dropped=counts["dropped"],
            branched=counts["branched"],
            skipped=sum(domain.skipped for domain in domains),
        )

    @property
    def cut(self) -> Cut:
        return Cut(self.seq_len, self.packed)

    def recut(self, cut: Cut) -> "ChatDataset":
        return ChatDataset(self.name, self.extents, cut.seq_len, cut.packed, self._cache)

    def overlaps(self, samples: np.ndarray, cut: Cut) -> tuple[np.ndarray, np.ndarray]:
        if cut not in self._owners:
            members, bounds = self.recut(cut)._conversations
            owners = np.full(sum(extent.domain.documents for extent in self.extents), -1)
            owners[members] = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
            self._owners[cut] = owners
        members, bounds = self._conversations
        rows, places = _ranges(bounds[samples], bounds[samples + 1])
        theirs = self._owners[cut][members[places]]
        return rows[theirs >= 0], theirs[theirs >= 0]

    @cached_property
    def _conversations(self) -> tuple[np.ndarray, np.ndarray]:
        """The conversations of all samples in a row, and where each sample's begin among them."""
        firsts = accumulate((extent.domain.documents for extent in self.extents), initial=0)
        members = [
            first + table.members[:] for first, table in zip(firsts, self._tables, strict=False)
        ]
        counts = np.concatenate([[0], *(np.diff(table.bounds[:]) for table in self._tables)])
        return np.concatenate(members), np.cumsum(counts)

    def _table(self, extent: Extent, cache: Cache) -> SampleTable:
        file, domain, *_ = extent
        key = digest_of(domain.digest, self.seq_len, self.packed)
        write = partial(
            write_table, file=file, domain=domain, seq_len=self.seq_len, packing=self.packed
        )
        return cache.once(f"samples/{key}", load_table, write)

    def __len__(self) -> int:
        return self._samples.total

    def __getitem__(self, index: int) -> Sample:
        chats = [_branches(*stored, self.seq_len) for stored in self._stored(index)]
        if code := codes_of(index):
            return _labelled(*chats[0][code - 1])
        branches = [_labelled(*branch) for chat in chats for branch in chat]
        if len(branches) == 1 and not self.packed:
            return branches[0]
        return Sample(
            np.concatenate([branch.input_ids for branch in branches]),
            np.concatenate([branch.labels for branch in branches]),
            np.concatenate([np.arange(len(branch.input_ids)) for branch in branches]),
            is_branched=len(chats) == 1 < len(branches),
        )

    def stored_tokens(self, index: int) -> np.ndarray:
        """Return a sample's tokens, without the history that its branches repeat."""
        return np.concatenate([file.tokens[span] for file, span in self._spans(index)])

    def conversations_in(self, index: int) -> list[tuple[int, int, int]]:
        """List a sample's conversations: each one's extent, number in that, and tokens here."""
        which, place = self._samples.locate(index)
        table = self._tables[which]
        return [(which, *pair) for pair in zip(table[place], table.tokens_in(place), strict=True)]

    def per_sample(self, by_document: list[np.ndarray]) -> np.ndarray:
        pairs = zip(self._tables, by_document, strict=True)
        return np.array(
            [values[table[n]].mean() for table, values in pairs for n in range(len(table))]
        )

    def lengths(self, ids: np.ndarray) -> np.ndarray:
        return across([partial(_lengths, table) for table in self._tables], self._samples.ends, ids)

    def row_counts(self, ids: np.ndarray) -> np.ndarray:
        measures = [partial(_row_counts, table) for table in self._tables]
        return across(measures, self._samples.ends, ids, columns=1)

    def signatures(self, ids: np.ndarray) -> np.ndarray:
        if self.is_remote:  # hashing would fetch all of it
            return super().signatures(ids)
        if self.has_branches:
            ids = self._first_rows[samples_of(ids)] + (codes_of(ids) - 1).clip(0)
        return self._signatures[:].reshape(-1, WIDTH)[ids]

    @cached_property
    def _first_rows(self) -> np.ndarray:
        counts = self.row_counts(np.arange(len(self)))[:, 0]
        return np.cumsum(counts) - counts

    @cached_property
    def _signatures(self) -> MappedArray:
        """One for each row."""

        def write(path: Path) -> None:
            write_signatures(path, (row for n in range(len(self)) for row in self[n].rows()))

        return self._cache.once(f"signatures/{self.fingerprint}", load_signatures, write)

    def _spans(self, index: int) -> Iterator[tuple[TokenFile, slice]]:
        return ((file, span) for file, span, _ in self._stored(index))

    def _stored(self, index: int) -> Iterator[tuple[TokenFile, slice, Forks]]:
        which, place = self._samples.locate(samples_of(index))
        file, domain, *_ = self.extents[which]
        for number in self._tables[which][place]:
            document = domain.first_document + number
            start, length = file.index.first_token(document), int(file.index.lengths[document])
            forks = forks_by_document(file.index, document, 1).get(0, ())
            yield (
                file,
                slice(start, start + (length if forks else min(length, self.seq_len))),
                forks,
            )


def _lengths(table: SampleTable, ids: np.ndarray) -> np.ndarray:
    places, codes = samples_of(ids), codes_of(ids)
    first, end = (table.starts[:][table.bounds[:][at]] for at in (places, places + 1))
    rows, among = _ranges(first + (codes - 1).clip(0), np.where(codes, first + codes, end))
    lengths, starts = table.lengths[:][among], np.searchsorted(rows, np.arange(len(ids)))
    return np.add.reduceat(np.column_stack([lengths, lengths**2]), starts)


def _row_counts(table: SampleTable, places: np.ndarray) -> np.ndarray:
    """Packed conversations fit in `seq_len` together, so they are one row."""
    first, end = table.bounds[:][places], table.bounds[:][places + 1]
    return np.where(end - first == 1, table.starts[:][end] - table.starts[:][first], 1)[:, None]


def _ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers of all these ranges in a row, each after the index of its range."""
    counts = np.maximum(stops - starts, 0)
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, (starts - np.cumsum(counts) + counts)[rows] + np.arange(len(rows))


def _branches(file: TokenFile, span: slice, forks: Forks, seq_len: int) -> list[Marked]:
    """Read a conversation's branches as far as `seq_len`, less those that then have no target."""
    assert file.mask is not None
    whole = unfolded(file.tokens[span], file.mask[span], forks)
    return [(ids[:seq_len], mask[:seq_len]) for ids, mask in whole if mask[1:seq_len].any()]


def _labelled(ids: np.ndarray, mask: np.ndarray) -> Sample:
    ids = ids.astype(np.int64)
    labels = np.where(mask, ids, IGNORED)
    labels[0] = IGNORED  # or the branch before this one in a row would have to predict it
    return Sample(ids, labels)
