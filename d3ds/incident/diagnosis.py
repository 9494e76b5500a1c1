"""The entry point of `d3ds spikes`, which finds a run's spikes and the documents behind them.

`spikes` finds the high steps, `peers` and `suspects` their outlying samples, and `documents` adds
up the evidence for each document.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from d3ds.console import counted
from d3ds.incident.documents import MOST_SUSPECTS, SuspectDocument, blamed_documents
from d3ds.incident.history import StageHistory
from d3ds.incident.spikes import BUMP, FEWEST_STEPS, SPIKE, Rise, loss_rise, norm_rise
from d3ds.incident.suspects import ExaminedStep, Examiner
from d3ds.run.reader import logged_losses

MOST_STEPS = 1000
LATEST_SAMPLES = 50_000
"""The steps of this many latest samples are examined, whether they rose or not."""

_VISIBLE = 2.0  # a rise that shows in a chart
_GAP = 3  # steps this close together are one spike


@dataclass
class Spike:
    """A group of high steps that follow each other closely."""

    steps: list[ExaminedStep]
    documents: list[SuspectDocument] = field(default_factory=list)
    """The blamed documents, worst first, each with only its pieces in these steps."""

    @property
    def step(self) -> int:
        return self.steps[0].number

    @property
    def peak(self) -> ExaminedStep:
        return max(self.steps, key=lambda step: step.height)

    def describe(self) -> str:
        last = self.steps[-1].number
        where = f"Step {self.step}" if last == self.step else f"Steps {self.step} to {last}"
        if found := {s.sample for document in self.documents for s in document.suspects}:
            verb = "stand" if len(found) > 1 else "stands"
            verdict = f"{counted(len(found), 'sample')} {verb} out."
        elif any(step.is_explained for step in self.steps):
            verdict = "It has an odd stretch of a document that is otherwise ordinary."
        elif self.steps[0].compared is None:
            verdict = "The losses of its samples are not on record, so none can be blamed."
        else:
            verdict = "No sample stands out, so the cause is likely not the data."
        return f"{where}: {self._rises()}. {verdict}"

    def _rises(self) -> str:
        """Name each curve that rose, with its own peak. That may lie just beside these steps."""
        stage, words = self.steps[0].stage, []
        first, last = (self.steps[end].number - stage.first_step - 1 for end in (0, -1))
        near = np.arange(max(first - _GAP, 0), min(last + _GAP + 1, stage.steps))
        least = np.where((first <= near) & (near <= last), _VISIBLE, BUMP)
        for name, rise in self.steps[0].curves.items():
            if len(high := near[rise.deviations[near] >= least]):
                peak = high[rise.values[high].argmax()]
                at = "" if first == last == peak else f" at step {stage.first_step + peak + 1}"
                value, usual = rise.values[peak], rise.usual[peak]
                words.append(f"the {name} rose to {value:.4g}{at} from about {usual:.4g}")
        return ", and ".join(words) or "neither the loss nor the gradient norm rose by much"


@dataclass
class Diagnosis:
    """The spikes of a run, and the blamed documents with the worst first."""

    steps: int
    spikes: list[Spike]
    documents: list[SuspectDocument]
    notes: list[str]
    """Messages that say what could not be examined."""

    def highest(self, most: int) -> list[Spike]:
        """Return the `most` highest spikes, in the order of their steps."""
        highest = sorted(self.spikes, key=lambda spike: -spike.peak.height)[:most]
        return sorted(highest, key=lambda spike: spike.step)


def diagnose(stages: list[StageHistory], most_steps: int = MOST_STEPS, since: int = 0) -> Diagnosis:
    """Examine the `most_steps` highest steps and the `LATEST_SAMPLES`, all after step `since`."""
    notes: list[str] = []
    curves, examined = _curves(stages, notes), []
    heights = np.concatenate([[], *(np.maximum(a.deviations, b.deviations) for a, b in curves)])
    is_chosen, earlier = _latest(stages), max(since - stages[0].first_step, 0) if stages else 0
    is_chosen[:earlier], heights[:earlier] = False, 0
    high = np.flatnonzero(heights >= BUMP)
    is_chosen[high[np.argsort(-heights[high], kind="stable")[:most_steps]]] = True
    if left := int((heights[~is_chosen] >= SPIKE).sum()):
        notes.append(f"Only the {most_steps:,} highest steps are shown; {left:,} more spiked.")
    for stage, rises in zip(stages, curves, strict=True):
        start = stage.first_step - stages[0].first_step  # `rewound/N` may lack the first stages
        chosen = np.flatnonzero(is_chosen[start:][: stage.steps]).tolist()
        examined += list(map(Examiner(stage, *rises).at, chosen))
    documents, left = blamed_documents(examined)
    if left:
        notes.append(
            f"Only the {MOST_SUSPECTS:,} oddest samples are traced; {left:,} more are odd."
        )
    return Diagnosis(len(heights) - earlier, _spikes(examined, documents), documents, notes)


def _curves(stages: list[StageHistory], notes: list[str]) -> list[tuple[Rise, Rise]]:
    """Return each stage's loss and gradient norm. A loss that the store lacks is the metrics'."""
    steps, curves, lacking, short = sum(stage.steps for stage in stages), [], 0, 0
    logged = cache(lambda: logged_losses(stages[0].run, stages[0].first_step + steps))
    for stage in stages:
        losses, norms = stage.losses.series(stage.steps)
        if (unknown := np.isnan(losses)).any():
            lacking += int(unknown.sum())
            losses[unknown] = logged()[stage.first_step :][: stage.steps][unknown]
        changes = stage.context_changes()
        loss_parts, norm_parts = np.split(losses, changes), np.split(norms, changes)
        short += sum(len(part) for part in loss_parts if len(part) < FEWEST_STEPS)
        loss = Rise.joined(list(map(loss_rise, loss_parts)))
        curves.append((loss, Rise.joined(list(map(norm_rise, norm_parts)))))
    if lacking:
        notes.append(
            f"{lacking:,} of {counted(steps, 'step')} have no sample losses or gradient norm "
            "on record. An earlier d3ds kept none, and your own loop must call "
            "scheduler.record_loss() and record_step()."
        )
    if short:
        notes.append(
            f"{counted(short, 'step')} cannot be judged: it takes {FEWEST_STEPS} steps of a stage "
            "at one context length to tell what is usual."
        )
    return curves


def _latest(stages: list[StageHistory]) -> np.ndarray:
    """Whether each step of the run is within the `LATEST_SAMPLES`. A tiny batch counts as 8."""
    sizes = [max(stage.store.identity["batch_size"], 8) for stage in stages]
    by_step = np.repeat(sizes, np.array([stage.steps for stage in stages], int))
    return np.cumsum(by_step[::-1])[::-1] <= LATEST_SAMPLES


def _spikes(examined: list[ExaminedStep], documents: list[SuspectDocument]) -> list[Spike]:
    """Group the steps that spiked, that a blamed document raised, or that show one at its worst."""
    shown = {document.step.number for document in documents}
    trained_in = (suspect.step for document in documents for suspect in document.suspects)
    shown |= {
        step.number for step in trained_in if step.is_explained or _VISIBLE <= step.height < BUMP
    }
    spikes: list[Spike] = []
    spike_of = {}
    for step in (step for step in examined if step.height >= SPIKE or step.number in shown):
        last = spikes[-1].steps[-1] if spikes else None
        if not (last and last.stage is step.stage and step.number - last.number <= _GAP):
            spikes.append(Spike([]))
        spikes[-1].steps.append(step)
        if step.number in shown:
            spike_of[step.number] = len(spikes) - 1
    for document in documents:
        by_spike = defaultdict(list)
        for suspect in document.suspects:
            by_spike[spike_of.get(suspect.step.number)].append(suspect)
        for number, suspects in by_spike.items():
            if number is not None:
                spikes[number].documents.append(SuspectDocument(suspects))
    return spikes
