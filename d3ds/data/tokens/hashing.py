"""Hashes token files: a few blocks to identify one quickly, or all of them to notice any edit."""

import hashlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from d3ds.data.digest import digest_of
from d3ds.data.remote.url import DataPath, Url

QUICK = 2**4
"""This many blocks, 1 MiB of each file, identify its tokens wherever it lies."""
WHOLE = sys.maxsize

_BLOCK_BYTES = 2**16


class FileHash(NamedTuple):
    """A hash of some files, and the highest id in the blocks that were read of the first."""

    digest: str
    highest_id: int


Hasher = Callable[[Sequence[DataPath], np.dtype, int], FileHash]
"""This is `hash_files`, or a cache of it."""


def hash_files(files: Sequence[DataPath], dtype: np.dtype, blocks: int = WHOLE) -> FileHash:
    """Hash the size of each file, and up to `blocks` evenly spaced blocks of it."""
    running, highest = hashlib.sha256(), 0
    for path in files:
        size = path.stat().st_size
        running.update(f"{size}:".encode())
        count = -(-size // _BLOCK_BYTES)
        chosen = min(count, blocks)
        starts = (n * (count - 1) // max(chosen - 1, 1) * _BLOCK_BYTES for n in range(chosen))
        for block in _read(path, starts, _BLOCK_BYTES):
            running.update(block)
            if path == files[0]:
                highest = max(highest, int(np.frombuffer(block, dtype).max()))
    return FileHash(running.hexdigest()[:32], highest)


@dataclass(frozen=True)
class Checksum:
    """A lazy checksum of files. Remote files count by their versions, which saves a download."""

    files: Sequence[DataPath]
    dtype: np.dtype
    hasher: Hasher

    def __call__(self, blocks: int = WHOLE) -> str:
        if isinstance(self.files[0], Url):
            return digest_of([url.entry.identity for url in self.files if isinstance(url, Url)])
        return self.hasher(self.files, self.dtype, blocks).digest


def first_block(path: DataPath, size: int = _BLOCK_BYTES) -> bytes:
    return b"".join(_read(path, [0] if path.stat().st_size else [], size))


def _read(path: DataPath, starts: Iterable[int], size: int) -> Iterator[bytes]:
    if isinstance(path, Url):
        yield from path.read_blocks(list(starts), size)
        return
    with path.open("rb", buffering=0) as file:
        for start in starts:
            file.seek(start)
            yield file.read(size)
