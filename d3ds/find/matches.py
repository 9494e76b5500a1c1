"""Finds the documents that hold a query's patterns."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from d3ds.files import writing_to
from d3ds.find.blocks import Batch
from d3ds.find.query import Query
from d3ds.find.scanning import scanned
from d3ds.find.sources import Sources
from d3ds.find.words import Vocabulary
from d3ds_kernels import scan

_CONTEXT_CHARS, _MATCH_CHARS = 150, 1000
_TOKENS_IN_A_WORD = 64  # with the spaces around it; more than any but a made-up text takes


class Match(NamedTuple):
    """One document that overlaps one record."""

    file: int
    number: int
    record: int
    overlap: float
    """The share of the record's patterns that the document holds."""
    spans: list[tuple[int, int, int]]
    """Where they lie: a conversation's branch, or 0, and a range of tokens in that."""
    text: str


def find_matches(sources: Sources, query: Query, shared: bool = False) -> Iterator[Match]:
    """Scan now, and return the matches in the order of the documents.

    They wait in a temporary file, since a common phrase has more than memory holds. If the work is
    `shared`, only rank 0 gets them.
    """
    files, vocabulary = sources.files, sources.vocabulary
    margin = _TOKENS_IN_A_WORD * len(query.patterns.powers)

    def in_block(file: int, block: int) -> list[Match]:
        batches = files[file].blocks.read(block, margin)
        return [match for batch in batches for match in _in_batch(file, batch, query, vocabulary)]

    kept = tempfile.TemporaryFile()  # noqa: SIM115, `_read_back` closes it
    count = 0
    for found in filter(None, scanned(files, in_block, shared)):
        with writing_to(Path(tempfile.gettempdir())):
            pickle.dump(found, kept)
            kept.flush()
        count += 1
    return _read_back(kept, count)


def _read_back(kept: IO[bytes], count: int) -> Iterator[Match]:
    with kept:
        kept.seek(0)
        for _ in range(count):
            yield from pickle.load(kept)


def _in_batch(file: int, batch: Batch, query: Query, vocabulary: Vocabulary) -> Iterator[Match]:
    tokens, bounds, numbers, margin = batch
    hits = scan.match(tokens, bounds, *query.tables, query.patterns)
    hits = hits[bounds[hits[:, 0]] + hits[:, 2] < len(tokens) - margin]
    firsts = np.searchsorted(numbers, numbers[hits[:, 0]])  # the row of each one's first branch
    keys = firsts * len(query.counts) + query.owners[hits[:, 1]]
    order = np.lexsort((hits[:, 2], hits[:, 0], keys))
    groups = np.split(order, 1 + np.flatnonzero(np.diff(keys[order]))) if len(hits) else []
    for own in groups:
        first, record = divmod(int(keys[own[0]]), len(query.counts))
        rows, patterns, starts, stops = hits[own].T
        spans = _merged(zip((rows - first).tolist(), starts.tolist(), stops.tolist(), strict=True))
        branch, start, stop = max(spans, key=lambda span: span[2] - span[1])
        whole = tokens[bounds[first + branch] : bounds[first + branch + 1]]
        overlap = min(len(set(patterns.tolist())) / int(query.counts[record]), 1.0)
        text = _excerpt(whole, start, stop, vocabulary)
        yield Match(file, int(numbers[first]), record, overlap, spans, text)


def _merged(ascending: Iterable[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    spans: list[tuple[int, int, int]] = []
    for branch, start, stop in ascending:
        if spans and spans[-1][0] == branch and start <= spans[-1][2]:
            spans[-1] = branch, spans[-1][1], max(stop, spans[-1][2])
        else:
            spans.append((branch, start, stop))
    return spans


def _excerpt(tokens: np.ndarray, start: int, stop: int, vocabulary: Vocabulary) -> str:
    """Spell a range of a document's tokens, or its beginning, with some text on either side."""
    first, stop = max(start - _CONTEXT_CHARS, 0), min(stop, start + _MATCH_CHARS)
    before, own = (len(vocabulary.text(tokens[first:end])) for end in (start, stop))
    text = vocabulary.text(tokens[first : stop + _CONTEXT_CHARS])
    end = min(own, before + _MATCH_CHARS) + _CONTEXT_CHARS
    return text[max(before - _CONTEXT_CHARS, 0) : end].strip()
