"""Reads a remote object as a seekable file."""

import os
import tempfile
from pathlib import Path
from typing import IO

from fsspec.spec import AbstractBufferedFile

from d3ds.data.remote.access import NoRanges, ObjectInfo, changed, download
from d3ds.data.remote.ranges import ByteRange, ranges
from d3ds.files import writing_to

_CACHE = {"cache_type": "blockcache", "cache_options": {"maxblocks": 8}}
"""Readers go back to the start, and Parquet's columns are read side by side."""


class RemoteFile(AbstractBufferedFile):
    """fsspec's file and block cache, on reads that are retried and tied to the object's version."""

    def __init__(self, url: str, info: ObjectInfo, block_size: int) -> None:
        super().__init__(None, url, block_size=block_size, size=info.size, **_CACHE)
        self._info = info
        self._copy: IO[bytes] | None = None

    def close(self) -> None:
        if not self.closed:
            self.cache.__dict__.clear()  # the cache refers to itself, and would outlive the file
        if self._copy is not None:
            self._copy.close()
        super().close()

    def _fetch_range(self, start: int, end: int) -> bytes:
        if self._copy is None:
            try:
                wanted = ByteRange(self.path, self._info, start, min(end, self.size))
                return ranges.read(wanted, keep=False)
            except NoRanges:
                with writing_to(Path(tempfile.gettempdir())):
                    self._copy = copy = tempfile.NamedTemporaryFile()  # noqa: SIM115, until `close`
                    download(self.path, Path(copy.name))
                if os.fstat(copy.fileno()).st_size != self.size:
                    raise changed(self.path) from None
        return os.pread(self._copy.fileno(), end - start, start)
