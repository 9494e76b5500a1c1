"""When a run saves a checkpoint, and which of them it keeps."""

import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from d3ds.console import log
from d3ds.run import manifest

MOST_KEPT = 6
ALWAYS_KEPT = 2
"""The latest ones stay even on a full disk: a resume falls back to the second."""
_INTERVALS = (500, 200, 100, 50, 20, 10, 5)
_FEWEST_SAVES = 5
_ROOM_FOR_ONE = 1.1  # times the latest checkpoint: the store and the logs grow too


def save_interval(steps: int, every: int | None) -> int:
    """Return `every`, or else the longest round interval that saves a stage of `steps` often."""
    return every or next((n for n in _INTERVALS if n * _FEWEST_SAVES <= steps), _INTERVALS[-1])


def count_saves(stages: Iterable[tuple[int, int | None]]) -> int:
    """Count a run's saves. Each of `stages` holds the arguments of `save_interval`."""
    saves = start = 0
    for steps, every in stages:
        interval = save_interval(steps, every)
        saves += -(-(start + steps) // interval) - start // interval
        start += steps
    return saves


def most_on_disk(saves: int, keep: int | None) -> int:
    """Return one more than are kept: an old checkpoint goes only when the new one is whole."""
    return min((keep or MOST_KEPT) + 1, saves)


def kept_steps(steps: Sequence[int], keep: int | None) -> list[int]:
    """Choose among `steps`, newest first: the latest `keep`, or else six that thin out.

    The six lie at distances from the newest that about double. So a checkpoint is spare if its
    older neighbour is less than four times as far back as its newer one. The most crowded of
    those goes, and where there is none, the oldest does.
    """
    kept = list(steps[:keep])
    while keep is None and len(kept) > MOST_KEPT:
        back = [kept[0] - step for step in kept]
        ratio, place = min((back[n + 1] / back[n - 1], n) for n in range(ALWAYS_KEPT, MOST_KEPT))
        del kept[place if ratio < 4 else MOST_KEPT]
    return kept


def prune(folder: Path, step: int, keep: int | None) -> None:
    """Delete what is not kept, counting back from the checkpoint of `step`, which is whole."""
    saved = _up_to(folder, step)
    kept = kept_steps(list(map(manifest.checkpoint_step, saved)), keep)
    for checkpoint in saved:
        if manifest.checkpoint_step(checkpoint) not in kept:
            manifest.remove(checkpoint)
    if keep is None:  # so that the older ones never take the room of the store or the model
        make_room(folder, step)


def make_room(folder: Path, step: int) -> None:
    """Delete the oldest checkpoints until one more fits on the disk."""
    saved = _up_to(folder, step)
    while len(saved) > ALWAYS_KEPT:
        size = sum(path.stat().st_size for path in saved[0].iterdir())
        if shutil.disk_usage(folder).free >= _ROOM_FOR_ONE * size:
            break
        log.info("the disk is short of room, so %s is deleted", saved[-1])
        manifest.remove(saved.pop())


def _up_to(folder: Path, step: int) -> list[Path]:
    return [c for c in manifest.checkpoints_in(folder) if manifest.checkpoint_step(c) <= step]
