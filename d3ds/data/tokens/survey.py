"""Telling token files apart by evenly spaced blocks, so that terabytes open in seconds."""

import hashlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from d3ds.data.digest import digest_of
from d3ds.data.remote.url import DataPath, Url

QUICK = 2**4
"""1 MiB of each file: what identifies its tokens, wherever it lies."""
THOROUGH = 2**12
"""256 MiB of each file: what is checked on a disk."""

_BLOCK_BYTES = 2**16

Survey = tuple[str, int]
Measure = Callable[[Sequence[DataPath], np.dtype, int], Survey]
"""`survey`, or a cache of it."""


def survey(files: Sequence[DataPath], dtype: np.dtype, blocks: int = THOROUGH) -> Survey:
    """A checksum of the files, and the highest token id seen in the first of them."""
    checksum, highest = hashlib.sha256(), 0
    for path in files:
        checksum.update(f"{path.stat().st_size}:".encode())
        for block in _blocks(path, blocks):
            checksum.update(block)
            if path == files[0]:
                highest = max(highest, int(np.frombuffer(block, dtype).max()))
    return checksum.hexdigest()[:32], highest


def seal_of(files: Sequence[DataPath], dtype: np.dtype, measure: Measure) -> str:
    """The best evidence that these copies are unchanged: a server's versions, or a checksum."""
    if isinstance(files[0], Url):
        return digest_of([path.entry for path in files if isinstance(path, Url)])
    return measure(files, dtype, THOROUGH)[0]


def first_block(path: DataPath, size: int = _BLOCK_BYTES) -> bytes:
    return b"".join(_read(path, [0] if path.stat().st_size else [], size))


def _blocks(path: DataPath, most: int) -> Iterator[bytes]:
    count = -(-path.stat().st_size // _BLOCK_BYTES)
    chosen = min(count, most)
    starts = [place * (count - 1) // max(chosen - 1, 1) * _BLOCK_BYTES for place in range(chosen)]
    return _read(path, starts, _BLOCK_BYTES)


def _read(path: DataPath, starts: list[int], size: int) -> Iterator[bytes]:
    if isinstance(path, Url):
        yield from path.read_blocks(starts, size)
        return
    with path.open("rb", buffering=0) as file:
        for start in starts:
            file.seek(start)
            yield file.read(size)
