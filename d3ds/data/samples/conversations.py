"""A source of conversations as a map-style dataset."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path

import numpy as np

from d3ds.data.digest import digest_of
from d3ds.data.samples.packing import SampleTable, load_table, write_table
from d3ds.data.samples.parts import Concatenation, Cut, Extent, SourceDataset, Stats, ranges
from d3ds.data.samples.prefixes import WIDTH, load_signatures, write_signatures
from d3ds.data.samples.sample import IGNORED, Sample, across
from d3ds.data.tokens.cache import Cache
from d3ds.data.tokens.forks import Forks, Marked, forks_by_document, unfolded
from d3ds.data.tokens.mapped import MappedArray
from d3ds.data.tokens.token_file import TokenFile
from d3ds.rows import codes_of, samples_of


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
        rows, places = ranges(bounds[samples], bounds[samples + 1])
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
    rows, among = ranges(first + (codes - 1).clip(0), np.where(codes, first + codes, end))
    lengths, starts = table.lengths[:][among], np.searchsorted(rows, np.arange(len(ids)))
    return np.add.reduceat(np.column_stack([lengths, lengths**2]), starts)


def _row_counts(table: SampleTable, places: np.ndarray) -> np.ndarray:
    """Packed conversations fit in `seq_len` together, so they are one row."""
    first, end = table.bounds[:][places], table.bounds[:][places + 1]
    return np.where(end - first == 1, table.starts[:][end] - table.starts[:][first], 1)[:, None]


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
