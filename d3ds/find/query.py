"""Turns a passage or a benchmark's records into the sequences of words that count as a match."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from d3ds.errors import D3dsError
from d3ds.find.benchmark import QueryText, Texts
from d3ds.find.words import Tables, Vocabulary, unspaced_words
from d3ds_kernels import scan
from d3ds_kernels.hashing import below

RUN_WORDS = 13  # as for GPT-3 (arXiv 2005.14165)
FEWEST_WORDS = 5
"""A shorter question turns up by chance. A run, too, needs this many words of its own."""
_STOCK_WORDS = RUN_WORDS - FEWEST_WORDS + 1
_MANY = 10
_FILTER_BITS = 12  # for each anchor
_SMALLEST_FILTER = 2**10
_LONGEST_STRIDE, _SHORTEST_PART = 6, 4  # shorter parts would be common in any text


@dataclass(frozen=True)
class Query:
    """What to scan for. Each pattern belongs to one record."""

    tables: Tables
    patterns: scan.Patterns
    owners: np.ndarray
    """The record of each pattern."""
    counts: np.ndarray
    """Each record's number of patterns. One with none cannot be found."""


class _Words:
    """The words of some texts, end to end, and the hash of any range of them."""

    def __init__(self, texts: Sequence[str], tables: Tables) -> None:
        encoded = [text.encode(errors="replace") + b"\n" for text in texts]
        text = np.frombuffer(b"".join(encoded), np.uint8).astype(np.uint32)
        self.tables, self.hashes = tables, scan.split(text, tables.alphabet)
        offsets = np.cumsum([0, *map(len, encoded)], dtype=np.uint64)
        self.bounds = np.searchsorted(scan.places_of_words(text, tables.alphabet)[:, 0], offsets)
        """Each text's first word, and the end of the last text."""
        longest = int(np.diff(self.bounds).max(initial=0))
        self._prefixes = scan.prefix_hashes(self.hashes)
        self._powers = scan.WORD_BASE ** np.arange(longest + 1, dtype=np.uint64)

    def hash_of(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return self._prefixes[stops] - self._prefixes[starts] * self._powers[stops - starts]

    def query(
        self, starts: np.ndarray, stops: np.ndarray, owners: np.ndarray, records: int
    ) -> Query:
        """Make a pattern of each range, less those that repeat within their record."""
        hashes, lengths = self.hash_of(starts, stops), stops - starts
        kept = _once_each(hashes, owners)
        widths = np.where(lengths >= RUN_WORDS, RUN_WORDS, lengths.min(initial=RUN_WORDS))
        anchors = self.hash_of(stops - widths, stops)
        kept = kept[np.argsort(anchors[kept])]
        anchors, widths, filters = anchors[kept], widths[kept], [np.empty(0, np.uint64)]
        distinct = np.unique(widths)
        strides = np.clip(distinct - _SHORTEST_PART + 1, 1, _LONGEST_STRIDE)
        for width, stride in zip(distinct, strides, strict=True):
            ends = np.zeros(len(self._prefixes), bool)  # neighbouring runs share their parts
            ends[stops[kept][widths == width, None] - np.arange(stride)] = True
            at = np.flatnonzero(ends)
            parts = self.hash_of(at - (width - stride + 1), at)
            filters += [_bloom_filter(parts), _bloom_filter(anchors[widths == width])]
        buckets = np.searchsorted(
            below.py_func(anchors, len(kept)), np.arange(len(kept) + 1, dtype=np.uint64)
        )
        patterns = scan.Patterns(
            anchors,
            buckets,
            lengths[kept],
            hashes[kept],
            distinct,
            strides,
            np.concatenate(filters),
            np.cumsum(list(map(len, filters))),
            self._powers[: lengths.max(initial=0) + 1].copy(),
        )
        counts = np.bincount(owners[kept], minlength=records)
        return Query(self.tables, patterns, owners[kept], counts)


def _bloom_filter(hashes: np.ndarray) -> np.ndarray:
    return scan.bloom_filter(hashes, len(hashes) * _FILTER_BITS // 64 + _SMALLEST_FILTER)


def _once_each(hashes: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Return an index of each hash of each record."""
    return np.unique(hashes + owners.astype(np.uint64), return_index=True)[1]


def passage_query(passage: str, vocabulary: Vocabulary) -> Query:
    """Match a passage's characters, less its spaces, wherever they begin and end."""
    words = _Words(vocabulary.readings(passage), vocabulary.tables("characters"))
    starts, stops = words.bounds[:-1], words.bounds[1:]
    starts, stops = starts[starts < stops], stops[starts < stops]
    if not len(starts):
        raise D3dsError("--text: there is nothing to look for in it")
    query = words.query(starts, stops, np.zeros(len(starts), np.int64), records=1)
    return replace(query, counts=np.ones(1, np.int64))  # any one reading is the whole passage


def benchmark_query(records: Sequence[Texts], vocabulary: Vocabulary) -> Query:
    """Give each record its patterns. One that would have none gets its question with an answer."""
    query = _runs_and_questions(records, vocabulary)
    if query.counts.all():
        return query
    sharing = Counter(text for record in records for text in set(record))
    labels = {text for text, count in sharing.items() if count >= _many_of(len(records))}
    answered = [
        record if count else record + _answered(record, labels)
        for record, count in zip(records, query.counts.tolist(), strict=True)
    ]
    return _runs_and_questions(answered, vocabulary)


def _many_of(records: int) -> int:
    """So many records share a stock phrase: ten, or in a small benchmark most."""
    return min(max(records // 2 + 1, 3), _MANY)


def _answered(record: Texts, labels: set[QueryText]) -> Texts:
    """Follow the longest question with each answer or choice, but not with a role or a letter."""
    question = max((own.text for own in record if own.is_question), key=len, default="")
    answers = (own.text for own in record if not own.is_question and own not in labels)
    return tuple(QueryText(f"{question} {answer}", True) for answer in answers if question)


def _runs_and_questions(records: Sequence[Texts], vocabulary: Vocabulary) -> Query:
    """Match runs of words within any text of a record, and whole questions that have no run."""
    texts = [text for record in records for text in record]
    words = _Words([vocabulary.without_unknown(t.text) for t in texts], vocabulary.tables("words"))
    owner_of_text = np.repeat(np.arange(len(records)), list(map(len, records)))
    text_of = np.repeat(np.arange(len(texts)), np.diff(words.bounds))
    # A character of a script without spaces counts as half a word.
    halves = np.append(0, np.cumsum(2 - np.isin(words.hashes, unspaced_words())))

    def runs(size: int) -> tuple[np.ndarray, np.ndarray]:
        stops = np.searchsorted(halves, halves[:-1] + 2 * size)
        starts = np.flatnonzero(stops <= words.bounds[text_of + 1])
        return starts, stops[starts]

    def is_stock(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Tell which ranges many records share."""
        hashes = words.hash_of(starts, stops)
        distinct, sharing = np.unique(
            hashes[_once_each(hashes, owner_of_text[text_of[starts]])], return_counts=True
        )
        return np.isin(hashes, distinct[sharing >= _many_of(len(records))])

    starts, stops = runs(_STOCK_WORDS)
    stock = is_stock(starts, stops)
    opened, closed = (np.bincount(at[stock], minlength=len(halves)) for at in (starts, stops))
    own_halves = np.append(0, np.cumsum(np.diff(halves) * (np.cumsum(opened - closed)[:-1] == 0)))
    starts, stops = runs(RUN_WORDS)
    is_own = own_halves[stops] - own_halves[starts] >= 2 * FEWEST_WORDS
    starts, stops = starts[is_own], stops[is_own]

    is_whole = np.array([text.is_question for text in texts], bool)
    is_whole &= np.diff(halves[words.bounds]) >= 2 * FEWEST_WORDS
    is_whole[text_of[starts]] = False
    firsts, ends = words.bounds[:-1][is_whole], words.bounds[1:][is_whole]
    is_own = ~is_stock(firsts, ends)
    starts, stops = np.append(starts, firsts[is_own]), np.append(stops, ends[is_own])
    return words.query(starts, stops, owner_of_text[text_of[starts]], len(records))
