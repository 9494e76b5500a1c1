"""Taking a run back to a checkpoint. What came after moves to `rewound/N` in its folder.

That folder is made first, under a name that holds the step, and gets its real name last. All that
lies between can be done twice, so after a kill the next rewind or start finishes the work.
"""

import os
import re
import shutil
from contextlib import closing
from itertools import count
from pathlib import Path
from typing import Any

from d3ds.errors import D3dsError
from d3ds.files import PARTIAL, copy_once, move, publish, sync, write_atomically, writing_to
from d3ds.run import manifest
from d3ds.run.evaluations import EVALUATIONS, forget_evaluations, read_evaluations
from d3ds.run.folder import REPORT, RunFolder
from d3ds.run.record import RECORD, read_record, write_record
from d3ds.run.settings import StageSettings, read_settings
from d3ds.run.timeline import TIMELINE, append_event
from d3ds.store.arrays import METADATA, read_json
from d3ds.store.log import DamageError
from d3ds.store.losses import LossLog
from d3ds.store.reader import LOG, SOURCES, STORE_NAME, TEXTS, open_stages
from d3ds.store.watched import WatchLog
from d3ds.store.watched_changes import copy_watched, resize_sums
from d3ds.store.writer import StoreWriter, list_stages

REWOUND = "rewound"
_UNFINISHED = re.compile(rf"(\d+)\.step-(\d+){PARTIAL}")


def rewind(run: Path, step: int) -> tuple[int, Path | None]:
    """Go to the newest checkpoint not after `step`. Return its step, and where the rest went."""
    _check_is_run(run)
    finish_rewind(run)
    with RunFolder(run).lock():
        checkpoint = find_checkpoint(run, step)
        verify(checkpoint, f"cannot rewind to {checkpoint}")
        step = manifest.checkpoint_step(checkpoint)
        return step, set_aside_after(run, step)


def find_checkpoint(run: Path, step: int) -> Path:
    """Return the run's newest checkpoint not after `step`."""
    _check_is_run(run)
    saved = manifest.checkpoints_in(run / "checkpoints")
    checkpoint = next((c for c in saved if manifest.checkpoint_step(c) <= step), None)
    if checkpoint is None:
        oldest = f"the oldest is of step {manifest.checkpoint_step(saved[-1])}" if saved else ""
        raise D3dsError(
            f"{run} has no checkpoint up to step {step}; {oldest or 'it has none'}. "
            "To keep more of them in future, set a high train.keep_checkpoints."
        )
    return checkpoint


def verify(checkpoint: Path, refusal: str) -> None:
    try:
        listed = manifest.read_manifest(checkpoint)
        for name in listed["files"]:
            manifest.verify_file(checkpoint, listed, name)
    except DamageError as damage:
        raise D3dsError(f"{refusal}: {damage}. Go back further.") from None


def keep_later_steps(store: StoreWriter, step: int) -> Path:
    """Copy what the store of a user's loop holds beyond `step` to `rewound/N`, beside it."""
    folder = store.root.parent / REWOUND
    aside = next(path for n in count(1) if not (path := folder / str(n)).exists())
    partial = aside.with_name(f"{aside.name}.{store.root.name}{PARTIAL}")
    with writing_to(folder):
        shutil.rmtree(partial, ignore_errors=True)
        _copy_later_steps(store, step, partial / STORE_NAME)
        copy_once(store.root / LOG / TIMELINE, partial / STORE_NAME / LOG / TIMELINE)
        publish(partial, aside)
    append_event(store.root / LOG, "rewind", step=step, folder=f"{REWOUND}/{aside.name}")
    return aside


def unfinished_rewinds(run: Path) -> list[Path]:
    return [path for path in run.glob(f"{REWOUND}/*") if _UNFINISHED.fullmatch(path.name)]


def finish_rewind(run: Path) -> None:
    """Complete a rewind that was killed halfway, if there is one."""
    if unfinished_rewinds(run):
        with RunFolder(run).lock():
            for aside in unfinished_rewinds(run):
                _set_aside(run, aside)


def set_aside_after(run: Path, step: int, is_logged: bool = True) -> Path | None:
    """Rewind, for a caller that holds the lock. Return the folder, if anything went there."""
    steps_by_stage(run, step)  # refuses a missing store, before anything moves
    number = next(n for n in count(1) if not (run / REWOUND / str(n)).exists())
    aside = run / REWOUND / f"{number}.step-{step}{PARTIAL}"
    with writing_to(run):
        aside.mkdir(parents=True)
        sync(aside.parent)
        sync(run)
    return _set_aside(run, aside, is_logged)


def steps_by_stage(run: Path, step: int) -> dict[str, int]:
    """Count how many of the run's first `step` steps lie in each stage that has begun."""
    stores, steps = open_stages(run / STORE_NAME), {}
    for name, store in stores.items():
        is_last = name == list(stores)[-1]
        steps[name] = step if is_last else min(step, store.progress()["trained_steps"])
        step -= steps[name]
    return steps


def without_amendments(record: dict[str, Any], first: int) -> tuple[dict[str, Any], str | None]:
    """Undo the amendments from step `first` on. Return the record, and the config before them."""
    amendments = record.get("amendments", [])
    kept = [amendment for amendment in amendments if amendment["step"] < first]
    if len(kept) == len(amendments):
        return record, None
    before = amendments[len(kept)]["before"]
    settings = {name: record["settings"][name][:n] for name, n in before["settings"].items()}
    earlier = {"identity": before["identity"], "settings": settings, "amendments": kept}
    return record | earlier, before["config"]


def restate_store(root: Path, history: list[StageSettings]) -> None:
    """Make a stage's store, if it has one yet, list the sources of `history`."""
    if not (root / METADATA).exists():
        return
    sources = [(source.name, source.samples) for source in history[-1].sources]
    with closing(StoreWriter(root, {}, None)) as store:
        if len(history) > 1 or store.attributes.get("sources"):
            store.restate(history[-1].store_identity(), sources)
    if watched := WatchLog.find(root):  # less the sources of an amendment that was undone
        resize_sums(root, min(watched.sources, len(sources)))


def _check_is_run(run: Path) -> None:
    if not (run / RECORD).is_file():
        raise D3dsError(f"{run} is not a run of `d3ds train`: it has no {RECORD}")
    read_record(run)


def _set_aside(run: Path, aside: Path, is_logged: bool = True) -> Path | None:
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
        if is_logged:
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
    with closing(StoreWriter(own, {}, None)) as store:
        _copy_later_steps(store, trained, moved)
        store.cut_back(trained)


def _copy_later_steps(store: StoreWriter, step: int, aside: Path) -> None:
    store.copy_later_steps(step, aside)
    if aside.exists():  # with these, `d3ds show` reads the steps that were set aside
        LossLog(store.root).copy_from(step, aside)
        for name in (SOURCES, TEXTS):
            copy_once(store.root / LOG / name, aside / LOG / name)
        copy_watched(store.root, step, aside)


def _undo_amendments(run: Path, step: int, aside: Path) -> None:
    record, config = without_amendments(read_record(run), step)
    if config is not None:
        for name in (RECORD, "config.yaml"):
            copy_once(run / name, aside / name)
        write_atomically(run / "config.yaml", config)
        write_record(run, record)
    for name, history in read_settings(run).items():
        restate_store(run / STORE_NAME / name, history)
