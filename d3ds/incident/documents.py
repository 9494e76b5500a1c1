"""Decides which documents to blame for the samples that stand out.

Ordinary text has odd stretches, such as a table or a long link, and a shuffle scatters a bad
document over many steps. So the evidence is added up for each document. The higher a step rose, the
less evidence is needed.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from d3ds.incident.peers import STANDS_OUT
from d3ds.incident.spikes import BUMP, SPIKE
from d3ds.incident.suspects import ExaminedStep, Suspect, suspects_in
from d3ds.rows import codes_of, row_ids, samples_of

MOST_SUSPECTS = 5000

# The deviations that a document's samples must add up to, where no step spiked.
_EVIDENCE_AT_A_BUMP = 12.0
_EVIDENCE_AT_NO_RISE = 36.0
_EVIDENCE_PER_SAMPLE = 0.01  # of all that were examined, or a long run would blame every oddity
_NORM_SPIKE_OF_A_STRETCH = 3 * SPIKE
_SOMEWHAT_ODD = 3.0
_UNSEEN_SAMPLES = 2  # so many of a document's other samples are taken to be ordinary
_USUAL_REPEATS = 0.5  # a source with this share of repeating samples is meant to have them
_TEXT_CHARS = 300


@dataclass(frozen=True)
class SuspectDocument:
    """The pieces of one document that stood out. In a user's loop, a document is a sample."""

    suspects: list[Suspect]

    @property
    def score(self) -> float:
        return sum(map(_score, self.suspects))

    @property
    def worst(self) -> Suspect:
        return max(self.suspects, key=_score)

    @property
    def step(self) -> ExaminedStep:
        """The first step that the document raised, or else the step of its worst piece."""
        raised = [suspect.step for suspect in self.suspects if suspect.step.is_explained]
        return min(raised, key=lambda step: step.number, default=self.worst.step)

    def as_json(self) -> dict[str, Any]:
        """Return a line of `d3ds spikes`. Its sample, loss and text are the worst piece's."""
        step, sample, piece, loss, _ = self.worst
        entry = {"step": self.step.number} | (piece.origin.as_json() if piece else {})
        text = step.stage.kept_text(sample)
        if piece and (samples := step.stage.samples):
            text = samples.decode(samples.tokens(sample)[piece.start : piece.stop])
        details = {
            "loss": round(loss, 4) if np.isfinite(loss) else None,
            "score": round(float(self.score), 2),
            "steps": sorted({suspect.step.number for suspect in self.suspects}),
            "text": text and text[:_TEXT_CHARS],
        }
        return entry | step.stage.identify(sample) | details


def _score(suspect: Suspect) -> float:
    return suspect.outlier_score * max(suspect.step.explained_height, 1)


def blamed_documents(steps: list[ExaminedStep]) -> tuple[list[SuspectDocument], int]:
    """Return the blamed documents, worst first, and how many outliers exceeded `MOST_SUSPECTS`."""
    steps = [step for step in steps if step.compared is not None]
    _ignore_usual_repeats(steps)
    odd = [
        (step.outlier_score[row] * max(step.explained_height, 1), step, row)
        for step in steps
        for row in np.flatnonzero(step.outlier_score >= STANDS_OUT).tolist()
    ]
    odd.sort(key=lambda item: -item[0])
    by_document = defaultdict(list)
    for _, step, row in odd[:MOST_SUSPECTS]:
        for suspect in suspects_in(step, row):
            key = (
                suspect.piece.origin
                if suspect.piece
                else (step.stage.name, samples_of(suspect.sample))
            )
            by_document[key].append(suspect)
    blamed = filter(_BlameRule(steps).blames, map(SuspectDocument, by_document.values()))
    left = sum(step.is_explained for _, step, _ in odd[MOST_SUSPECTS:])
    return sorted(blamed, key=lambda document: -document.score), left


def _ignore_usual_repeats(steps: list[ExaminedStep]) -> None:
    """Clear the scores of repeats in a source that mostly repeats, unless their step spiked."""
    drawn, repeating = Counter[tuple[str, int]](), Counter[tuple[str, int]]()
    if not any(step.repeats for step in steps):
        return
    sources = [step.stage.source_of(step.compared.ids).tolist() for step in steps if step.compared]
    for step, source_ids in zip(steps, sources, strict=True):
        drawn.update((step.stage.name, source) for source in source_ids)
        repeating.update((step.stage.name, source_ids[row]) for row in step.repeats)
    for step, source_ids in zip(steps, sources, strict=True):
        for row in () if step.explained_height >= SPIKE else step.repeats:
            key = step.stage.name, source_ids[row]
            if repeating[key] >= _USUAL_REPEATS * drawn[key]:
                step.outlier_score[row] = 0


class _BlameRule:
    """Weighs a document's evidence against its steps' heights: docs/methods.md#spike-detection."""

    def __init__(self, steps: list[ExaminedStep]) -> None:
        seen, odd = defaultdict(list), defaultdict(list)
        for step in steps:
            assert step.compared is not None
            seen[step.stage].append(
                samples_of(step.compared.ids)[step.compared.records["targets"] > 0]
            )
            odd[step.stage].append(
                samples_of(step.compared.ids)[step.outlier_score >= _SOMEWHAT_ODD]
            )
        self._seen = {stage: np.sort(np.concatenate(ids)) for stage, ids in seen.items()}
        self._odd = {stage: np.sort(np.concatenate(ids)) for stage, ids in odd.items()}
        examined = sum(len(step.outlier_score) for step in steps)
        self._at_no_rise = max(_EVIDENCE_AT_NO_RISE, _EVIDENCE_PER_SAMPLE * examined)

    def blames(self, document: SuspectDocument) -> bool:
        raised = [suspect.step for suspect in document.suspects if suspect.step.is_explained]
        if any(s.loss_height >= SPIKE or s.norm_height >= _NORM_SPIKE_OF_A_STRETCH for s in raised):
            return True
        height = max((step.height for step in raised), default=0)
        needed = 0 if height >= SPIKE else _EVIDENCE_AT_A_BUMP if height >= BUMP else None
        by_sample: dict[int, float] = defaultdict(float)  # a second epoch is no new evidence
        for suspect in document.suspects:
            row = row_ids(samples_of(suspect.sample), codes_of(suspect.sample))
            by_sample[row] = max(by_sample[row], suspect.outlier_score)
        is_enough = sum(by_sample.values()) >= (self._at_no_rise if needed is None else needed)
        return is_enough and self._is_mostly_odd(document.worst)

    def _is_mostly_odd(self, suspect: Suspect) -> bool:
        """Whether at least half of the document's examined tokens lie in somewhat odd samples."""
        stage = suspect.step.stage
        if suspect.piece is None or stage.samples is None:
            return True
        ids, tokens = stage.samples.holding(suspect.sample, suspect.piece.origin)
        seen, odd = (tokens[_among(ids, table[stage])].sum() for table in (self._seen, self._odd))
        unseen = min(tokens.sum() - seen, _UNSEEN_SAMPLES * stage.samples.seq_len(suspect.sample))
        return bool(2 * odd >= seen + unseen)


def _among(ids: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    return np.searchsorted(ascending, ids, "right") > np.searchsorted(ascending, ids)
