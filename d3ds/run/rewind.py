"""Taking a run back to a checkpoint. What came after moves to `rewound/N` in its folder.

That folder is made first, under a name that holds the step, and gets its real name last. All that
lies between can be done twice, so after a kill the next rewind or start finishes the work.
"""

import os
import re
import time
from itertools import count
from pathlib import Path
from typing import Any

from d3ds.config.run import RUN_RECORD
from d3ds.errors import D3dsError
from d3ds.files import (
    PARTIAL,
    Lock,
    copy_once,
    lock,
    move,
    publish,
    sync,
    write_atomically,
    writing_to,
)
from d3ds.incident.samples import SOURCES
from d3ds.job.ramp import listed_sizes
from d3ds.report.page import REPORT
from d3ds.run import manifest
from d3ds.run.evaluations import EVALUATIONS, forget_evaluations, read_evaluations
from d3ds.run.record import read_record, write_record
from d3ds.run.terms import Terms, read_terms
from d3ds.run.timeline import TIMELINE, append_event
from d3ds.store.arrays import METADATA, read_json
from d3ds.store.log import DamageError
from d3ds.store.losses import LossLog
from d3ds.store.reader import LOG, STORE_NAME, open_stages
from d3ds.store.watched import WatchLog
from d3ds.store.watched_changes import resize_sums, set_aside_watched
from d3ds.store.writer import StoreWriter, list_stages, restate

LOCK = ".lock"
REWOUND = "rewound"
_LOCK_PATIENCE_SECONDS = 2  # ranks that were just killed may not be gone yet
_UNFINISHED = re.compile(rf"(\d+)\.step-(\d+){PARTIAL}")


def lock_run(run: Path) -> Lock:
    deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
    with writing_to(run):
        while (holder := lock(run / LOCK, wait=False)) is None:
            if time.monotonic() > deadline:
                raise D3dsError(f"{run} is locked: another run is writing to it")
            time.sleep(0.1)
    return holder


def rewind(run: Path, step: int) -> tuple[int, Path | None]:
    """To the newest checkpoint not after `step`. Returns its step, and where the rest went."""
    if not (run / RUN_RECORD).is_file():
        raise D3dsError(f"{run} is not a run of `d3ds train`: it has no {RUN_RECORD}")
    read_record(run)
    finish_rewind(run)
    with lock_run(run):
        saved = manifest.checkpoints_in(run / "checkpoints")
        checkpoint = next((c for c in saved if manifest.checkpoint_step(c) <= step), None)
        if checkpoint is None:
            oldest = f"the oldest is of step {manifest.checkpoint_step(saved[-1])}" if saved else ""
            raise D3dsError(
                f"{run} has no checkpoint up to step {step}; {oldest or 'it has none'}. "
                "To keep more of them in future, set a high train.keep_checkpoints."
            )
        try:
            listed = manifest.read_manifest(checkpoint)
            for name in listed["files"]:
                manifest.verify_file(checkpoint, listed, name)
        except DamageError as damage:
            raise D3dsError(f"cannot rewind to {checkpoint}: {damage}. Go back further.") from None
        step = manifest.checkpoint_step(checkpoint)
        return step, set_aside_after(run, step)


def unfinished_rewinds(run: Path) -> list[Path]:
    return [path for path in run.glob(f"{REWOUND}/*") if _UNFINISHED.fullmatch(path.name)]


def finish_rewind(run: Path) -> None:
    """Complete one that was killed halfway, if there is one."""
    if unfinished_rewinds(run):
        with lock_run(run):
            for aside in unfinished_rewinds(run):
                _set_aside(run, aside)


def set_aside_after(run: Path, step: int) -> Path | None:
    """For a caller that holds the lock. Returns the folder; None if nothing came after `step`."""
    steps_by_stage(run, step)  # refuses a missing store, before anything moves
    number = next(n for n in count(1) if not (run / REWOUND / str(n)).exists())
    aside = run / REWOUND / f"{number}.step-{step}{PARTIAL}"
    with writing_to(run):
        aside.mkdir(parents=True)
        sync(aside.parent)
        sync(run)
    return _set_aside(run, aside)


def steps_by_stage(run: Path, step: int) -> dict[str, int]:
    """How many of the run's first `step` steps lie in each stage that has begun."""
    stores, steps = open_stages(run / STORE_NAME), {}
    for name, store in stores.items():
        is_last = name == list(stores)[-1]
        steps[name] = step if is_last else min(step, store.progress()["trained_steps"])
        step -= steps[name]
    return steps


def without_amendments(record: dict[str, Any], first: int) -> tuple[dict[str, Any], str | None]:
    """The record without those made at step `first` or later, and the config before them."""
    amendments = record.get("amendments", [])
    kept = [amendment for amendment in amendments if amendment["step"] < first]
    if len(kept) == len(amendments):
        return record, None
    before = amendments[len(kept)]["before"]
    terms = {name: record["terms"][name][:count] for name, count in before["terms"].items()}
    earlier = {"identity": before["identity"], "terms": terms, "amendments": kept}
    return record | earlier, before["config"]


def restate_store(root: Path, history: list[Terms], batch_size: int | None = None) -> None:
    """If the stage has a store yet. `batch_size` is that of the next steps, within a ramp."""
    if not (root / METADATA).exists():
        return
    sources = [(source.name, source.samples) for source in history[-1].sources]
    identity = history[-1].store_identity() | ({"batch_size": batch_size} if batch_size else {})
    restate(root, identity, sources, listed_sizes(history))
    if watched := WatchLog.find(root):  # less the sources of an amendment that was undone
        resize_sums(root, min(watched.sources, len(sources)))


def _set_aside(run: Path, aside: Path) -> Path | None:
    number, step = map(int, _UNFINISHED.findall(aside.name)[0])
    with writing_to(run):
        summary = run / "summary.json"
        if not summary.exists() or read_json(summary)["steps"] != step:
            for name in ("model", summary.name):
                move(run / name, aside / name)
        for checkpoint in manifest.checkpoints_in(run / "checkpoints"):
            if manifest.checkpoint_step(checkpoint) > step:
                move(checkpoint, aside / "checkpoints" / checkpoint.name)
        _cut_metrics(run / "metrics.jsonl", step, aside)
        if any(evaluation.step > step for evaluation in read_evaluations(run)):
            copy_once(run / EVALUATIONS, aside / EVALUATIONS)
            forget_evaluations(run, after=step)
        _cut_stores(run, step, aside)
        _undo_amendments(run, step, aside)
        if not any(aside.iterdir()):
            aside.rmdir()
            return None
        move(run / REPORT, aside / REPORT)
        copy_once(run / TIMELINE, aside / TIMELINE)
        append_event(run, "rewind", step=step, folder=f"{REWOUND}/{number}")
        publish(aside, aside.with_name(str(number)))
    return aside.with_name(str(number))


def _cut_metrics(path: Path, step: int, aside: Path) -> None:
    if not path.exists():
        return
    length = 0
    with path.open("rb") as file:
        for line in file:
            found = re.search(rb'"step": (\d+)', line)
            if not line.endswith(b"\n") or (found and int(found[1]) > step):
                break
            length += len(line)
    if length < path.stat().st_size:
        copy_once(path, aside / path.name)
        os.truncate(path, length)


def _cut_stores(run: Path, step: int, aside: Path) -> None:
    root, steps = run / STORE_NAME, steps_by_stage(run, step)
    while True:  # from the last stage back, as only the last may be listed without its store
        if "" not in steps:
            list_stages(root, list(steps))
        name, trained = steps.popitem()
        own, moved = root / name, aside / STORE_NAME / name
        if trained:
            break
        move(own, moved)
    store = StoreWriter(own, {}, None)
    try:
        store.cut_back(trained, moved)
    finally:
        store.close()
    if moved.exists():  # with these, `d3ds show` reads the steps that were set aside
        LossLog(own).copy_from(trained, moved)
        copy_once(own / LOG / SOURCES, moved / LOG / SOURCES)
        set_aside_watched(own, trained, moved)


def _undo_amendments(run: Path, step: int, aside: Path) -> None:
    record, config = without_amendments(read_record(run), step)
    if config is not None:
        for name in (RUN_RECORD, "config.yaml"):
            copy_once(run / name, aside / name)
        write_atomically(run / "config.yaml", config)
        write_record(run, record)
    for name, history in read_terms(run).items():
        restate_store(run / STORE_NAME / name, history)
