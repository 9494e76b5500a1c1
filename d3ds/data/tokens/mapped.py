"""Arrays in files, which are mapped only when read, so that many shards need few descriptors."""

import mmap
import os
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from d3ds.data.remote.access import changed
from d3ds.data.remote.array import RemoteArray
from d3ds.data.remote.url import DataPath, Url
from d3ds.files import reading

MAX_OPEN_FILES = 128


class MappedArray:
    """An array of `count` numbers from byte `offset` of a file. It pickles as its path."""

    def __init__(self, path: Path, dtype: DTypeLike, count: int, offset: int = 0) -> None:
        self.path = path.absolute()
        self._dtype, self._count, self._offset = np.dtype(dtype), count, offset
        self._identity = _identity(path.stat())

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int | slice) -> Any:
        content = _map(self.path, self._identity)
        return np.frombuffer(content, self._dtype, self._count, self._offset)[index]

    def read(self, start: int, stop: int) -> np.ndarray:
        """Copy a range from the file. A pass through a map would keep its pages in the process."""
        with reading(self.path), self.path.open("rb") as file:
            if _identity(os.fstat(file.fileno())) != self._identity:
                raise changed(self.path)
            count, skipped = min(stop, self._count) - start, start * self._dtype.itemsize
            return np.fromfile(file, self._dtype, count, offset=self._offset + skipped)


Array = MappedArray | RemoteArray


def array_in(path: DataPath, dtype: DTypeLike, count: int, offset: int = 0) -> Array:
    if isinstance(path, Url):
        return RemoteArray(path, dtype, count, offset)
    return MappedArray(path, dtype, count, offset)


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


@lru_cache(MAX_OPEN_FILES)
def _map(path: Path, identity: tuple[int, ...]) -> mmap.mmap:
    with reading(path), path.open("rb") as file:
        if _identity(os.fstat(file.fileno())) != identity:
            raise changed(path)
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
