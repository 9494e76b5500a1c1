"""The prefix tree of a batch: one row that holds each distinct prefix of its documents once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from d3ds.data.samples.prefixes import SHORTEST, in_tree_order

_LEAST_SAVING = 1 / 32


class Document(NamedTuple):
    """A stretch of a batch's row that attends to itself."""

    start: int
    stop: int
    """These index the flattened batch."""
    follows_padding: bool = False


class PrefixTree(NamedTuple):
    """The row is made of branches. A branch is what one document adds to those before it.

    Its tokens attend to its path: the document's shared prefix, and then the branch itself.
    """

    tokens: np.ndarray
    positions: np.ndarray
    branch_bounds: np.ndarray
    paths: np.ndarray
    """All branches' paths end to end, as indices into the row."""
    path_bounds: np.ndarray
    places: np.ndarray
    """The index into the row of each token of the batch. Padding has 0."""
    is_worthwhile: bool
    """Whether it saves more than the few tokens with which all conversations begin."""


def documents_in(
    positions: np.ndarray, mask: np.ndarray | None, bounds: np.ndarray | None
) -> list[Document] | None:
    """Find a batch's documents as transformers does. None if attention functions would disagree.

    With an attention mask, a row is one document. Without, one begins at each of `bounds`, or else
    wherever the positions do not count on.
    """
    rows, width = positions.shape
    jumps = np.ones((rows, width), bool)
    jumps[:, 1:] = np.diff(positions) != 1
    if mask is None:
        starts = np.flatnonzero(jumps) if bounds is None else np.unique(bounds)[:-1]
        if bounds is not None and not np.isin(np.flatnonzero(jumps), starts).all():
            return None
        return list(map(Document, starts.tolist(), [*starts[1:].tolist(), jumps.size]))
    documents = []
    for row, (first, count) in enumerate(zip(mask.argmax(1), mask.sum(1), strict=True)):
        if (
            not mask[row, first : first + count].all()
            or jumps[row, first + 1 : first + count].any()
        ):
            return None
        if count:
            start = int(row * width + first)
            documents.append(Document(start, start + int(count), bool(first)))
    return documents if bounds is None else None


def prefix_tree(
    ids: np.ndarray, positions: np.ndarray, documents: Sequence[Document], is_relative: bool
) -> PrefixTree:
    """Build the tree of a batch. If positions are relative, every document's begin at 0."""
    places, tokens, positions = np.zeros(ids.size, np.int64), ids.ravel(), positions.flatten()
    for start, stop, _ in documents if is_relative else ():
        positions[start:stop] -= positions[start]
    keys = tokens | positions << 32
    sources, paths, path, size, longest = [], [], places[:0], 0, 0
    for index, shared in in_tree_order([keys[start:stop] for start, stop, _ in documents]):
        start, stop, _ = documents[index]
        new, longest = stop - start - shared, max(longest, shared)
        path = places[start:stop] = np.concatenate([path[:shared], np.arange(size, size + new)])
        if new:
            sources.append(np.arange(start + shared, stop))
            paths.append(path)
            size += new
    # The padding just before a document predicts its first token, and attends to nothing.
    if before := [start - 1 for start, _, follows_padding in documents if follows_padding]:
        places[before] = np.arange(size, size + len(before))
        sources.append(np.array(before))
        paths.append(places[:0])
    kept, with_copies = np.concatenate(sources), sum(stop - start for start, stop, _ in documents)
    branch_bounds, path_bounds = (np.cumsum([0, *map(len, each)]) for each in (sources, paths))
    return PrefixTree(
        tokens=tokens[kept],
        positions=positions[kept],
        branch_bounds=branch_bounds.astype(np.int32),
        paths=np.concatenate(paths),
        path_bounds=path_bounds.astype(np.int32),
        places=places.reshape(ids.shape),
        is_worthwhile=longest >= SHORTEST or size <= (1 - _LEAST_SAVING) * with_copies,
    )
