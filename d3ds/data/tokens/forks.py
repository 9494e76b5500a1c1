"""Stores the branches of a conversation as one document, which repeats none of their history.

The first branch is stored whole. Each later one follows, less the tokens at its start that it
shares with the one before. None of those is trained in it, so the mask has each answer once.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from operator import itemgetter

import numpy as np

from d3ds.data.tokens.megatron import Index

Forks = Sequence[tuple[int, int]]
"""For each branch but the first: where it begins in the document, and how many tokens it shares."""
Marked = tuple[np.ndarray, np.ndarray]
"""Token ids, and the mask of those that are trained."""


def folded(branches: list[Marked]) -> tuple[np.ndarray, np.ndarray, Forks]:
    """Return the ids, the mask and the forks of the document that holds these whole branches."""
    tails, forks, start = branches[:1], [], 0
    for (before, _), (ids, mask) in pairwise(branches):
        size = min(len(before), len(ids))
        shared = int(np.append((before[:size] != ids[:size]) | mask[:size], True).argmax())
        start += len(tails[-1][0])
        forks.append((start, shared))
        tails.append((ids[shared:], mask[shared:]))
    ids, mask = map(np.concatenate, zip(*tails, strict=True))
    return ids, mask, forks


def unfolded(ids: np.ndarray, mask: np.ndarray, forks: Forks) -> list[Marked]:
    """Return a document's branches, each with its whole history."""
    if not forks:
        return [(ids, mask)]
    branches, branch = [], ids[:0]
    for start, stop, shared in _tails(len(ids), forks):
        branch = np.concatenate([branch[:shared], ids[start:stop]])
        branches.append((branch, np.concatenate([np.zeros(shared, bool), mask[start:stop]])))
    return branches


def _tails(length: int, forks: Forks) -> Iterator[tuple[int, int, int]]:
    """Yield where each branch's own tokens start and stop, and how many come before them."""
    for (start, shared), (stop, _) in pairwise([(0, 0), *forks, (length, 0)]):
        yield start, stop, shared


def forks_by_document(index: Index, first: int, count: int) -> dict[int, Forks]:
    """Return the forks among `count` documents from `first` on, which are numbered from 0."""
    found, key = defaultdict(list), itemgetter("document")
    start, stop = (bisect_left(index.forks, at, key=key) for at in (first, first + count))
    for document, *fork in index.forks[start:stop].tolist():
        found[document - first].append(tuple(fork))
    return dict(found)


def longest_branches(index: Index, first: int, count: int) -> np.ndarray:
    """Return the tokens of the longest branch of each of `count` documents from `first` on."""
    lengths = np.array(index.lengths[first : first + count])
    for number, forks in forks_by_document(index, first, count).items():
        tails = _tails(int(lengths[number]), forks)
        lengths[number] = max(shared + stop - start for start, stop, shared in tails)
    return lengths
