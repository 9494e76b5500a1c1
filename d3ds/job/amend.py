"""`--amend`: changed data settings, taken up at a checkpoint with each source where it was.

A source's place is counted from the ledger, whatever order and policy led to it: the draws that
were used, and those that the checkpoint's window holds beyond it, which come first afterwards.
"""

from datetime import UTC, datetime
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from d3ds.config.loading import load_config
from d3ds.config.order import MixConfig
from d3ds.console import no_warnings
from d3ds.data.samples.masking import Masks
from d3ds.errors import D3dsError
from d3ds.files import read_text
from d3ds.incident.samples import SOURCES, record_sources
from d3ds.incident.unrecorded import recognised_parts
from d3ds.job.changes import Changes
from d3ds.job.corrections import (
    Correction,
    Corrections,
    added_and_gone,
    is_read_otherwise,
    is_same_source,
    with_corrections,
)
from d3ds.job.job import Job
from d3ds.job.stages import Stage, by_key, data_section, place_of
from d3ds.run.rewind import set_aside_after, steps_by_stage, without_amendments
from d3ds.run.terms import Terms, open_sources, terms_in
from d3ds.run.timeline import read_timeline
from d3ds.store.reader import LOG, STORE_NAME, Store, open_stages

_USE_EXCLUDE = (
    "An edit shifts all later samples, so bring the files back as they were. To drop documents, "
    "list them in data.exclude; to add some, make them a source with another name"
)
_START_ANEW = "Or start a run with another `output`, and set `model.checkpoint` to this one"
_NOT_AMENDABLE = (
    f"Only sources, weights, the batch size, masks and skipped steps can be amended. {_START_ANEW}"
)


class Amendment:
    """What takes the run in `job`'s folder from its `record` to the job's config, after `step`.

    It replaces any amendment from that step on, of which no trained step remains. Making one
    writes nothing, and refuses what cannot be followed exactly.
    """

    def __init__(self, job: Job, record: dict[str, Any], step: int) -> None:
        self._job, self._step, self._run = job, step, job.config.output
        self._kept, self._config_before = without_amendments(record, step)
        self._steps = {name: n for name, n in steps_by_stage(self._run, step).items() if n}
        self._changes = changes = Changes(job, self._kept, self._steps)
        self.warnings: list[str] = []
        self.corrections = Corrections(open_stages(self._run / STORE_NAME))
        # A corrected source also changes these two, and the refusal should then name that source.
        if set(changes.others) - {"order or its scores", "order.subset"}:
            raise changes.refusal(_NOT_AMENDABLE)
        try:
            recorded = terms_in(self._kept)
            self._before = {n: recorded.get(n) or [self._unrecorded(n)] for n in self._steps}
            self.record = self._amended() if changes else self._kept
            """For `run.json`."""
        except D3dsError as error:
            notes = [*self.corrections.findings, f"--amend cannot take that: {error}"]
            raise changes.refusal(". ".join(notes)) from None
        if changes.others:
            raise changes.refusal(". ".join([*self.corrections.findings, _NOT_AMENDABLE]))
        self.warnings += self.corrections.notes

    def describe(self) -> str:
        keys = dict.fromkeys(key for own in self._changes.by_stage.values() for key in own)
        return f"{', '.join(keys) or 'the config'}, from step {self._step + 1} on"

    def prepare(self) -> None:
        """Before `record` is written: set aside all that came after the checkpoint."""
        job = self._job
        for name, history in self._before.items():
            root = self._run / STORE_NAME / name
            if not (root / LOG / SOURCES).exists():  # `d3ds show` has relied on the old config
                with no_warnings():
                    parts = open_sources(history, job.open_train)
                record_sources(root, parts, job.phases[name].data, job.tokenizer)
        set_aside_after(self._run, self._step)

    def _amended(self) -> dict[str, Any]:
        job, stores, is_redrawn = self._job, open_stages(self._run / STORE_NAME), False
        terms: dict[str, list[Terms]] = {}
        for name, step in self._steps.items():
            stage = job.plan([*terms, name], terms)[-1]  # after the earlier stages, as amended
            before, listed, terms[name] = (
                self._before[name][-1],
                stage.history[-1],
                self._before[name],
            )
            replays = bool(stage.config.replay or stage.config.blend_steps)
            redraws = self._changes.redraws(name) or (replays and is_redrawn)
            if not redraws and name not in self._changes.by_stage:
                continue
            is_redrawn |= redraws
            corrected = self.corrections.find(stage, before, step)
            _check_order(stage, redraws)
            self._check_sources(before, listed)
            self._check_masks(before, listed)
            if redraws:
                is_last = name == list(self._steps)[-1]
                is_followed = len(self._steps) < len(job.phases) and step >= before.steps
                new = _redrawn(before, listed, stores[name], step, corrected)
                new = replace(new, is_closed=not is_last or is_followed)
            else:
                masks = {"masks": listed.masks, "skip_steps": listed.skip_steps}
                new = replace(before, first_step=step, **masks)
            terms[name] = [*terms[name], new]
        amendment = {
            "step": self._step,
            "date": datetime.now(UTC).isoformat(timespec="seconds"),
            "changed": self._changes.by_stage,
            "before": {
                "identity": self._kept["identity"],
                "terms": {name: len(history) for name, history in self._before.items()},
                "config": self._config_before or read_text(self._run / "config.yaml"),
            },
        }
        amendments = [*self._kept.get("amendments", []), amendment]
        return self._kept | {"terms": msgspec.to_builtins(terms), "amendments": amendments}

    def _unrecorded(self, name: str) -> Terms:
        """The terms of a stage that the first release trained, from the config that it ran with."""
        job, begun = self._job, list(self._steps)[: list(self._steps).index(name) + 1]
        config, stage = load_config(self._run / "config.yaml"), job.plan(begun, {})[-1]
        [phase] = (phase for phase in config.phases if phase.name == name)
        parts = recognised_parts(self._run, config, name, job.tokenizer, stage.corpus.parts)
        listed = stage.history[-1]
        now = {source.key: source for source in listed.sources}
        replayed = {s.name for s in listed.sources if not s.is_own}
        sources = [
            now.get(key) or place_of(key, part, len(part), part.name not in replayed)
            for key, part in by_key(parts).items()
        ]
        is_weighted = phase.data.train[0].weight is not None or phase.mix != MixConfig()
        replays = len(begun) > 1 and bool(phase.replay or phase.blend_steps)
        by_size = not (is_weighted or replays or phase.data.unmixed_batches)
        return Terms(
            first_step=0,
            steps=read_timeline(self._run).stages.get(name, {}).get("steps", listed.steps),
            batch_size=self._kept["identity"][f"stage {name}"]["train.batch_size"],
            sources=sources,
            data=[data_section(phase.data), *listed.data],
            masks=Masks(),
            skip_steps=[],
            by_size=by_size,
            is_shuffle=by_size and not name and phase.order.subset is None,
        )

    def _check_sources(self, before: Terms, listed: Terms) -> None:
        if is_read_otherwise(before):  # an edit cannot be told from a correction
            return
        added, gone = added_and_gone(before, listed)
        for new in added:
            for old in gone:
                if is_same_source(old, new):
                    raise D3dsError(f"the source '{old.name}' has been edited. {_USE_EXCLUDE}")
        if added and (removed := [source for source in gone if source.drawable]):
            self.warnings.append(
                f"'{added[0].name}' is read from its start. If it is an edited copy of "
                f"'{removed[0].name}', documents will repeat: keep that one, and use data.exclude"
            )

    def _check_masks(self, before: Terms, listed: Terms) -> None:
        def past(terms: Terms) -> set[int]:
            return {n for a, b in terms.skip_steps for n in range(a, min(b, self._step) + 1)}

        if trained := past(listed) - past(before):
            raise D3dsError(
                f"train.skip_steps: step {min(trained)} is already trained. "
                f"Go back first, with `d3ds rewind {self._run} --step {min(trained) - 1}`"
            )
        for source in listed.sources:
            old, new = (set(t.masks.excluded.get(source.fingerprint, ())) for t in (before, listed))
            if old - new:
                self.warnings.append(
                    f"data.exclude no longer lists some documents of '{source.name}', "
                    "so they will be trained on again"
                )


def _check_order(stage: Stage, redraws: bool) -> None:
    order = stage.config.order
    if stage.schedule.follows:
        raise D3dsError("a replay follows another run's order. Amend that run")
    if redraws and (order.needs_scores or stage.config.data.unmixed_batches):
        what = f"order.method '{order.method}'" if order.needs_scores else "data.unmixed_batches"
        raise D3dsError(
            f"under {what}, sources have no place to keep, so their files, their weights and the "
            f"batch size cannot be amended. data.exclude and train.skip_steps can. {_START_ANEW}"
        )


def _redrawn(
    before: Terms, listed: Terms, store: Store, step: int, corrected: list[Correction]
) -> Terms:
    """The terms that a new run would have, with the places that the run has reached at `step`."""
    sizes = np.array([source.samples for source in before.sources])
    used, ends = np.zeros_like(sizes), np.cumsum(sizes)
    for ids in store.ids(before.drawn_from, step, store.drawn_arrays):
        used += np.bincount(np.searchsorted(ends, ids, side="right"), minlength=len(sizes))
    unused = _rest_of_window(store, step) if step > before.drawn_from else np.empty(0, int)

    size = sum(source.drawable for source in before.sources)
    epochs = (before.progress + int(used.sum())) // size
    now = {source.key: source for source in listed.sources}
    # A corrected source that goes on where it was is first counted in its predecessor's place.
    now |= {each.old: now.pop(each.new) for each in corrected if each.due is not None}
    sources, first_id = [], 0
    for source, count in zip(before.sources, used.tolist(), strict=True):
        waiting = unused[(first_id <= unused) & (unused < first_id + source.samples)] - first_id
        first_id += source.samples
        new = now.pop(source.key, None) or replace(source, drawable=0, is_own=False)
        left = new.drawable - (source.used + count) % max(new.drawable, 1)
        if before.by_size and source.drawable and new.drawable:
            left = source.left + (epochs - before.progress // size) * source.drawable - count
        waiting = [*waiting.tolist(), *source.waiting[count + len(waiting) :]]
        sources.append(replace(new, used=source.used + count, waiting=waiting, left=max(left, 0)))
    shuffled = [s.used + len(s.waiting) for s in sources] if before.is_shuffle else before.shuffled
    sources = with_corrections([*sources, *now.values()], before, corrected)

    progress, size = sum(s.used for s in sources if s.is_own), sum(s.drawable for s in sources)
    if listed.by_size:
        epochs = epochs if before.by_size else progress // size
        progress = (epochs + 1) * size - sum(source.left for source in sources)
    if not any(source.left for source in sources):  # only a removed source had any left
        sources = [replace(source, left=source.drawable) for source in sources]
    places = {"sources": sources, "progress": progress, "shuffled": shuffled, "is_shuffle": False}
    return replace(listed, first_step=step, drawn_from=step, **places)


def _rest_of_window(store: Store, step: int) -> np.ndarray:
    """What the window that `step` steps end in has drawn for later steps, in its planned order."""
    commit = store.commit(store.windows_before(step) - 1)
    return np.hstack(
        [store.read(commit, name)[step - commit.first_step :] for name in store.drawn_arrays]
    ).ravel()
