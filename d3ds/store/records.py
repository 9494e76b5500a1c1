"""Files of fixed-size records, on which the commit log, the losses and the watch files are built.

Any record is one seek away, and a crash can only tear the last one, which then does not count.
"""

import os
import sys
from pathlib import Path

import numpy as np

from d3ds.files import sync, writing_to


class RecordFile:
    """A file that holds an array of `dtype`, with no header. A missing file is empty."""

    def __init__(self, path: Path, dtype: np.dtype) -> None:
        self.path, self.dtype = path, dtype

    def __len__(self) -> int:
        try:
            return self.path.stat().st_size // self.dtype.itemsize
        except FileNotFoundError:
            return 0

    def read(self, first: int, count: int = sys.maxsize) -> np.ndarray:
        """Read up to `count` records from `first` on."""
        if (count := min(count, len(self) - first)) <= 0:
            return np.empty(0, self.dtype)
        records = np.empty(count, self.dtype)
        with self.path.open("rb") as file:
            file.seek(first * self.dtype.itemsize)
            return records[: file.readinto(records.view(np.uint8).data) // self.dtype.itemsize]

    def mapped(self) -> np.ndarray:
        """Map all records, without reading them yet."""
        if not (count := len(self)):
            return np.empty(0, self.dtype)
        return np.memmap(self.path, self.dtype, "r", shape=count)

    def write_at(self, index: int, content: bytes) -> None:
        """Replace all records from `index` on. Any gap before it becomes records of zeros."""
        with self.path.open("ab") as file:
            size, start = file.tell(), index * self.dtype.itemsize
            if size < start:
                file.truncate(size - size % self.dtype.itemsize)  # a torn record is part of the gap
            if size != start:
                file.truncate(start)
            file.write(content)

    def shorten(self, count: int) -> bool:
        """Keep only the first `count` records. Returns whether anything was cut."""
        size = count * self.dtype.itemsize
        if is_longer := self.path.exists() and self.path.stat().st_size > size:
            os.truncate(self.path, size)
        return is_longer

    def sync(self) -> None:
        if self.path.exists():
            with writing_to(self.path):
                sync(self.path)
