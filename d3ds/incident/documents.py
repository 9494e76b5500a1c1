"""From the samples that stand out to the documents that are blamed.

Ordinary text has odd stretches, such as a table or a long link, and a shuffle scatters a bad
document over many steps. So the evidence is added up for each document. The higher a step rose,
the less of it is needed.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from d3ds.incident.peers import STANDS_OUT
from d3ds.incident.spikes import BUMP, SPIKE
from d3ds.incident.suspects import Step, Suspect, suspects_in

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
class Document:
    """Its pieces that stood out. In someone else's loop, a document is a sample."""

    suspects: list[Suspect]

    @property
    def score(self) -> float:
        return sum(map(_score, self.suspects))

    @property
    def worst(self) -> Suspect:
        return max(self.suspects, key=_score)

    @property
    def step(self) -> Step:
        """The first that it raised. If it raised none, that of its worst piece."""
        raised = [suspect.step for suspect in self.suspects if suspect.step.is_explained]
        return min(raised, key=lambda step: step.number, default=self.worst.step)

    def as_json(self) -> dict[str, Any]:
        """What `d3ds spikes` prints. The sample, its loss and the text are of the worst piece."""
        step, sample, piece, loss, _ = self.worst
        entry, text = {"step": self.step.number} | (piece.origin.as_json() if piece else {}), None
        if piece and (samples := step.stage.samples):
            text = samples.decode(samples.tokens(sample)[piece.start : piece.stop])[:_TEXT_CHARS]
        own = {
            "loss": round(loss, 4) if np.isfinite(loss) else None,
            "score": round(float(self.score), 2),
            "steps": sorted({suspect.step.number for suspect in self.suspects}),
            "text": text,
        }
        return entry | step.stage.identify(sample) | own


def _score(suspect: Suspect) -> float:
    return suspect.oddness * max(suspect.step.explained_height, 1)


def blamed_documents(steps: list[Step]) -> tuple[list[Document], int]:
    """Worst first. Also how many odd samples were not followed up, for being too many."""
    steps = [step for step in steps if step.compared is not None]
    _pardon_usual_repeats(steps)
    odd = [
        (step.oddness[place] * max(step.explained_height, 1), step, place)
        for step in steps
        for place in np.flatnonzero(step.oddness >= STANDS_OUT).tolist()
    ]
    odd.sort(key=lambda each: -each[0])
    by_document = defaultdict(list)
    for _, step, place in odd[:MOST_SUSPECTS]:
        for suspect in suspects_in(step, place):
            key = suspect.piece.origin if suspect.piece else (step.stage.name, suspect.sample)
            by_document[key].append(suspect)
    blamed = filter(_Judge(steps).blames, map(Document, by_document.values()))
    left = sum(step.is_explained for _, step, _ in odd[MOST_SUSPECTS:])
    return sorted(blamed, key=lambda document: -document.score), left


def _pardon_usual_repeats(steps: list[Step]) -> None:
    """Unless the step rose: then its repeats stay odd."""
    drawn, repeating = Counter[tuple[str, int]](), Counter[tuple[str, int]]()
    if not any(step.repeats for step in steps):
        return
    sources = [step.stage.source_of(step.compared.ids).tolist() for step in steps if step.compared]
    for step, own in zip(steps, sources, strict=True):
        drawn.update((step.stage.name, source) for source in own)
        repeating.update((step.stage.name, own[place]) for place in step.repeats)
    for step, own in zip(steps, sources, strict=True):
        for place in () if step.explained_height >= SPIKE else step.repeats:
            key = step.stage.name, own[place]
            if repeating[key] >= _USUAL_REPEATS * drawn[key]:
                step.oddness[place] = 0


class _Judge:
    """Knows which samples were examined, and which of those were at least somewhat odd."""

    def __init__(self, steps: list[Step]) -> None:
        seen, odd = defaultdict(list), defaultdict(list)
        for step in steps:
            assert step.compared is not None
            seen[step.stage].append(step.compared.ids[step.compared.records["targets"] > 0])
            odd[step.stage].append(step.compared.ids[step.oddness >= _SOMEWHAT_ODD])
        self._seen = {stage: np.sort(np.concatenate(ids)) for stage, ids in seen.items()}
        self._odd = {stage: np.sort(np.concatenate(ids)) for stage, ids in odd.items()}
        examined = sum(len(step.oddness) for step in steps)
        self._at_no_rise = max(_EVIDENCE_AT_NO_RISE, _EVIDENCE_PER_SAMPLE * examined)

    def blames(self, document: Document) -> bool:
        raised = [suspect.step for suspect in document.suspects if suspect.step.is_explained]
        if any(s.loss_height >= SPIKE or s.norm_height >= _NORM_SPIKE_OF_A_STRETCH for s in raised):
            return True
        height = max((step.height for step in raised), default=0)
        needed = 0 if height >= SPIKE else _EVIDENCE_AT_A_BUMP if height >= BUMP else None
        by_sample: dict[int, float] = defaultdict(float)  # a second epoch is no new evidence
        for suspect in document.suspects:
            by_sample[suspect.sample] = max(by_sample[suspect.sample], suspect.oddness)
        is_enough = sum(by_sample.values()) >= (self._at_no_rise if needed is None else needed)
        return is_enough and self._is_mostly_odd(document.worst)

    def _is_mostly_odd(self, suspect: Suspect) -> bool:
        """Of the document's tokens, as far as they were examined."""
        stage = suspect.step.stage
        if suspect.piece is None or stage.samples is None:
            return True
        ids, tokens = stage.samples.holding(suspect.sample, suspect.piece.origin)
        seen, odd = (tokens[_among(ids, own[stage])].sum() for own in (self._seen, self._odd))
        unseen = min(tokens.sum() - seen, _UNSEEN_SAMPLES * stage.samples.seq_len)
        return bool(2 * odd >= seen + unseen)


def _among(ids: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    return np.searchsorted(ascending, ids, "right") > np.searchsorted(ascending, ids)
