"""`policy: replay` of a run that was amended: its sources, batch sizes and masks, step by step."""

from dataclasses import replace
from typing import TYPE_CHECKING

from msgspec.structs import replace as replace_terms

from d3ds.config.run import RUN_RECORD
from d3ds.data.masking import masked
from d3ds.errors import D3dsError
from d3ds.plan.schedule import Schedule
from d3ds.run.terms import Terms, open_sources, read_terms, require_files
from d3ds.store.reader import Store, find_root
from d3ds.train.stages import Stage

if TYPE_CHECKING:
    from d3ds.train.job import Job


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


def stretches(job: "Job", stage: Stage, history: list[Terms]) -> list[tuple[Stage, int]]:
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
        size = terms.batch_size
        if size % job.ranks:
            raise D3dsError(f"{refusal}: its batch of {size} does not divide by {job.ranks} ranks")
        sizes = range(1, (train.micro_batch_size or 1) + 1)
        micro = max(n for n in sizes if size % (n * job.ranks) == 0)
        resized = train.model_copy(update={"batch_size": size, "micro_batch_size": micro})
        config = stage.config.model_copy(update={"train": resized})
        corpus = masked(parts, terms.masks, job.tokenizer.eos_id)
        found.append((replace(stage, config=config, corpus=corpus, history=history[:number]), stop))
    return found
