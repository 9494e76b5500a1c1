"""Adapts the files of `watch` to an amendment or a rewind."""

import sys
from pathlib import Path

import numpy as np

from d3ds.files import PARTIAL, copy_once, move, writing_to
from d3ds.store.watched import WATCH, StepRecords, WatchLog


def resize_sums(root: Path, sources: int) -> None:
    """Give the sums this many sources. After a kill, the same call finishes the work."""
    old = WatchLog.find(root)
    if old is None:
        return
    with writing_to(old.folder):
        move(_partial_sums(old), old.sums.path)
        if old.sources == sources:
            return
        new = WatchLog(root, old.settings | {"sources": sources})
        old.sums.truncate(sys.maxsize)  # drops a torn record
        before, shared = old.sums.checked(old.sums.mapped()), min(old.sources, sources)
        after = np.zeros(len(before), new.sums.dtype)
        after["step"], after["direction"] = before["step"], before["direction"]
        for name in ("samples", "squares", "aimed", "help", "sums"):
            after[name][:, :shared] = before[name][:, :shared]
        partial = StepRecords(_partial_sums(new), new.sums.dtype)
        partial.path.unlink(missing_ok=True)
        partial.append(after)
        partial.sync()
        new.create()  # from here on, only the partial file fits the settings
        move(partial.path, new.sums.path)


def copy_watched(root: Path, step: int, aside: Path) -> None:
    """Save to the store `aside` what the next start will drop: everything from `step` on."""
    for path in (root / WATCH).glob("*.*"):
        copy_once(path, aside / path.relative_to(root))
    for rank in (root / WATCH).glob("samples/*"):
        for path in sorted(rank.glob("[0-9]*.bin"), key=lambda path: -int(path.stem)):
            if int(path.stem) < step:  # a file is named by its first step
                copy_once(path, aside / path.relative_to(root))
                break
            move(path, aside / path.relative_to(root))


def _partial_sums(log: WatchLog) -> Path:
    return log.folder / f"sums-of-{log.sources}{PARTIAL}"
