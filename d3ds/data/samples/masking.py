"""Tokens that are never trained on: excluded documents, and long repeats of an n-gram.

Samples keep their ids and lengths, so the other documents in them are trained as before. A sample
with nothing left is not drawn at all.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import msgspec
import numpy as np

from d3ds.data.samples.corpus import Corpus
from d3ds.data.samples.parts import SourceDataset
from d3ds.data.samples.sample import IGNORED, Sample
from d3ds.rows import codes_of, piece_of, samples_of, spans_of, uncut

_LONGEST_NGRAM = 13  # as in OLMo 2 (arXiv 2501.00656)


class Masks(msgspec.Struct, frozen=True, omit_defaults=True):
    """Which tokens to leave out."""

    excluded: dict[str, list[tuple[int, int, int]]] = {}
    """By a source's fingerprint: a sample's number in it, and the start and stop of the tokens."""
    repeats: int | None = None
    """How many copies in a row make a repeat."""


class MaskedCorpus(Corpus):
    """A corpus whose masked tokens are no targets.

    An excluded token is also replaced by `blank`, or it would still be trained on as context.
    """

    def __init__(self, parts: Sequence[SourceDataset], masks: Masks, blank: int) -> None:
        super().__init__(parts)
        self.repeated: dict[int, int] = {}
        """By the id of each sample or piece that has a repeat, the targets that it lost."""
        self._repeats, self._blank = masks.repeats, blank
        self._excluded: dict[tuple[str, int], list[slice]] = defaultdict(list)
        for fingerprint, spans in masks.excluded.items():
            for sample, start, stop in spans:
                self._excluded[fingerprint, sample].append(slice(start, stop))

    def __getitem__(self, index: int) -> Sample:
        part, row = self.locate(index)
        if part.has_branches and codes_of(row):  # masks are known for the whole conversation
            return self[uncut(index)].rows()[codes_of(row) - 1]
        sample, (number, count), place = part[row], piece_of(row), samples_of(row)
        ids, labels, first = sample.input_ids.copy(), sample.labels.copy(), 0
        for holder, held in spans_of(row, place, len(part), max(part.seq_len, len(ids))):
            for span in self._excluded.get((part.fingerprint, holder), ()):
                start, stop = (
                    min(max(end, held.start), held.stop) for end in (span.start, span.stop)
                )
                own = slice(first + start - held.start, first + stop - held.start)
                ids[own], labels[own] = self._blank, IGNORED
            first += held.stop - held.start
        if self._repeats:  # a repeat may be longer than a piece
            whole = sample if count == 1 else part[uncut(row)]
            masked = in_repeats(whole.input_ids, self._repeats)[number * len(ids) :][: len(ids)]
            if lost := int((masked & (labels != IGNORED))[1:].sum()):
                self.repeated[index] = lost
            labels[masked] = IGNORED
        return replace(sample, input_ids=ids, labels=labels)


def masked(parts: Sequence[SourceDataset], masks: Masks, blank: int) -> Corpus:
    return Corpus(parts) if masks == Masks() else MaskedCorpus(parts, masks, blank)


def in_repeats(tokens: np.ndarray, copies: int) -> np.ndarray:
    """Tell which tokens lie in a stretch of at least `copies` copies in a row of one n-gram.

    In such a stretch, each token after the first n equals the one n places before it.
    """
    found = np.zeros(len(tokens), bool)
    for n in range(1, min(_LONGEST_NGRAM, len(tokens) // copies) + 1):
        edges = np.flatnonzero(np.diff(tokens[n:] == tokens[:-n], prepend=False, append=False))
        starts, stops = edges[::2], edges[1::2] + n
        is_long = stops - starts >= n * copies
        for start, stop in zip(starts[is_long], stops[is_long], strict=True):
            found[start:stop] = True
    return found
