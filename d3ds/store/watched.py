"""What `watch` keeps for good in a store: sums of the sketches by source, and two norms a step.

Both are files of fixed-size records with a checksum each, which only rank 0 writes.
"""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.files import check_version, sync, write_atomically, writing_to
from d3ds.store.arrays import read_json
from d3ds.store.log import DamageError, checksum
from d3ds.store.reader import LOG

FORMAT_VERSION = 1
WATCH = f"{LOG}/watch"
NORMS = np.dtype(
    [("step", "<u8"), ("mean_square", "<f4"), ("square_of_mean", "<f4"), ("crc", "<u4")]
)
_SHORTEST_PERIOD = 16
_PERIODS_PER_DOUBLING = 32


def period_of(step: int) -> range:
    """The steps that are added up with this one. Periods grow, so a long run has a few hundred."""
    length = max(_SHORTEST_PERIOD, (1 << step.bit_length()) // (2 * _PERIODS_PER_DOUBLING))
    return range(step - step % length, step - step % length + length)


def sums_dtype(sources: int, dim: int) -> np.dtype:
    """A period's sums up to and with `step`."""
    by_source = [(name, "<f8", (sources,)) for name in ("samples", "squares", "aimed", "help")]
    vectors = [("sums", "<f4", (sources, dim)), ("direction", "<f4", (dim,))]
    return np.dtype([("step", "<u8"), *by_source, *vectors, ("crc", "<u4")])


class Records:
    """A file of records that rise in their field `step`, and end in their field `crc`."""

    def __init__(self, path: Path, dtype: np.dtype) -> None:
        self.path, self.dtype = path, dtype

    def append(self, records: np.ndarray) -> None:
        records["crc"] = _checksums(records)
        with writing_to(self.path), self.path.open("ab") as file:
            file.write(records.tobytes())

    def mapped(self) -> np.ndarray:
        """The whole records, unchecked and not yet read."""
        count = self.path.stat().st_size // self.dtype.itemsize if self.path.exists() else 0
        if not count:
            return np.empty(0, self.dtype)
        return np.memmap(self.path, self.dtype, "r", shape=count)

    def checked(self, records: np.ndarray) -> np.ndarray:
        """A copy of some of `mapped()`."""
        if not is_whole(copy := np.array(records)).all():
            raise DamageError(f"{self.path} is damaged. Delete it to go on without what it holds")
        return copy

    def truncate(self, step: int) -> None:
        """Drop the records from `step` on, and whatever a crash has left torn at the end."""
        records = self.mapped()
        kept = len(records)
        while kept and (
            records["step"][kept - 1] >= step or not is_whole(records[kept - 1 : kept])
        ):
            kept -= 1
        del records
        if self.path.exists():
            with writing_to(self.path):
                os.truncate(self.path, kept * self.dtype.itemsize)

    def sync(self) -> None:
        if self.path.exists():
            with writing_to(self.path):
                sync(self.path)


def is_whole(records: np.ndarray) -> np.ndarray:
    return np.asarray(records["crc"] == _checksums(records))


def _checksums(records: np.ndarray) -> np.ndarray:
    rows = np.ascontiguousarray(records).view(np.uint8).reshape(-1, records.dtype.itemsize)
    return np.array([checksum(row[:-4].tobytes()) for row in rows], np.uint32)


class WatchLog:
    """The files of one store. `settings` has `dim`, `sources` (how many), and `layers` (a hash)."""

    def __init__(self, root: Path, settings: dict[str, Any]) -> None:
        self.folder, self.settings = root / WATCH, settings
        self.dim, self.sources = int(settings["dim"]), int(settings["sources"])
        self.norms = Records(self.folder / "norms.bin", NORMS)
        self.sums = Records(self.folder / "sums.bin", sums_dtype(self.sources, self.dim))

    @classmethod
    def find(cls, root: Path) -> "WatchLog | None":
        """None where nothing was watched."""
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
        """For each period among the first `steps`, its latest record.

        A period also has a record at each checkpoint inside it, for a resumed run to go on from.
        """
        records = self.sums.mapped()
        latest = {
            period_of(step).start: place
            for place, step in enumerate(records["step"].tolist())
            if step < steps
        }
        return (self.sums.checked(records[place : place + 1])[0] for place in latest.values())
