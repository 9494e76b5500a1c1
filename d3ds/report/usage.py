"""How much of each source a run has trained on, from its ledger and its samples' records."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from d3ds.incident.history import StageHistory
from d3ds.rows import pieces_in, samples_of

_SPAN = 64  # steps that are read at once
_MOST_SPANS, _FEWEST_SPANS = 400, 50
_MOST_SAMPLES = 20_000_000


@dataclass(frozen=True)
class SourceUse:
    name: str
    samples: float
    tokens: float
    """The target tokens trained on, or NaN if some step has no record of them."""
    epochs: float


def read_usage(stages: list[StageHistory], since: int) -> tuple[list[SourceUse], int]:
    """Return the sources of the steps after `since`, most used first, and how many were read.

    In a long run those steps are evenly spaced, and the counts are scaled up.
    """
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))
    counted = {stage: range(max(since - stage.first_step, 0), stage.steps) for stage in stages}
    steps, steps_read = sum(map(len, counted.values())), 0
    for stage, own in counted.items():
        if not (own and stage.sources):
            continue
        most = _MOST_SAMPLES // (_SPAN * stage.store.identity["batch_size"])
        most = int(np.clip(most, _FEWEST_SPANS, _MOST_SPANS))
        starts = own[::_SPAN]
        if steps > most * _SPAN:
            room = min(max(most * len(own) // steps, _FEWEST_SPANS), len(starts))
            middles = (np.arange(room) + 0.5) * len(starts) / room
            chosen = [starts[int(middle)] for middle in middles]
        else:
            chosen = list(starts)
        spans = [(start, min(start + _SPAN, stage.steps)) for start in chosen]
        read = sum(stop - start for start, stop in spans)
        skipped = stage.store.skipped()
        counts = np.sum([_count(stage, *span, skipped) for span in spans], axis=0)
        counts *= len(own) / read
        for (name, size), (samples, tokens) in zip(stage.sources, counts, strict=True):
            totals[name] += samples, tokens, samples / max(size, 1)
        steps_read += read
    sources = [SourceUse(name, *figures.tolist()) for name, figures in totals.items()]
    return sorted(sources, key=lambda source: -source.samples), steps_read


def _count(stage: StageHistory, start: int, stop: int, skipped: set[int]) -> np.ndarray:
    """Count each source's samples and tokens in those steps. A skipped step trains no tokens."""
    batches, sources = list(stage.store.rows(start, stop)), len(stage.sources)
    targets = [
        np.full(len(ids), np.nan) if records is None else records["targets"]
        for ids, records in zip(batches, stage.losses.span(start, stop), strict=True)
    ]
    targets = [counts * (step not in skipped) for step, counts in enumerate(targets, start)]
    which = stage.source_of(samples_of(np.concatenate(batches)))
    shares = np.concatenate([np.full(len(ids), 1 / pieces_in(ids)) for ids in batches])
    columns = (
        np.bincount(which, weights, sources) for weights in (shares, np.concatenate(targets))
    )
    return np.column_stack(list(columns))
