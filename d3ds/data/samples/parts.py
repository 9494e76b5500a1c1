"""A named source as a map-style dataset, and plain text cut to length."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from d3ds.data.digest import digest_of
from d3ds.data.readers.records import ReadOptions
from d3ds.data.readers.sources import InputFiles
from d3ds.data.remote.array import RemoteArray
from d3ds.data.remote.url import Url
from d3ds.data.samples.prefixes import WIDTH
from d3ds.data.samples.sample import IGNORED, Sample
from d3ds.data.tokens.flat import FlatIndex
from d3ds.data.tokens.token_file import Domain, TokenFile, checksums_of
from d3ds.rows import piece_of, pieces_in, samples_of, spans_of, uncut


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
        return ranges(firsts, np.minimum(ends, self._stream.total // cut.seq_len))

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


def ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers of all these ranges in a row, each after the index of its range."""
    counts = np.maximum(stops - starts, 0)
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, (starts - np.cumsum(counts) + counts)[rows] + np.arange(len(rows))
