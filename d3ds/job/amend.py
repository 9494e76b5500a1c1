"""`--amend`: recording changed data settings, which hold from a checkpoint on.

The scheduler's cursors keep each source's place. This keeps the run's records true: which ids each
source has, and how much of the stage's length is done.

Where today's code gives a source other tokens than the release that began the run, the old source
is retired and keeps its ids, and the corrected one is added. If both have as many samples, the new
one takes over the old one's cursor.
"""

from datetime import UTC, datetime
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from d3ds.console import no_warnings
from d3ds.data.tokens.cache import VERSION as TOKENS_VERSION
from d3ds.errors import D3dsError
from d3ds.files import read_text
from d3ds.incident.first_release import UNKNOWN
from d3ds.incident.samples import record_sources
from d3ds.job.cursors import state_at
from d3ds.job.job import Job
from d3ds.job.migrations import first_release_settings
from d3ds.order.state import OrderState
from d3ds.rows import pieces_in
from d3ds.run.rewind import set_aside_after, steps_by_stage, without_amendments
from d3ds.run.settings import SourceRecord, StageSettings, open_sources, settings_in
from d3ds.store.reader import LOG, SOURCES, STORE_NAME, Store, open_stages

History = dict[str, list[StageSettings]]

_USE_EXCLUDE = (
    "An edit shifts all later samples, so bring the files back as they were. To drop documents, "
    "list them in data.exclude; to add some, make them a source with another name"
)
_NOT_AMENDABLE = (
    "Only sources, how they are cut, mixed and ordered, the batch size, masks and skipped steps "
    "can be amended. Or start a run with another `output`, and set `model.checkpoint` to this one"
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
        self._changes = changes = job.changes(self._kept, self._steps)
        self.warnings: list[str] = []
        self.corrections: list[str] = []
        """A sentence for each source that today's code reads differently."""
        if changes.others:
            raise changes.refusal(_NOT_AMENDABLE)
        try:
            recorded = settings_in(self._kept)
            self._before = {n: recorded.get(n) or [self._unrecorded(n)] for n in self._steps}
            self.record = self._amended() if changes else self._kept
            """The new content of `run.json`."""
        except D3dsError as error:
            raise changes.refusal(f"--amend cannot take that: {error}") from None
        self.corrections = list(dict.fromkeys(self.corrections))
        self.warnings += self.corrections

    def describe(self) -> str:
        keys = dict.fromkeys(key for own in self._changes.by_stage.values() for key in own)
        return f"{', '.join(keys) or 'the config'}, from step {self._step + 1} on"

    def prepare(self) -> None:
        """Set aside all that came after the checkpoint. It comes before `record` is written."""
        job = self._job
        for name, history in self._before.items():
            root = self._run / STORE_NAME / name
            if not (root / LOG / SOURCES).exists():  # `d3ds show` has relied on the old config
                with no_warnings():
                    parts = open_sources(history, job.data.train)
                record_sources(root, parts, job.phases[name].data, job.tokenizer)
        set_aside_after(self._run, self._step)

    def _amended(self) -> dict[str, Any]:
        job, stores, is_redrawn = self._job, open_stages(self._run / STORE_NAME), False
        history: History = {}
        for name, step in self._steps.items():
            stage = job.plan([*history, name], history)[-1]  # after the earlier stages, as amended
            before, listed = self._before[name][-1], stage.history[-1]
            history[name] = self._before[name]
            replays = bool(stage.config.replay or stage.config.blend_steps)
            redraws = self._changes.redraws(name) or (replays and is_redrawn)
            if not redraws and name not in self._changes.by_stage:
                continue
            if stage.schedule.follows:
                raise D3dsError("a replay follows another run's order. Amend that run")
            is_redrawn |= redraws
            self._check_masks(before, listed)
            new = replace(before, first_step=step, masks=listed.masks, skip_steps=listed.skip_steps)
            if redraws:
                is_last = name == list(self._steps)[-1]
                is_followed = len(self._steps) < len(job.phases) and step >= before.steps
                new = self._redrawn(before, listed, stores[name], step)
                new = replace(new, is_closed=not is_last or is_followed)
            history[name] = [*history[name], new]
            if redraws and new.by_size and not new.is_closed:
                history[name][-1] = replace(new, progress=self._joint_progress(history, before))
        amendment = {
            "step": self._step,
            "date": datetime.now(UTC).isoformat(timespec="seconds"),
            "changed": self._changes.by_stage,
            "before": {
                "identity": self._kept["identity"],
                "settings": {name: len(own) for name, own in self._before.items()},
                "config": self._config_before or read_text(self._run / "config.yaml"),
            },
        }
        amendments = [*self._kept.get("amendments", []), amendment]
        return self._kept | {"settings": msgspec.to_builtins(history), "amendments": amendments}

    def _redrawn(
        self, before: StageSettings, listed: StageSettings, store: Store, step: int
    ) -> StageSettings:
        """Return the settings that a new run would have, with the ids and counts of this one."""
        ends = np.cumsum([source.samples for source in before.sources])
        counts = np.zeros_like(ends)
        for ids in store.ids(before.drawn_from, step, store.drawn_arrays):
            counts += np.bincount(np.searchsorted(ends, ids, side="right"), minlength=len(ends))
        successors = self._successors(before, listed)
        now, sources, progress = {s.key: s for s in listed.sources}, [], before.progress
        for old, count in zip(before.sources, counts.tolist(), strict=True):
            new = now.pop(old.key, None) or replace(old, drawable=0, is_own=False)
            if old.key in successors:
                new = replace(
                    new, name=f"{old.name} (uncorrected)", corrected_by=successors[old.key]
                )
            sources.append(replace(new, used=old.used + count))
            progress += count * old.is_own
        if before.seq_len != listed.seq_len:  # the same share of an epoch is done
            progress = progress * listed.size // before.size
        places = {"sources": [*sources, *now.values()], "progress": progress}
        return replace(listed, first_step=step, drawn_from=step, **places)

    def _joint_progress(self, history: History, before: StageSettings) -> int:
        """Count the samples toward `train.epochs` so that the stage ends with a joint epoch."""
        stages = self._job.plan(list(history), history)
        order, settings = stages[-1].order, stages[-1].history[-1]
        began_anew = not any(source.drawn_before for source in order.sources)
        if not began_anew or self._job.config.model.checkpoint is not None:
            return settings.progress
        saved = state_at(self._job, self._step, stages)
        state = order.begin(saved, settings.drawn_from)
        if state.joint is None:  # its sources began out of step
            return settings.progress
        known = saved.joint.epochs if saved.joint else {}
        has_ended = any(epoch > known[key] for key, epoch in state.joint.epochs.items())
        size = before.size if before.seq_len == settings.seq_len else settings.size
        epochs = -(-settings.progress // size) if has_ended else settings.progress // size
        left = (order.left_in_epoch(state) or 0) + self._unfinished(stages[-1].name, saved)
        return (epochs + 1) * settings.size - left

    def _unfinished(self, name: str, saved: OrderState) -> int:
        """Count the samples' worth of pieces that a context ramp has drawn and not trained."""
        store, step = open_stages(self._run / STORE_NAME)[name], self._steps[name]
        commit = store.commit(store.windows_before(step) - 1)
        rows = store.read_ids(commit)
        rest = rows[step - commit.first_step :].size * (store.identity.get("oversample") or 1)
        return (rest + len(saved.unfinished)) // pieces_in(rows) if pieces_in(rows) > 1 else 0

    def _unrecorded(self, name: str) -> StageSettings:
        begun = list(self._steps)[: list(self._steps).index(name) + 1]
        batch_size = self._kept["identity"][f"stage {name}"]["train.batch_size"]
        stage = self._job.plan(begun, {})[-1]
        return first_release_settings(self._job, stage, batch_size, is_first=len(begun) == 1)

    def _successors(self, before: StageSettings, listed: StageSettings) -> dict[str, str]:
        """Map each corrected source's key to that of its successor. Refuse an edited source."""
        keys, contents = {s.key for s in listed.sources}, {tuple(s.files) for s in listed.sources}
        known = {tuple(source.files) for source in before.sources}
        gone = [s for s in before.sources if s.key not in keys and tuple(s.files) not in contents]
        added = [source for source in listed.sources if tuple(source.files) not in known]
        if before.tokens_version < TOKENS_VERSION:  # an edit cannot be told from a correction
            return self._corrections([source for source in gone if source.drawable], added)
        for old in gone:
            if any(_is_same_source(old, new) for new in added):
                raise D3dsError(f"the source '{old.name}' has been edited. {_USE_EXCLUDE}")
        if added and (removed := [source for source in gone if source.drawable]):
            self.warnings.append(
                f"'{added[0].name}' is read from its start. If it is an edited copy of "
                f"'{removed[0].name}', documents will repeat: keep that one, and use data.exclude"
            )
        return {}

    def _corrections(self, gone: list[SourceRecord], added: list[SourceRecord]) -> dict[str, str]:
        successors = {}
        for old in gone:
            new = next((new for new in added if _is_same_source(old, new)), None)
            if new is None:
                self.corrections.append(f"The source '{old.name}' is no longer read")
                continue
            added.remove(new)
            successors[old.key], is_alike = new.key, old.samples == new.samples
            gives = "may give" if old.key.startswith(UNKNOWN) and is_alike else "gives"
            outcome = f"begins a new epoch, as {new.samples:,} new samples"
            self.corrections.append(
                f"The source '{old.name}' {gives} other tokens than an earlier d3ds read. "
                f"With today's tokens it {'goes on where it was' if is_alike else outcome}"
            )
        return successors

    def _check_masks(self, before: StageSettings, listed: StageSettings) -> None:
        def past(settings: StageSettings) -> set[int]:
            return {n for a, b in settings.skip_steps for n in range(a, min(b, self._step) + 1)}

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


def _is_same_source(old: SourceRecord, new: SourceRecord) -> bool:
    return new.name == old.name or bool(set(new.files) & set(old.files))
