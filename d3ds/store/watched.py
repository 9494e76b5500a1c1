"""The permanent files of `watch`: the sketches' sums by source, and two norms for each step.

Both hold fixed-size records with a checksum each, and only rank 0 writes them.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.files import check_version, write_atomically, writing_to
from d3ds.store.arrays import read_json
from d3ds.store.log import DamageError, checksum
from d3ds.store.reader import LOG
from d3ds.store.records import RecordFile

FORMAT_VERSION = 1
WATCH = f"{LOG}/watch"
NORMS = np.dtype(
    [("step", "<u8"), ("mean_square", "<f4"), ("square_of_mean", "<f4"), ("crc", "<u4")]
)
_SHORTEST_PERIOD = 16
_PERIODS_PER_DOUBLING = 32


def period_of(step: int) -> range:
    """Return the steps that are summed with this one. Periods grow, so a run has a few hundred."""
    length = max(_SHORTEST_PERIOD, (1 << step.bit_length()) // (2 * _PERIODS_PER_DOUBLING))
    return range(step - step % length, step - step % length + length)


def sums_dtype(sources: int, dim: int) -> np.dtype:
    """Return the record of a period's sums, up to and including its `step`."""
    by_source = [(name, "<f8", (sources,)) for name in ("samples", "squares", "aimed", "help")]
    vectors = [("sums", "<f4", (sources, dim)), ("direction", "<f4", (dim,))]
    return np.dtype([("step", "<u8"), *by_source, *vectors, ("crc", "<u4")])


class StepRecords(RecordFile):
    """Records in ascending order of their field `step`, each with its own checksum in `crc`."""

    def append(self, records: np.ndarray) -> None:
        records["crc"] = _checksums(records)
        with writing_to(self.path):
            self.write_at(len(self), records.tobytes())

    def checked(self, records: np.ndarray) -> np.ndarray:
        """Copy some of `mapped()`, and raise if a checksum fails."""
        if not is_intact(copy := np.array(records)):
            raise DamageError(f"{self.path} is damaged. Delete it to go on without what it holds")
        return copy

    def truncate(self, step: int) -> None:
        """Drop the records from `step` on, and whatever a crash has left torn at the end."""
        records = self.mapped()
        kept = len(records)
        while kept and (
            records["step"][kept - 1] >= step or not is_intact(records[kept - 1 : kept])
        ):
            kept -= 1
        del records
        with writing_to(self.path):
            self.shorten(kept)


def is_intact(records: np.ndarray) -> bool:
    return np.array_equal(records["crc"], _checksums(records))


def _checksums(records: np.ndarray) -> np.ndarray:
    rows = np.ascontiguousarray(records).view(np.uint8).reshape(-1, records.dtype.itemsize)
    return np.array([checksum(row[:-4].tobytes()) for row in rows], np.uint32)


class WatchLog:
    """A store's watch files. `settings` has `dim`, a count of `sources`, and a hash of `layers`."""

    def __init__(self, root: Path, settings: dict[str, Any]) -> None:
        self.folder, self.settings = root / WATCH, settings
        self.dim, self.sources = int(settings["dim"]), int(settings["sources"])
        self.norms = StepRecords(self.folder / "norms.bin", NORMS)
        self.sums = StepRecords(self.folder / "sums.bin", sums_dtype(self.sources, self.dim))

    @classmethod
    def find(cls, root: Path) -> "WatchLog | None":
        """Open the files, or return None if the run was not watched."""
        if not (path := root / WATCH / "watch.json").exists():
            return None
        settings = read_json(path)
        check_version(path, settings, FORMAT_VERSION)
        if not all(isinstance(settings.get(key), int) for key in ("dim", "sources")):
            raise DamageError(f"{path} is damaged")
        return cls(root, settings)

    def create(self) -> None:
        with writing_to(self.folder):
            self.folder.mkdir(exist_ok=True)
            record = {"format_version": FORMAT_VERSION, **self.settings}
            write_atomically(self.folder / "watch.json", json.dumps(record))

    def periods(self, steps: int) -> Iterator[np.void]:
        """Yield the latest record of each period among the first `steps`.

        A period also has a record at each checkpoint inside it, for a resumed run to go on from.
        """
        records = self.sums.mapped()
        latest = {
            period_of(step).start: index
            for index, step in enumerate(records["step"].tolist())
            if step < steps
        }
        return (self.sums.checked(records[index : index + 1])[0] for index in latest.values())
