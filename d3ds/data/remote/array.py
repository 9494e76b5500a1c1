"""Reads an array in a remote object by byte ranges."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from d3ds.data.remote.ranges import ByteRange, ranges
from d3ds.data.remote.url import BLOCK_BYTES, Url

_PAGE = 2**11
"""An index fetches this many numbers, since a binary search goes on to read their neighbours."""


class RemoteArray:
    """Holds `count` numbers from byte `offset` of an object. It takes an index or a plain slice."""

    def __init__(self, path: Url, dtype: DTypeLike, count: int, offset: int = 0) -> None:
        self.path, self.dtype = path, np.dtype(dtype)
        self._count, self._offset = count, offset

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            page, within = divmod(range(self._count)[index], _PAGE)
            return self[page * _PAGE : (page + 1) * _PAGE][within]
        wanted = self._range(index)
        size = wanted.stop - wanted.start
        content = ranges.read(wanted, keep=size <= BLOCK_BYTES) if size > 0 else b""
        return np.frombuffer(content, self.dtype)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Fetch a range that is needed only once, past the cache."""
        wanted = self._range(slice(start, stop))
        content = ranges.read(wanted, keep=False) if wanted.stop > wanted.start else b""
        return np.frombuffer(content, self.dtype)

    def fetch_ahead(self, index: slice) -> None:
        ranges.fetch_ahead(self._range(index))

    def _range(self, index: slice) -> ByteRange:
        start, stop, step = index.indices(self._count)
        assert step == 1
        size = self.dtype.itemsize
        return self.path.range(self._offset + start * size, self._offset + stop * size)
