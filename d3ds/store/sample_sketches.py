"""Stores each watched sample's sketch, for as many of the latest steps as a byte budget holds.

Every rank appends to its own files, `samples/RANK/FIRST_STEP.bin`, and deletes its own old ones. So
no sketch passes through rank 0, and no rank waits for another.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from d3ds.files import writing_to
from d3ds.store.log import DamageError
from d3ds.store.watched import WATCH, StepRecords, WatchLog, is_intact

_FILES_IN_BUDGET = 16  # for each rank; deleting one frees that part of the budget
_RECORDS_PER_READ = 256


def sample_dtype(dim: int) -> np.dtype:
    """Return a sample's record: its sketch is `scale * values`, and its batch row is `place`."""
    head = [("step", "<u8"), ("place", "<u4"), ("scale", "<f4")]
    return np.dtype([*head, ("values", "<f2", (dim,)), ("crc", "<u4")])


def steps_within(budget: float, batch_size: int, dim: int) -> int:
    """Count the steps whose sketches fit in `budget` bytes."""
    return int(budget // (batch_size * sample_dtype(dim).itemsize))


class SampleWriter:
    """Writes one rank's sketches, and takes over a share of the folders of ranks that are gone."""

    def __init__(self, root: Path, dim: int, kept_steps: int, rank: int, ranks: int) -> None:
        self._folder, self._dtype = root / WATCH / "samples", sample_dtype(dim)
        self._kept_steps, self._rank, self._ranks = kept_steps, rank, ranks
        self._files: dict[Path, int] = {}  # the first step of each that may hold sketches
        self._unsynced: set[Path] = set()

    def open(self, step: int) -> None:
        """Resume at `step`, and drop what an earlier attempt wrote from there on."""
        folders = (f for f in self._folder.glob("[0-9]*") if f.name.isdigit())
        mine = [folder for folder in folders if int(folder.name) % self._ranks == self._rank]
        self._files = {path: int(path.stem) for folder in mine for path in _files_in(folder)}
        for path, first in list(self._files.items()):
            if first >= step:
                self._delete(path)
            else:
                StepRecords(path, self._dtype).truncate(step)

    def write(self, step: int, places: np.ndarray, sketches: np.ndarray, pieces: int = 1) -> None:
        """Write a step's sketches. If its samples are cut into `pieces`, fewer steps fit."""
        if not (kept_steps := self._kept_steps // pieces):
            return
        for path, first in list(self._files.items()):
            if first <= step - kept_steps:
                self._delete(path)
        first = step - step % max(kept_steps // _FILES_IN_BUDGET, 1)
        first = max([first, *self._files.values()])  # files span more steps as the context grows
        path = self._folder / str(self._rank) / f"{first}.bin"
        if path not in self._files:
            with writing_to(path):
                path.parent.mkdir(parents=True, exist_ok=True)
            self._files[path] = first
        records = np.zeros(len(places), self._dtype)
        records["step"], records["place"] = step, places
        records["scale"] = scales = np.abs(sketches).max(axis=1)
        records["values"] = sketches / np.where(scales > 0, scales, 1)[:, None]
        StepRecords(path, self._dtype).append(records)
        self._unsynced.add(path)

    def sync(self) -> None:
        while self._unsynced:
            StepRecords(self._unsynced.pop(), self._dtype).sync()

    def _delete(self, path: Path) -> None:
        with writing_to(path):
            path.unlink(missing_ok=True)
        del self._files[path]


def read_samples(
    root: Path, dim: int, steps: range
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield the kept sketches of these steps in chunks, as (steps, rows in the batch, sketches)."""
    for folder in sorted((root / WATCH / "samples").glob("[0-9]*")):
        for path in _files_in(folder):
            if int(path.stem) >= steps.stop:
                continue
            file = StepRecords(path, sample_dtype(dim))
            mapped = file.mapped()
            if not len(mapped) or mapped["step"][-1] < steps.start:
                continue
            for start in range(0, len(mapped), _RECORDS_PER_READ):
                records = file.checked(mapped[start : start + _RECORDS_PER_READ])
                wanted = records[(records["step"] >= steps.start) & (records["step"] < steps.stop)]
                sketches = wanted["values"].astype(np.float32) * wanted["scale"][:, None]
                yield wanted["step"].astype(np.int64), wanted["place"].astype(np.int64), sketches


def watch_damage(root: Path) -> Iterator[str]:
    """Yield a message for each damaged file of `watch`."""
    try:
        log = WatchLog.find(root)
    except DamageError as error:
        yield str(error)
        return
    if log is not None:
        paths = sorted(log.folder.glob("samples/*/*.bin"))
        files = [log.norms, log.sums, *(StepRecords(path, sample_dtype(log.dim)) for path in paths)]
        yield from (f"{file.path} is damaged" for file in files if not is_intact(file.mapped()))


def _files_in(folder: Path) -> list[Path]:
    return sorted((p for p in folder.glob("*.bin") if p.stem.isdigit()), key=lambda p: int(p.stem))
