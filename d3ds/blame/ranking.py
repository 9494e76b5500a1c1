"""Scores the stored sketches against a query, and adds the scores up for document document."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.console import log
from d3ds.data.samples.origins import DocumentSpan, Origin
from d3ds.errors import D3dsError
from d3ds.incident.history import StageHistory, read_history
from d3ds.store.sample_sketches import read_samples
from d3ds.store.watched import WatchLog

_TEXT_CHARACTERS = 2000


@dataclass
class _Attribution:
    """A document's score over all its pieces and epochs, and the piece that contributed most."""

    stage: StageHistory
    sample: int
    piece: DocumentSpan
    largest: float = 0
    score: float = 0
    steps: set[int] = field(default_factory=set)

    def add(
        self, stage: StageHistory, step: int, sample: int, piece: DocumentSpan, score: float
    ) -> None:
        self.score += score
        self.steps.add(stage.first_step + step + 1)
        if abs(score) > self.largest:
            self.stage, self.sample, self.piece, self.largest = stage, sample, piece, abs(score)

    def as_json(self) -> dict[str, Any]:
        samples, piece = self.stage.samples, self.piece
        assert samples is not None
        text = samples.decode(samples.tokens(self.sample)[piece.start : piece.stop])
        return {
            "score": round(self.score, 5),
            **piece.origin.as_json(),
            "source": self.stage.identify(self.sample)["source"],
            "steps": sorted(self.steps),
            "text": text[:_TEXT_CHARACTERS],
        }


def blame(run: Path, query: str | Path, top: int, raised: bool = False) -> list[dict[str, Any]]:
    """Return the `top` documents that most lowered the loss on `query`, or most `raised` it."""
    stages = read_history(run)
    watched = {stage: found for stage in stages if (found := WatchLog.find(stage.store.root))}
    if not watched:
        raise D3dsError(f"{run} was not watched; train with schedule.watch: true")
    if any(stage.samples is None for stage in watched):
        raise D3dsError(
            f"{run} is no run of `d3ds train`, so its model and files are not known. "
            "d3ds.open_run(...).watched() has its sketches"
        )
    from d3ds.blame.query import query_directions  # it loads transformers

    spaces = [(found, stage.store.identity["seed"]) for stage, found in watched.items()]
    directions = query_directions(stages[0].run, query, spaces)
    documents: dict[Origin, _Attribution] = {}
    scored = 0
    for stage, direction in zip(watched, directions, strict=True):
        for step, sample, cosine in _cosines(stage, direction):
            scored += 1
            for piece, share in _trained_pieces(stage, step, sample):
                document = documents.setdefault(piece.origin, _Attribution(stage, sample, piece))
                document.add(stage, step, sample, piece, share * cosine)
    if not scored:
        raise D3dsError(f"{run} holds no sample's sketch; train with a larger schedule.watch_gb")
    if scored < (trained := sum(map(_samples_trained, stages))):
        log.warning(
            "%s of the %s trained samples have a sketch, and only those are ranked. "
            "A larger schedule.watch_gb keeps more.",
            f"{scored:,}",
            f"{trained:,}",
        )
    sign = -1 if raised else 1
    ranked = (document for document in documents.values() if sign * document.score > 0)
    return [
        document.as_json() for document in heapq.nlargest(top, ranked, lambda d: sign * d.score)
    ]


def _cosines(stage: StageHistory, direction: np.ndarray) -> Iterator[tuple[int, int, float]]:
    """Yield the step, id and cosine of each sample that has a sketch."""
    by_step: dict[int, list[tuple[int, float]]] = {}
    trained = range(stage.store.progress()["trained_steps"])
    for steps, rows, sketches in read_samples(stage.store.root, len(direction), trained):
        lengths = np.linalg.norm(sketches, axis=1)
        cosines = sketches @ direction / np.where(lengths > 0, lengths, 1)
        for step, row, cosine in zip(steps, rows, cosines, strict=True):
            by_step.setdefault(int(step), []).append((row, float(cosine)))
    first = min(by_step, default=trained.stop)
    for step, ids in enumerate(stage.store.rows(first, trained.stop), first):
        yield from ((step, int(ids[row]), cosine) for row, cosine in by_step.get(step, ()))


def _trained_pieces(
    stage: StageHistory, step: int, sample: int
) -> list[tuple[DocumentSpan, float]]:
    """Return each trained piece with its share of the sample's score, which goes by tokens."""
    pieces = stage.trained_documents(step, sample)
    tokens = sum(piece.stop - piece.start for piece in pieces)
    return [(piece, (piece.stop - piece.start) / tokens) for piece in pieces]


def _samples_trained(stage: StageHistory) -> int:
    return int(stage.store.batch_size_at(np.arange(stage.steps)).sum())
