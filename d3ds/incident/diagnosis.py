"""A run's spikes, and the documents behind them."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.console import counted
from d3ds.incident.history import StageHistory, read_history
from d3ds.incident.spikes import Rise, loss_rise, norm_rise
from d3ds.incident.suspects import Suspect, compare_samples, odd_losses, repeats
from d3ds.run.reader import logged_losses

SPIKE = 6.0
"""In robust standard deviations of the loss or of the gradient norm."""
BUMP = 4.0
"""A rise of this much is a spike only if a sample stands out."""
MOST_STEPS = 1000

_MOST_TOKENS_TO_READ = 2**26
_GAP = 3  # steps this close together are one spike
_TEXT_CHARS = 300


@dataclass(frozen=True)
class HighStep:
    """A step whose loss or gradient norm is far above the usual."""

    stage: StageHistory
    step: int
    """From 1, in the whole run."""
    deviations: float
    words: str
    suspects: list[Suspect] | None
    """None if the samples' losses are not on record."""


@dataclass
class Spike:
    """High steps that follow each other closely."""

    steps: list[HighStep]

    @property
    def step(self) -> int:
        return self.steps[0].step

    @property
    def peak(self) -> HighStep:
        return max(self.steps, key=lambda high: high.deviations)

    def describe(self) -> str:
        last = self.steps[-1].step
        where = f"Step {self.step}" if last == self.step else f"Steps {self.step} to {last}"
        if found := {suspect.sample for high in self.steps for suspect in high.suspects or ()}:
            verdict = (
                f"{counted(len(found), 'sample')} {'stand' if len(found) > 1 else 'stands'} out."
            )
        elif self.steps[0].suspects is None:
            verdict = "The losses of its samples are not on record, so none can be blamed."
        else:
            verdict = "No sample stands out, so the cause is likely not the data."
        return f"{where}: {self.peak.words}. {verdict}"


@dataclass
class Diagnosis:
    """`notes` say what could not be looked at."""

    steps: int
    spikes: list[Spike]
    notes: list[str] = field(default_factory=list)


def diagnose(path: Path, most_steps: int = MOST_STEPS) -> Diagnosis:
    """Looks at the samples of the `most_steps` highest steps."""
    stages, curves, lacking = read_history(path), [], 0
    found = Diagnosis(sum(stage.steps for stage in stages), [])
    logged = cache(lambda: logged_losses(stages[0].run, found.steps))
    for stage in stages:
        losses, norms = stage.losses.series(stage.steps)
        if (unknown := np.isnan(losses)).any():
            lacking += int(unknown.sum())
            losses[unknown] = logged()[stage.first_step :][: stage.steps][unknown]
        curves.append((loss_rise(losses), norm_rise(norms)))
    if lacking:
        found.notes.append(
            f"{lacking:,} of {counted(found.steps, 'step')} have no sample losses or gradient norm "
            "on record. An earlier d3ds kept none, and your own loop must call "
            "scheduler.record_loss() and record_step()."
        )
    heights = [np.maximum(loss.deviations, norm.deviations) for loss, norm in curves]
    candidates = [
        (float(own[step]), number, int(step))
        for number, own in enumerate(heights)
        for step in np.flatnonzero(own >= BUMP)
    ]
    candidates.sort(reverse=True)
    if left := sum(height >= SPIKE for height, *_ in candidates[most_steps:]):
        found.notes.append(
            f"Only the {most_steps:,} highest steps are shown; {left:,} more spiked."
        )
    examiner = _Examiner()
    examined = (examiner.at(stages[n], step, *curves[n]) for _, n, step in candidates[:most_steps])
    for high in sorted(filter(None, examined), key=lambda high: high.step):
        last = found.spikes[-1].steps[-1] if found.spikes else None
        if last and last.stage is high.stage and high.step - last.step <= _GAP:
            found.spikes[-1].steps.append(high)
        else:
            found.spikes.append(Spike([high]))
    return found


class _Examiner:
    """Examines steps, the highest first. The search for repeats reads tokens, and has a budget."""

    def __init__(self) -> None:
        self._tokens_left = _MOST_TOKENS_TO_READ

    def at(self, stage: StageHistory, step: int, loss: Rise, norm: Rise) -> HighStep | None:
        """None if it is no spike after all."""
        suspects, has_high_norm = None, norm.deviations[step] >= BUMP
        if (compared := compare_samples(stage, step, loss)) is not None:
            suspects = odd_losses(stage, compared, low_too=has_high_norm)
            if not suspects and has_high_norm and self._tokens_left > 0:
                self._tokens_left -= int(compared.records["targets"].sum())
                suspects = repeats(stage, compared)
        height = max(loss.deviations[step], norm.deviations[step])
        if height < SPIKE and not suspects:
            return None
        words = [
            f"the {name} rose to {rise.values[step]:.4g} from about {rise.usual[step]:.4g}"
            for name, rise in [("loss", loss), ("gradient norm", norm)]
            if rise.deviations[step] >= BUMP
        ]
        return HighStep(stage, stage.first_step + step + 1, height, ", and ".join(words), suspects)


def ranked_documents(spikes: list[Spike]) -> list[dict[str, Any]]:
    """What `d3ds spikes` prints, worst first. In someone else's loop they are samples.

    Each high step's deviations are divided among its suspects. A document's score is its sum.
    """
    shares: dict[Any, list[tuple[float, HighStep, Suspect]]] = defaultdict(list)
    for high in (high for spike in spikes for high in spike.steps):
        total = sum(suspect.weight for suspect in high.suspects or ())
        for suspect in high.suspects or ():
            key = suspect.piece.origin if suspect.piece else (high.stage.name, suspect.sample)
            shares[key].append((high.deviations * suspect.weight / total, high, suspect))
    return sorted(map(_entry, shares.values()), key=lambda entry: -entry["score"])


def _entry(shares: list[tuple[float, HighStep, Suspect]]) -> dict[str, Any]:
    """`step` is the first that the document spiked in. The text is of its worst piece."""
    steps = sorted({high.step for _, high, _ in shares})
    _, high, (sample, piece, loss, _) = max(shares, key=lambda share: share[0])
    entry, text = {"step": steps[0]} | (piece.origin.as_json() if piece else {}), None
    if piece and (samples := high.stage.samples):
        text = samples.decode(samples.tokens(sample)[piece.start : piece.stop])[:_TEXT_CHARS]
    score = round(float(sum(share for share, *_ in shares)), 2)
    own = {"loss": round(loss, 4) if np.isfinite(loss) else None, "score": score, "steps": steps}
    return entry | high.stage.identify(sample) | own | {"text": text}
