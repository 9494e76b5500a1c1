"""`policy: replay` of a run that was amended: its sources, batch sizes and masks, step by step."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace as replace_terms

from d3ds.config.run import RUN_RECORD
from d3ds.data.samples.masking import masked
from d3ds.errors import D3dsError
from d3ds.incident.samples import check_unedited
from d3ds.job.ramp import by_batch_size, listed_sizes
from d3ds.job.stages import Stage
from d3ds.plan.replay import StoredOrder
from d3ds.plan.schedule import Schedule
from d3ds.run.terms import Terms, open_sources, read_terms, require_files
from d3ds.store.reader import Store, find_root

if TYPE_CHECKING:
    from d3ds.job.job import Job


def followed(job: "Job", stage: Stage) -> tuple[list[Terms], set[int]]:
    """The terms of the stage that this one replays, if any, and the steps it skipped, from 0."""
    store = Schedule(job.schedule(stage)).follows
    if store is None:
        return [], set()
    root = find_root(store).resolve()
    run, name = root.parent, ""
    if not (run / RUN_RECORD).exists():
        run, name = run.parent, root.name
    return read_terms(run).get(name, []), Store(root).skipped()


def stretches(
    job: "Job", stage: Stage, history: list[Terms], trained: int = 0
) -> list[tuple[Stage, int]]:
    """The rest of the stage, cut where the batch size or the followed run's terms change.

    Each stretch comes with the step at which it ends. A finished stage has one with no step left,
    whose scheduler restores the saved random state.
    """
    found, by_terms = [], _by_terms(job, stage, history)
    for under_terms, stop in by_terms:
        found += by_batch_size(under_terms, trained, stop, job.ranks)
        trained = max(trained, stop)
    return found or by_terms[-1:]


def check_replay(job: "Job", stage: Stage, store: Path) -> None:
    """Refuse an order in `store` that is of other data or batch sizes, too short, or damaged."""
    last, _ = _by_terms(job, stage, followed(job, stage)[0])[-1]
    own, theirs = listed_sizes(last.history), Store(find_root(store))
    identity = last.history[-1].store_identity() | {"batch_size": own[0][1]}
    StoredOrder(store, identity, None).verify(stage.steps)
    check_unedited(theirs.root, last.corpus.parts)
    for step in sorted(step for step, _ in [*own, *theirs.batch_sizes()] if step < stage.steps):
        size = next(size for first, size in reversed(own) if first <= step)
        if size != theirs.batch_size_at(step):
            raise D3dsError(
                f"cannot replay {store}: its step {step + 1} had {theirs.batch_size_at(step)} "
                f"sequences, not {size}. Give that run's train.batch_size and train.batch_ramp."
            )
    if last is not stage:
        stretches(job, stage, followed(job, stage)[0])  # each of its sizes must suit the ranks


def _by_terms(job: "Job", stage: Stage, history: list[Terms]) -> list[tuple[Stage, int]]:
    """The stage under each of the followed run's terms, with the step at which those end."""
    if len(history) < 2:
        return [(stage, stage.steps)]
    refusal, own = f"cannot replay {stage.schedule.follows}, which was amended", stage.history[-1]
    sources, train = history[-1].sources, stage.config.train
    if not {source.key for source in own.sources} <= {source.key for source in sources}:
        raise D3dsError(f"{refusal}: the data has changed")
    if not any((own.masks, own.batch_size) == (t.masks, t.batch_size) for t in history):
        raise D3dsError(f"{refusal}: give a batch size and data.exclude that it had together")
    if history[-1].drawn_from and not train.steps:
        raise D3dsError(f"{refusal}: give the length as train.steps")
    parts = open_sources(history, job.open_train, stage.corpus.parts)
    require_files(parts, refusal)
    history = [replace_terms(t, sources=sources) for t in history if t.first_step < stage.steps]
    stops, found = [*(terms.first_step for terms in history[1:]), stage.steps], []
    for number, (terms, stop) in enumerate(zip(history, stops, strict=True), 1):
        corpus = masked(parts, terms.masks, job.tokenizer.eos_id)
        found.append((replace(stage, corpus=corpus, history=history[:number]), stop))
    return found
