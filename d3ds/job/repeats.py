"""Whether a new run from `model.checkpoint` repeats what that checkpoint was trained on."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from d3ds.config.loading import load_config
from d3ds.errors import D3dsError
from d3ds.job.stages import Stage
from d3ds.model.checkpoint import Start
from d3ds.run import manifest
from d3ds.run.terms import Place, read_terms
from d3ds.run.timeline import read_timeline
from d3ds.store.reader import STORE_NAME, open_stages

_SAMPLES_TO_COMPARE = 100_000
_ADVICE = (
    "To go on from where that run's data stands, resume it instead, with --amend for any changed "
    "data settings"
)


def repeat_warnings(start: Start, stages: Sequence[Stage]) -> list[str]:
    """From the ledger of the run that holds the checkpoint, if one does."""
    run = start.checkpoint.resolve().parent.parent
    if not (run / STORE_NAME).exists() or not start.checkpoint.name.startswith("step-"):
        return []
    with suppress(D3dsError):  # that run's records are no reason to refuse its weights
        for stage in stages:
            steps = min(stage.steps, max(_SAMPLES_TO_COMPARE // stage.drawing.batch_size, 1))
            order = stage.drawing if stage.config.mix.steer else stage.order
            drawn = stage.drawing.sizes.draws(order, 0, steps)
            is_seen = np.zeros(len(drawn), bool)
            for ids in _trained_ids(run, manifest.checkpoint_step(start.checkpoint), stage):
                is_seen |= np.isin(drawn, ids)
            if is_seen.any():
                whose = f"the first {len(drawn):,}" + (f" of '{stage.name}'" if stage.name else "")
                return [
                    f"{start.key}: this run will repeat samples that {run} has trained on: "
                    f"{is_seen.sum():,} of {whose}. {_ADVICE}"
                ]
        return _edited(start, run, stages)
    return []


def _edited(start: Start, run: Path, stages: Sequence[Stage]) -> list[str]:
    """Samples that are cut from other tokens have other ids, but may hold the same documents."""
    paths = {s.path for phase in load_config(run / "config.yaml").phases for s in phase.data.train}
    sizes = {tuple(s) for stage in read_timeline(run).stages.values() for s in stage["sources"]}
    keys = {s.key for history in read_terms(run).values() for s in history[-1].sources}
    for stage in stages:
        own = stage.history[-1].sources
        is_known = all(s.key in keys if keys else (s.name, s.samples) in sizes for s in own)
        shared = [source.path for source in stage.config.data.train if source.path in paths]
        if shared and not is_known:
            return [
                f"{start.key}: {run} has trained on {shared[0]} too, so this run may repeat its "
                f"documents. {_ADVICE}"
            ]
    return []


def _trained_ids(run: Path, steps: int, stage: Stage) -> Iterator[np.ndarray]:
    """What a run's first steps held of the sources that `stage` has too, under that stage's ids."""
    own, terms, listed = stage.history[-1].sources, read_terms(run), read_timeline(run).stages
    first_ids = np.cumsum([0, *(source.samples for source in own)]).tolist()
    first_of = {
        mark: first
        for source, first in zip(own, first_ids, strict=False)
        for mark in _marks(source)
    }
    for name, store in open_stages(run).items():
        trained = min(steps, store.progress()["trained_steps"])
        steps -= trained
        if name in terms:
            theirs = [(source.key, source.samples) for source in terms[name][-1].sources]
        else:  # the first release kept only each source's name and size
            theirs = [(n, size) for n, size in listed.get(name, {}).get("sources", [])]
        starts = np.cumsum([0, *(size for _, size in theirs)])
        firsts = np.array([first_of.get(mark, -1) for mark in theirs])
        for ids in store.ids(0, trained if (firsts >= 0).any() else 0, ["samples"]):
            which = np.searchsorted(starts, ids, side="right") - 1
            yield (ids - starts[which] + firsts[which])[firsts[which] >= 0]


def _marks(source: Place) -> list[tuple[str, int]]:
    return [(source.key, source.samples), (source.name, source.samples)]
