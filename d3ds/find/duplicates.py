"""Finds the documents whose words and signs are those of an earlier one.

A document takes 14 bytes: 8 for its hash, and 6 in a hash table of the documents' numbers.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from d3ds.console import counted, log
from d3ds.data.lookahead import lookahead
from d3ds.data.samples.origins import Origin
from d3ds.data.samples.parts import Concatenation
from d3ds.find.scanning import scanned, thread_pool
from d3ds.find.sources import SearchedFile, Sources
from d3ds_kernels import scan

_TEXT_CHARS = 300
_DOCUMENTS_AT_ONCE = 2**14


class _Document(NamedTuple):
    file: SearchedFile
    number: int
    origin: Origin

    def is_excluded_with(self, other: "_Document") -> bool:
        """Whether `data.exclude` cannot tell them apart, since it applies to a file's copies."""
        own, theirs = self.file, other.file
        if own is not theirs and own.extent.domain.digest == theirs.extent.domain.digest:
            return True
        if self.origin.file == other.origin.file:  # it may be read twice, by different fields
            return self.origin == other.origin
        return own.keys[self.origin.file] == theirs.keys[other.origin.file]


class Duplicates:
    """Hashes all documents that are neither excluded nor removed."""

    def __init__(self, sources: Sources, shared: bool = False) -> None:
        self._vocabulary = sources.vocabulary
        self._tables = self._vocabulary.tables("words and signs")
        self._files = [file for file in sources.files if not file.is_removed]
        self._blocks = Concatenation(len(file.blocks) for file in self._files)
        self._numbers = lru_cache(8)(lambda file, block: self._files[file].blocks.numbers(block))
        self._hashes, self._starts = array("Q"), array("q")
        for hashes in scanned(self._files, self._hash_block, shared):
            self._starts.append(len(self._hashes))
            self._hashes.frombytes(hashes.tobytes())

    def entries(self) -> Iterator[dict[str, Any]]:
        """Yield a line for each later copy, in the order of the documents."""
        count, (pool, threads) = 0, thread_pool(self._files)
        with pool:
            jobs = (pool.submit(self._entry, *pair) for pair in self._listed())
            for job in lookahead(jobs, threads):
                yield job.result()
                count += 1
        log.info("%s among %s", counted(count, "duplicate"), counted(len(self._hashes), "document"))

    def copies(self) -> Iterator[tuple[int, int]]:
        """Yield the index of each later copy among all documents, with that of the first."""
        hashes, total = np.frombuffer(self._hashes, np.uint64), len(self._hashes)
        table = np.zeros(total * 3 // 2 + 1, np.uint32 if total < 2**32 else np.uint64)
        for start in range(0, total, _DOCUMENTS_AT_ONCE):
            stop = min(start + _DOCUMENTS_AT_ONCE, total)
            firsts = scan.earlier_copies(hashes, start, stop, table)
            yield from ((start + n, firsts[n]) for n in np.flatnonzero(firsts >= 0).tolist())

    def _hash_block(self, file: int, block: int) -> np.ndarray:
        own, found = self._files[file], []
        for tokens, bounds, numbers, _ in own.blocks.read(block):
            numbers, firsts = np.unique(numbers, return_index=True)  # branches are hashed as one
            ends = np.append(bounds[firsts], bounds[-1])
            hashes = scan.hash_documents(tokens, ends, *self._tables)
            if own.excluded:
                hashes[[number in own.excluded for number in numbers.tolist()]] = 0
            found.append(hashes)
        return np.concatenate(found)

    def _listed(self) -> Iterator[tuple[_Document, _Document]]:
        unlisted = set()
        for copy, first in (map(self._document, pair) for pair in self.copies()):
            if not copy.is_excluded_with(first):
                yield copy, first
            elif copy.origin.file not in unlisted:
                unlisted.add(copy.origin.file)
                log.warning(
                    "all of %s repeats %s. Take it out of data.train: its documents are not "
                    "listed, since data.exclude would leave out both copies",
                    copy.origin.file,
                    first.origin.file,
                )

    def _document(self, index: int) -> _Document:
        block = bisect_right(self._starts, index) - 1
        file, own_block = self._blocks.locate(block)
        number = int(self._numbers(file, own_block)[index - self._starts[block]])
        return _Document(self._files[file], number, self._files[file].documents.origin(number))

    def _entry(self, copy: _Document, first: _Document) -> dict[str, Any]:
        (file, domain, *_), documents = copy.file.extent, copy.file.documents
        start = documents.start(copy.number)
        stop = min(documents.end(copy.number), start + _TEXT_CHARS)
        tokens = file.tokens.read(domain.first_token + start, domain.first_token + stop)
        return copy.origin.as_json() | {
            "source": copy.file.source,
            "text": self._vocabulary.text(tokens).strip()[:_TEXT_CHARS],
            "same_as": first.origin.as_json(),
        }
