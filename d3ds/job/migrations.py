"""What the earlier releases' runs of `d3ds train` did not record, rebuilt from what they did.

Their checkpoints hold no cursors, so those come from the ledger. The first release also kept no
settings by stage, so those come from the config that it ran with.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs

from d3ds import migrations
from d3ds.config.loading import load_config
from d3ds.config.order import MixConfig
from d3ds.data.samples.masking import Masks
from d3ds.data.samples.parts import Cut
from d3ds.incident.first_release import recognised_parts
from d3ds.job.job import Job
from d3ds.job.stages import Stage
from d3ds.order.cursor import Cursor
from d3ds.order.migrations import with_joint_epoch, with_tilts
from d3ds.order.source import Source
from d3ds.order.state import JointEpoch, OrderState
from d3ds.run.rewind import steps_by_stage
from d3ds.run.settings import SourceRecord, StageSettings, by_key, data_section, read_settings
from d3ds.run.timeline import read_timeline
from d3ds.store.reader import open_stages
from d3ds_kernels.hashing import key_of


def scheduler_state(run: Path, step: int, stages: Sequence[Stage], saved: Any) -> dict[str, Any]:
    """Give the scheduler's state in a run's checkpoint of `step` its cursors."""
    stage, position = stages[-1], saved["position"]
    state, window = state_from_ledger(run, step, stages), position["window"]
    store, end = open_stages(run)[stage.name], window["first_step"] + len(window["samples"])
    if stage.history[-1].drawn_from != position["step"]:  # else the window ends here
        for ids in store.ids(position["step"], end, store.drawn_arrays[1:]):
            state = stage.order.after(state, ids)
    amended_at = [settings.drawn_from for settings in stage.history]
    state = with_tilts(stage.order, state, window["memory"], amended_at)
    return dict(saved) | {"position": migrations.planner_state(position, state.to_json())}


def state_from_ledger(run: Path, step: int, stages: Sequence[Stage]) -> OrderState:
    """Rebuild the cursors of a run's own checkpoint. `stages` are those begun by then."""
    records = {stage.name: stage.history[-1].sources for stage in stages}
    order, seed = stages[-1].order, stages[-1].order.seed
    cursors = _cursors(run, step, records, seed, lambda record: record.cursor_key)
    if order.order.is_curriculum:
        cursors = {key: _in_last_epoch(cursor) for key, cursor in cursors.items()}
    listed = [source for source in order.sources if source.is_listed]
    is_out_of_step = len(listed) > 1 and any(source.drawn_before for source in listed)
    state = OrderState(cursors, is_out_of_step=is_out_of_step)
    trained = steps_by_stage(run, step)[stages[-1].name]
    state, nothing = order.begin(state, trained), np.empty(0, np.int64)
    # Only the real sources know of a subset, and so which epochs have ended.
    state = state.with_cursors({s.key: state.cursors[s.key].after(s, nothing) for s in listed})
    return with_joint_epoch(order, state)


def state_from_parents_ledger(run: Path, step: int, stages: Sequence[Stage]) -> OrderState:
    """Rebuild the cursors of another run's checkpoint, for the sources of these stages."""
    own = [record for stage in stages for record in stage.history[-1].sources]
    by_files = {tuple(record.files): record.cursor_key for record in own}
    by_size = {(record.name, record.samples): record for record in own}
    records = {name: history[-1].sources for name, history in read_settings(run).items()}
    for name, stage in read_timeline(run).stages.items():
        # The first release kept only each source's name and size.
        sizes = map(tuple, stage["sources"])
        found = [by_size.get(each) or SourceRecord(each[0], "", each[1], [], 0) for each in sizes]
        records.setdefault(name, found)
    seed = next(iter(open_stages(run).values())).identity["seed"]
    cursors = _cursors(run, step, records, seed, lambda record: by_files.get(tuple(record.files)))
    cursors = {key: _in_last_epoch(cursor) for key, cursor in cursors.items()}
    epoch = max((cursor.epoch for cursor in cursors.values()), default=0)
    are_in_step = all(cursor.offset >= epoch * cursor.size for cursor in cursors.values())
    return OrderState(cursors, JointEpoch(dict.fromkeys(cursors, epoch)) if are_in_step else None)


def first_release_settings(
    job: Job, stage: Stage, batch_size: int, is_first: bool
) -> StageSettings:
    """Return the settings of a stage that the first release trained. `stage` is today's."""
    run, listed = job.config.output, stage.history[-1]
    config = load_config(run / "config.yaml")
    [phase] = (phase for phase in config.phases if phase.name == stage.name)
    parts = recognised_parts(run, config, stage.name, job.tokenizer, stage.corpus.parts)
    now = {source.key: source for source in listed.sources}
    replayed = {source.name for source in listed.sources if not source.is_own}
    sources = [
        now.get(key) or SourceRecord.of(key, part, len(part), part.name not in replayed, "")
        for key, part in by_key(parts).items()
    ]
    has_weights = phase.data.train[0].weight is not None or phase.mix != MixConfig()
    replays = not is_first and bool(phase.replay or phase.blend_steps)
    return structs.replace(
        listed,
        steps=read_timeline(run).stages.get(stage.name, {}).get("steps", listed.steps),
        batch_sizes=[(0, batch_size)],
        sources=sources,
        data=[data_section(phase.data), *listed.data],
        masks=Masks(),
        skip_steps=[],
        by_size=not (has_weights or replays or phase.data.unmixed_batches),
        tokens_version=0,
    )


def _cursors(
    run: Path,
    step: int,
    records: dict[str, list[SourceRecord]],
    seed: int,
    key_for: Callable[[SourceRecord], str | None],
) -> dict[str, Cursor]:
    """Mark what the ledger holds of a run's first steps, in a cursor for each source and cut."""
    by_cut: dict[tuple[str, Cut], Cursor] = {}
    stores = open_stages(run)
    for name, trained in steps_by_stage(run, step).items():
        by_cut = {
            key: _in_last_epoch(replace(c, trained_earlier=c.trained)) for key, c in by_cut.items()
        }
        own, store = records.get(name, []), stores[name]
        ends = np.cumsum([record.samples for record in own])
        for ids in store.ids(0, trained if own else 0, store.drawn_arrays):
            ids = np.sort(ids)
            for record, end, piece in zip(
                own, ends, np.split(ids, np.searchsorted(ids, ends)), strict=False
            ):
                if len(piece) and (key := key_for(record)):
                    cut = Cut(record.seq_len, record.packed)
                    # With the shuffle that it was drawn by, a cursor needs no bitmap.
                    is_lone = len(own) == 1 and not name
                    shuffle = (
                        key_of("shuffle", seed) if is_lone else key_of("stream", seed, record.key)
                    )
                    cursor = by_cut.pop((key, cut), None) or Cursor(
                        seed, shuffle, record.samples, cut
                    )
                    source = Source(record.name, key, record.samples)
                    by_cut[key, cut] = cursor.after(source, piece - (end - record.samples))
    cursors: dict[str, Cursor] = {}
    for (key, _), cursor in by_cut.items():  # each cut had epochs of its own; the latest goes on
        if earlier := cursors.get(key):
            others = replace(earlier, others=()), *earlier.others
            cursor = replace(
                cursor,
                others=tuple(other for other in others if other.epoch == cursor.epoch),
                trained=cursor.trained + earlier.trained,
                trained_earlier=cursor.trained_earlier + earlier.trained_earlier,
            )
        cursors[key] = cursor
    return cursors


def _in_last_epoch(cursor: Cursor) -> Cursor:
    """End the epochs that a subset or a curriculum left open, or its samples would now sit out."""
    return cursor.at_epoch(cursor.ahead.max() // cursor.size) if cursor.ahead else cursor
