"""Cuts a token file into blocks of whole documents, which any core or rank can read by itself."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple, cast

import numpy as np

from d3ds.data.tokens.flat import LONGEST_DOCUMENT, FlatIndex
from d3ds.data.tokens.forks import Forks, forks_by_document, unfolded
from d3ds.data.tokens.mapped import Array
from d3ds.data.tokens.token_file import Domain, TokenFile

BLOCK_TOKENS = 2**20


class Batch(NamedTuple):
    """Some documents, end to end. Each branch of a conversation is one, with its whole history."""

    tokens: np.ndarray
    bounds: np.ndarray
    """Where each begins in `tokens`, and where the last one ends."""
    numbers: np.ndarray
    """Their numbers in the domain, which a conversation's branches share.

    Without an index, a document's number is that of its first token.
    """
    margin: int = 0
    """So many of the last tokens are the next block's. A match may end in them, but not begin."""


class Blocks:
    """The blocks of one domain. The file is not opened until one is read."""

    def __init__(self, file: TokenFile, domain: Domain, is_flat: bool) -> None:
        self._file, self._domain, self._is_flat = file, domain, is_flat
        self._total = domain.tokens if is_flat else domain.documents
        usual = max(BLOCK_TOKENS * domain.documents // domain.tokens, 1)
        self._size = LONGEST_DOCUMENT if is_flat else usual

    def __len__(self) -> int:
        return -(-self._total // self._size)

    def tokens_in(self, block: int) -> int:
        """Estimate a block's tokens, for a progress bar."""
        return self._domain.tokens * len(self._range(block)) // self._total

    def numbers(self, block: int) -> np.ndarray | range:
        return self._flat(block, 0).numbers if self._is_flat else self._range(block)

    def read(self, block: int, margin: int = 0) -> Iterator[Batch]:
        """Yield a block's documents. A flat file's last one goes on for up to `margin` tokens."""
        if self._is_flat:
            yield self._flat(block, margin)
            return
        own, index, first = self._range(block), self._file.index, self._domain.first_document
        sequences = cast(Array, index.documents).read(first + own.start, first + own.stop + 1)
        offsets = cast(Array, index.offsets).read(int(sequences[0]), int(sequences[-1]) + 1)
        starts = np.append(offsets // index.dtype.itemsize, len(self._file.tokens))
        bounds, done = starts[sequences - sequences[0]], 0
        while done < len(own):  # a file that is sorted by length has blocks of many times the mean
            fitting = int(np.searchsorted(bounds, bounds[done] + 2 * BLOCK_TOKENS, "right")) - 1
            stop = max(fitting, done + 1)
            tokens = self._tokens(int(bounds[done]), int(bounds[stop]))
            numbers = own.start + np.arange(done, stop)
            batch = Batch(tokens, bounds[done : stop + 1] - bounds[done], numbers)
            forks = forks_by_document(index, first + own.start + done, stop - done)
            yield from _with_branches(batch, forks) if forks else [batch]
            done = stop

    def _range(self, block: int) -> range:
        return range(block * self._size, min((block + 1) * self._size, self._total))

    def _tokens(self, start: int, stop: int) -> np.ndarray:
        return self._file.tokens.read(start, stop).astype(np.uint32)

    def _flat(self, block: int, margin: int) -> Batch:
        own, index = self._range(block), self._file.index
        assert isinstance(index, FlatIndex)
        tokens = self._tokens(own.start, own.stop + margin)
        ends = np.append(1 + np.flatnonzero(tokens[:-1] == index.eos), len(tokens))
        bounds = np.append(0, ends[: np.searchsorted(ends, len(own)) + 1])
        return Batch(tokens[: bounds[-1]], bounds, own.start + bounds[:-1], bounds[-1] - len(own))


def _with_branches(batch: Batch, forks: dict[int, Forks]) -> Iterator[Batch]:
    """Give each branch its history again. The batch is cut, since that can multiply its size."""
    branches, numbers, size = [], [], 0
    for row, (start, stop) in enumerate(pairwise(batch.bounds.tolist())):
        stored = batch.tokens[start:stop]
        for ids, _ in unfolded(stored, stored, forks.get(row, ())):
            branches.append(ids)
            numbers.append(batch.numbers[row])
            size += len(ids)
        if size >= BLOCK_TOKENS or row == len(batch.numbers) - 1:
            bounds = np.cumsum([0, *map(len, branches)])
            yield Batch(np.concatenate(branches), bounds, np.array(numbers))
            branches, numbers, size = [], [], 0
