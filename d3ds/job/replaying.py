"""`policy: replay` in `d3ds train`: following another run's amendments and skipped steps."""

from dataclasses import replace
from pathlib import Path

from msgspec import structs

from d3ds.data.samples.masking import masked
from d3ds.errors import D3dsError
from d3ds.incident.samples import check_unedited
from d3ds.job.opened import OpenedData
from d3ds.job.stages import Stage, in_recorded_order
from d3ds.plan.replay import ReplayedOrder
from d3ds.run.record import RECORD
from d3ds.run.settings import (
    StageSettings,
    batch_sizes_of,
    by_key,
    open_sources,
    read_settings,
    require_files,
)
from d3ds.store.reader import Store, find_root


def followed(store: Path | None) -> tuple[list[StageSettings], set[int]]:
    """Return the history of the stage whose store is replayed, and its skipped steps, from 0."""
    if store is None:
        return [], set()
    root = find_root(store).resolve()
    run, name = root.parent, ""
    if not (run / RECORD).exists():
        run, name = run.parent, root.name
    return read_settings(run).get(name, []), Store(root).skipped()


def under_each_amendment(
    stage: Stage, history: list[StageSettings], data: OpenedData
) -> list[tuple[Stage, int]]:
    """Return the stage under each of the followed run's settings, with the step where they end."""
    if len(history) < 2:
        return [(stage, stage.steps)]
    refusal, own = f"cannot replay {stage.schedule.follows}, which was amended", stage.history[-1]
    records = history[-1].sources
    if not {source.key for source in own.sources} <= {source.key for source in records}:
        raise D3dsError(f"{refusal}: the data has changed")
    if not any((own.masks, own.batch_sizes) == (t.masks, t.batch_sizes) for t in history):
        raise D3dsError(f"{refusal}: give a batch size and data.exclude that it had together")
    if history[-1].drawn_from and not stage.config.train.steps:
        raise D3dsError(f"{refusal}: give the length as train.steps")
    parts = open_sources(history, data.train, stage.corpus.parts)
    require_files(parts, refusal)
    history = [structs.replace(t, sources=records) for t in history if t.first_step < stage.steps]
    listed = dict(zip(by_key(stage.corpus.parts), stage.order.sources, strict=True))
    sources, sizes = in_recorded_order(records, listed), batch_sizes_of(history)
    order = replace(stage.order, sources=sources, batch_sizes=sizes)
    stops, stretches = [*(settings.first_step for settings in history[1:]), stage.steps], []
    for number, (settings, stop) in enumerate(zip(history, stops, strict=True)):
        corpus = masked(parts, settings.masks, data.tokenizer.eos_id)
        so_far = [*history[:number], structs.replace(settings, steps=stage.steps)]
        stretches.append((replace(stage, corpus=corpus, order=order, history=so_far), stop))
    return stretches


def check_replay(stage: Stage, store: Path, data: OpenedData) -> Stage:
    """Refuse an order that does not fit the stage, or is damaged. Return the stage as it ends."""
    last, _ = under_each_amendment(stage, followed(store)[0], data)[-1]
    ReplayedOrder(store, last.history[-1].store_identity(), last.order).check(reads_all=True)
    check_unedited(find_root(store), last.corpus.parts)
    return last
