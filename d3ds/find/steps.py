"""From the tokens that a match covers to the steps that trained them, in one pass of the ledger."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from d3ds.data.samples.conversations import ChatDataset
from d3ds.data.tokens.forks import forks_by_document, unfolded
from d3ds.find.matches import Match
from d3ds.find.sources import Holder, Sources
from d3ds.incident.history import StageHistory
from d3ds.rows import samples_of, spans_of

_STEPS_AT_ONCE = 1024


class _Held(NamedTuple):
    """The tokens of a sample that are a part of a match."""

    match: int
    start: int
    stop: int


def steps_of(sources: Sources, matches: list[Match]) -> list[list[int]]:
    """Return the steps, from 1, that trained any token of each match."""
    held: dict[StageHistory, dict[int, list[_Held]]] = defaultdict(lambda: defaultdict(list))
    holders: dict[StageHistory, dict[int, Holder]] = defaultdict(dict)
    files, steps = sources.files, [set[int]() for _ in matches]
    for number, match in enumerate(matches):
        for holder in files[match.file].holders:
            for place, start, stop in _in_samples(match, holder):
                held[holder.stage][holder.first_id + place].append(_Held(number, start, stop))
                for own in (place, (place - 1) % len(holder.part)):  # which a shift moves onto it
                    holders[holder.stage][holder.first_id + own] = holder
    for stage, by_sample in held.items():
        for step, row in _trained_rows(stage, np.array(sorted(holders[stage]))):
            holder = holders[stage][samples_of(row)]
            first_id, part = holder.first_id, holder.part
            for place, span in spans_of(row, samples_of(row) - first_id, len(part), part.seq_len):
                for number, start, stop in by_sample.get(first_id + place, ()):
                    is_read = start < span.stop and span.start < stop
                    if is_read and not holder.is_excluded(step, place, start):
                        steps[number].add(stage.first_step + step + 1)
    return list(map(sorted, steps))


def _in_samples(match: Match, holder: Holder) -> Iterator[tuple[int, int, int]]:
    """Yield the samples that hold a match's tokens, each with a range of its own tokens."""
    pieces = holder.origins.pieces_of(holder.which, match.number)
    if isinstance(holder.part, ChatDataset):  # a conversation is never divided among steps
        if pieces and _is_within_cut(match, holder):
            yield from ((int(piece.sample), piece.start, piece.stop) for piece in pieces)
        return
    first = 0  # the document's first token in the piece
    for piece in pieces:
        end = first + piece.stop - piece.start
        for _, start, stop in match.spans:
            if start < end and first < stop:
                moved = piece.start - first
                yield int(piece.sample), max(start, first) + moved, min(stop, end) + moved
        first = end


def _is_within_cut(match: Match, holder: Holder) -> bool:
    """Whether the match begins within `seq_len`, in a branch that has a target there."""
    (file, domain, *_), seq_len = holder.part.extents[holder.which], holder.part.seq_len
    assert file.mask is not None
    document = domain.first_document + match.number
    mask = file.mask.read(file.index.first_token(document), file.index.first_token(document + 1))
    branches = unfolded(mask, mask, forks_by_document(file.index, document, 1).get(0, ()))
    return any(
        start < seq_len and branches[branch][1][1:seq_len].any() for branch, start, _ in match.spans
    )


def _trained_rows(stage: StageHistory, samples: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield each step that made an update on one of these sorted samples, with that row's id."""
    skipped, done = stage.store.skipped(), 0
    batches = stage.store.rows(0, stage.store.progress()["trained_steps"])
    while chunk := list(islice(batches, _STEPS_AT_ONCE)):
        rows = np.concatenate(chunk)
        steps = done + np.repeat(np.arange(len(chunk)), list(map(len, chunk)))
        ids = samples_of(rows)
        is_wanted = samples[np.searchsorted(samples, ids) % len(samples)] == ids
        pairs = zip(steps[is_wanted].tolist(), rows[is_wanted].tolist(), strict=True)
        yield from (pair for pair in pairs if pair[0] not in skipped)
        done += len(chunk)
