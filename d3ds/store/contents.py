"""Lists, summarises and verifies a run's stores, for `d3ds store`."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.rows import codes_of, pieces_in, samples_of, shifts_of
from d3ds.store.log import DamageError
from d3ds.store.reader import LEFT_OUT, LOG, Store, open_stages
from d3ds.store.sample_sketches import watch_damage


def ledger(path: Path) -> Iterator[dict[str, Any]]:
    """Yield an entry for each trained step. A step that is only planned has none."""
    step = 0
    for stage, store in open_stages(path).items():
        has_choice = store.identity.get("oversample") or store.identity.get("pool")
        names = ["samples", "left_out"] if has_choice else ["samples"]
        columns = (store.rows(0, store.progress()["trained_steps"], name) for name in names)
        skipped = store.skipped()
        for stage_step, row in enumerate(zip(*columns, strict=True)):
            step += 1
            # A pool marks the candidates that it lacked with -1.
            ids = (samples_of(drawn[drawn >= 0]).tolist() for drawn in row)
            entry: dict[str, Any] = {"step": step, **dict(zip(names, ids, strict=True))}
            if (count := pieces_in(row[0])) > 1:
                entry |= {"pieces": (codes_of(row[0]) - count).tolist(), "pieces_per_sample": count}
            if (shifts := shifts_of(row[0])).any():
                entry["shifts"] = shifts.tolist()
            entry |= {"stage": stage} if stage else {}
            yield entry | ({"skipped": True} if stage_step in skipped else {})


def never_drawn(path: Path) -> Iterator[dict[str, Any]]:
    """Yield, for each stage, the samples that `order.subset` left out."""
    for stage, store in open_stages(path).items():
        file = store.root / LOG / LEFT_OUT
        ids = np.flatnonzero(np.unpackbits(np.load(file))).tolist() if file.exists() else []
        yield {"left_out": ids} | ({"stage": stage} if stage else {})


def summary(path: Path) -> dict[str, Any]:
    stages = {stage: _summary(store) for stage, store in open_stages(path).items()}
    return stages.get("") or {"stages": stages}


def _summary(store: Store) -> dict[str, Any]:
    arrays: Counter[str] = Counter()
    seconds: Counter[str] = Counter()
    fallbacks = 0
    for window in range(len(store.log)):
        commit = store.commit(window)
        arrays.update(commit.chunks.keys())
        seconds.update(commit.seconds)
        fallbacks += commit.fallback is not None
    return {
        "format_version": store.attributes["format_version"],
        **store.identity,
        "windows": len(store.log),
        "planned_steps": store.planned_steps(),
        **store.progress(),
        "fallback_windows": fallbacks,
        "arrays": {name: store.array(name).shape for name in sorted(arrays)},
        "seconds": {name: round(total, 3) for name, total in seconds.items()},
        "bytes": sum(file.stat().st_size for file in store.root.rglob("*") if file.is_file()),
    }


def damage(store: Store) -> Iterator[str]:
    """Check every byte, and yield a message for each damaged chunk, log line or file."""
    try:
        progress = store.progress()
    except DamageError as error:
        progress = {"trained_steps": 0, "pruned_windows": 0}
        yield str(error)
    planned: int | None = 0
    for window in range(len(store.log)):
        try:
            commit = store.commit(window)
        except DamageError as error:
            planned = None
            yield str(error)
            continue
        planned = commit.first_step + commit.steps
        for name in commit.chunks:
            if store.is_pruned(name, window):
                continue
            try:
                store.read(commit, name)
            except DamageError as error:
                yield str(error)
    yield from watch_damage(store.root)
    if planned is not None and planned < progress["trained_steps"]:
        yield (
            f"window {len(store.log)}: {store.log.path} ends at step {planned}, "
            f"but {progress['trained_steps']} steps were trained"
        )
