"""Searches tokens for text: tokens become symbols, symbols become words, and words become hashes.

A symbol is a byte of UTF-8 or, from 256 on, an abbreviation of a token that has at most one word.
Most tokens have one, so the scan takes about one step for each token and not for each byte.

Each pass is a loop of its own over one document, which stays in the processor's cache. None
branches on where a token or a word ends, since those branches could not be predicted. Indices are
unsigned, which spares Numba's test for negative ones.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import int64, njit, types, uint64
from numba.core import cgutils
from numba.extending import intrinsic

from d3ds_kernels.hashing import below, splitmix

SKIPPED, ALONE, JOINED = 0, 1, 3
"""A character is in no word, is a word by itself, or forms one with its neighbours of that kind."""
MOST_FOLDED = 4
"""A character beyond ASCII folds to at most this many."""
CODE_POINTS = 0x40000  # higher planes hold only tags and private characters
COPIED_SYMBOLS = 8
WORD_BASE = np.uint64(0xD6E8FEB86659FD93)
CHARACTER_BASE = np.uint64(0x9FB21C651E98DF25)
_REPLACEMENT = 0xFFFD


class Spelling(NamedTuple):
    """Token i is `symbols[starts[i] : starts[i + 1]]`. The last one stands for all higher ids."""

    symbols: np.ndarray
    """As uint32, with `COPIED_SYMBOLS` to spare at the end."""
    starts: np.ndarray


class Alphabet(NamedTuple):
    """Has a row for each folded character and each abbreviation.

    Code point i folds to the rows `starts[i] : starts[i + 1]`. ASCII and abbreviations are the
    numbers of their rows.
    """

    starts: np.ndarray
    hashes: np.ndarray
    """[n, 2]: a row turns the hash h of the word that it joins into `h * first + second`."""
    kinds: np.ndarray
    """[n, 2]: a row's kind toward the row before it, and toward the row after it."""


class Patterns(NamedTuple):
    """Sequences of words to find, sorted by their anchors: the hashes of their last words."""

    anchors: np.ndarray
    buckets: np.ndarray
    """The first anchor in each of some equal ranges of hashes, and the number of anchors."""
    lengths: np.ndarray
    hashes: np.ndarray
    widths: np.ndarray
    """The numbers of words that anchors have."""
    strides: np.ndarray
    """For each width, the scan tests only every so many words.

    It tests a part of an anchor, of `width - stride + 1` words, so that none can be stepped over.
    """
    filters: np.ndarray
    """Two Bloom filters for each width, end to end: of the anchors' parts, and of the anchors."""
    filter_starts: np.ndarray
    powers: np.ndarray
    """The powers of `WORD_BASE`, up to the longest pattern's length."""


@intrinsic
def _copy(typing: Any, target: Any, to: Any, source: Any, start: Any) -> Any:
    """Copy `COPIED_SYMBOLS` at once. A loop would go one by one, in case the arrays overlap."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> None:
        arrays = (context.make_array(signature.args[n])(context, builder, given[n]) for n in (0, 2))
        places = [
            builder.gep(array.data, [at]) for array, at in zip(arrays, given[1::2], strict=True)
        ]
        cgutils.raw_memcpy(builder, *places, cgutils.intp_t(COPIED_SYMBOLS), 4)

    return types.void(target, types.uint64, source, types.uint64), generate


@njit(cache=True, nogil=True)
def spell(tokens: np.ndarray, spelling: Spelling) -> tuple[np.ndarray, np.ndarray]:
    """Return the symbols of these tokens, and where each token's begin."""
    source, starts = spelling
    last, places = uint64(len(starts) - 2), np.empty(len(tokens) + 1, np.uint64)
    places[0] = size = uint64(0)
    for n in range(len(tokens)):
        token = min(uint64(tokens[n]), last)
        size += starts[token + uint64(1)] - starts[token]
        places[n + 1] = size
    text = np.empty(size + uint64(COPIED_SYMBOLS), np.uint32)
    for n in range(len(tokens)):
        at, start = places[n], uint64(starts[min(uint64(tokens[n]), last)])
        _copy(text, at, source, start)
        while at + uint64(COPIED_SYMBOLS) < places[n + 1]:
            at, start = at + uint64(COPIED_SYMBOLS), start + uint64(COPIED_SYMBOLS)
            _copy(text, at, source, start)
    return text[:size], places


@njit(cache=True, inline="always")
def _decoded(text: np.ndarray, at: np.uint64) -> tuple[int, np.uint64]:
    """Return the code point beyond ASCII that begins here, and its last byte."""
    lead = int64(text[at])
    more = (lead >= 0xC0) + (lead >= 0xE0) + (lead >= 0xF0)
    point = lead & (0x3F >> more) if more else _REPLACEMENT
    for _ in range(more):
        if at + uint64(1) == len(text) or text[at + uint64(1)] >> 6 != 2:
            return _REPLACEMENT, at
        at += uint64(1)
        point = point << 6 | int64(text[at]) & 0x3F
    return point if point < CODE_POINTS else _REPLACEMENT, at


@njit(cache=True, inline="always")
def _split(text: np.ndarray, alphabet: Alphabet, places: Any) -> np.ndarray:
    starts, hashes, kinds = alphabet
    words = np.empty(MOST_FOLDED // 2 * len(text) + 2, np.uint64)

    def add(row: Any, first: Any, last: Any, count: Any, word: Any, before: Any) -> Any:
        joins = (uint64(kinds[row, 0]) & before) >> uint64(1)
        count += (before & uint64(1)) - joins
        word = word * (joins * hashes[row, 0]) + hashes[row, 1]
        words[count] = word  # what a skipped character writes, the next word overwrites
        if places is not None:
            places[count + joins, 0], places[count, 1] = first, last
        return count, word, uint64(kinds[row, 1])

    at = count = word = kind = uint64(0)
    size = uint64(len(text))
    while at < size:
        while at < size and text[at] >> 7 != 1:
            count, word, kind = add(text[at], at, at, count, word, kind)
            at += uint64(1)
        if at < size:
            point, last = _decoded(text, at)
            for row in range(starts[point], starts[point + 1]):
                count, word, kind = add(row, at, last, count, word, kind)
            at = last + uint64(1)
    return words[: count + (kind & uint64(1))]


@njit(cache=True, nogil=True)
def split(text: np.ndarray, alphabet: Alphabet) -> np.ndarray:
    """Return the hash of each word."""
    return _split(text, alphabet, None)


@njit(cache=True, nogil=True)
def places_of_words(text: np.ndarray, alphabet: Alphabet) -> np.ndarray:
    """Return the first and the last symbol of each word."""
    places = np.empty((MOST_FOLDED // 2 * len(text) + 2, 2), np.uint64)
    return places[: len(_split(text, alphabet, places))]


@njit(cache=True, nogil=True)
def abbreviations(spelling: Spelling, alphabet: Alphabet) -> tuple[np.ndarray, ...]:
    """Return each token's `hashes` and `kinds`, and whether those can stand for its bytes."""
    tokens = len(spelling.starts) - 1
    hashes, kinds = np.empty((tokens, 2), np.uint64), np.empty((tokens, 2), np.uint8)
    is_short = np.empty(tokens, np.bool_)
    for token in range(tokens):
        text = spelling.symbols[spelling.starts[token] : spelling.starts[token + 1]]
        factor, value, at = uint64(1), uint64(0), uint64(0)
        words, first, last, is_whole = 0, -1, SKIPPED, True
        while at < len(text):
            point = int64(text[at])
            if point >= 0x80:
                point, at = _decoded(text, at)
            is_whole &= point != _REPLACEMENT
            for row in range(alphabet.starts[point], alphabet.starts[point + 1]):
                kind = int64(alphabet.kinds[row, 0])
                if kind != SKIPPED:
                    words += kind != JOINED or last != JOINED
                    factor *= CHARACTER_BASE
                    value = value * CHARACTER_BASE + alphabet.hashes[row, 1]
                first, last = kind if first < 0 else first, kind
            at += uint64(1)
        hashes[token, 0], hashes[token, 1] = factor, value
        kinds[token, 0], kinds[token, 1] = first, ALONE if words and last == SKIPPED else last
        is_short[token] = is_whole and words <= 1 and first >= 0
    return hashes, kinds, is_short


@njit(cache=True, nogil=True)
def prefix_hashes(words: np.ndarray) -> np.ndarray:
    """Words a to b have the hash `prefixes[b] - prefixes[a] * WORD_BASE ** (b - a)`."""
    prefixes = np.empty(len(words) + 1, np.uint64)
    prefixes[0] = running = uint64(0)
    for n in range(len(words)):
        running = running * WORD_BASE + words[n]
        prefixes[n + 1] = running
    return prefixes


@njit(cache=True, inline="always")
def _bits(anchor: np.uint64) -> np.uint64:
    """Return the three bits that an anchor sets, all in one number of a filter."""
    one, low = uint64(1), uint64(63)
    bits = one << (anchor & low) | one << (anchor >> uint64(6) & low)
    return bits | one << (anchor >> uint64(12) & low)


@njit(cache=True, nogil=True)
def bloom_filter(anchors: np.ndarray, size: int) -> np.ndarray:
    numbers = np.zeros(size, np.uint64)
    for anchor in anchors:
        numbers[below(anchor, size)] |= _bits(anchor)
    return numbers


@njit(cache=True, nogil=True)
def _count_below(ascending: np.ndarray, value: np.uint64) -> int:
    """Do what `np.searchsorted` does, which takes seconds to compile."""
    low, high = 0, len(ascending)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if ascending[middle] < value else (low, middle)
    return low


@njit(cache=True, inline="always")
def _may_hold(numbers: np.ndarray, anchor: np.uint64) -> np.uint64:
    bits = _bits(anchor)
    return uint64(numbers[below(anchor, len(numbers))] & bits == bits)


@njit(cache=True, nogil=True)
def _candidates(prefixes: np.ndarray, patterns: Patterns, n: int) -> np.ndarray:
    """Return the places at which an anchor of the n-th width may end."""
    first, middle, last = patterns.filter_starts[2 * n : 2 * n + 3]
    of_parts, of_anchors = patterns.filters[first:middle], patterns.filters[middle:last]
    width, stride = uint64(patterns.widths[n]), uint64(patterns.strides[n])
    part, size = width - stride + uint64(1), uint64(len(prefixes))
    part_power, power = patterns.powers[part], patterns.powers[width]
    ends, count, at = np.empty(len(prefixes), np.uint64), uint64(0), width
    while at < size:
        if _may_hold(of_parts, prefixes[at] - prefixes[at - part] * part_power):
            for end in range(at, min(at + stride, size)):
                ends[count] = end
                count += _may_hold(of_anchors, prefixes[end] - prefixes[end - width] * power)
        at += stride
    return ends[:count]


@njit(cache=True, nogil=True)
def _occurrences(prefixes: np.ndarray, patterns: Patterns) -> list[tuple[int, int]]:
    """Return each pattern that occurs, with the number of words up to its end."""
    anchors, buckets, lengths, hashes, widths, _, _, _, powers = patterns
    found = []
    for n in range(len(widths)):
        width, power = widths[n], powers[widths[n]]
        for candidate in _candidates(prefixes, patterns, n):
            end = int64(candidate)
            anchor = prefixes[end] - prefixes[end - width] * power
            bucket = int64(below(anchor, len(buckets) - 1))
            for row in range(buckets[bucket], buckets[bucket + 1]):
                if anchors[row] != anchor or lengths[row] > end:
                    continue
                before = prefixes[end - lengths[row]] * powers[lengths[row]]
                if prefixes[end] - before == hashes[row]:
                    found.append((row, end))
    return found


@njit(cache=True, nogil=True)
def match(
    tokens: np.ndarray,
    bounds: np.ndarray,
    spelling: Spelling,
    alphabet: Alphabet,
    patterns: Patterns,
) -> np.ndarray:
    """Find patterns in the documents that lie between `bounds`.

    Returns a row for each occurrence: the document, the pattern, and the range of its tokens there.
    """
    found = []
    for document in range(len(bounds) - 1):
        text, starts = spell(tokens[bounds[document] : bounds[document + 1]], spelling)
        occurrences = _occurrences(prefix_hashes(split(text, alphabet)), patterns)
        if len(occurrences):
            places = places_of_words(text, alphabet)
            for row, end in occurrences:
                first, last = places[end - patterns.lengths[row], 0], places[end - 1, 1]
                start = _count_below(starts, first + uint64(1)) - 1
                found.append((document, row, start, _count_below(starts, last + uint64(1))))
    rows = np.empty((len(found), 4), np.int64)
    for n in range(len(found)):
        rows[n, 0], rows[n, 1], rows[n, 2], rows[n, 3] = found[n]
    return rows


@njit(cache=True, nogil=True)
def hash_documents(
    tokens: np.ndarray, bounds: np.ndarray, spelling: Spelling, alphabet: Alphabet
) -> np.ndarray:
    """Hash each document's words. One without any gets 0."""
    hashes = np.empty(len(bounds) - 1, np.uint64)
    for document in range(len(hashes)):
        text, _ = spell(tokens[bounds[document] : bounds[document + 1]], spelling)
        running = uint64(0)
        for word in split(text, alphabet):
            running = running * WORD_BASE + splitmix(word, 0)
        hashes[document] = running
    return hashes


@njit(cache=True, nogil=True)
def earlier_copies(hashes: np.ndarray, start: int, stop: int, table: np.ndarray) -> np.ndarray:
    """Add these documents to a hash table. Return each one's first copy, or -1 if it is the first.

    `table` has more slots than there are documents, and holds their numbers from 1. A document
    whose hash is 0 is passed over.
    """
    firsts = np.empty(stop - start, np.int64)
    for document in range(start, stop):
        own, first = hashes[document], -1
        if own != 0:
            slot = int64(own % uint64(len(table)))
            first = int64(table[slot]) - 1
            while first >= 0 and hashes[first] != own:
                slot = slot + 1 if slot + 1 < len(table) else 0
                first = int64(table[slot]) - 1
            if first < 0:
                table[slot] = document + 1
        firsts[document - start] = first
    return firsts
