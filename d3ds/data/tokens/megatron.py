"""Reads and writes Megatron's `PREFIX.idx`, which says where each sequence lies in `PREFIX.bin`.

After the header come each sequence's length (int32), each one's offset in bytes (int64), and the
first sequence of each document followed by the number of sequences (int64). d3ds may append the
forks of conversations, which only its manifest counts.
"""

import struct
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from d3ds.data.remote.url import DataPath
from d3ds.data.tokens.hashing import first_block
from d3ds.data.tokens.mapped import Array, array_in
from d3ds.errors import D3dsError

VERSION = 1
_MAGIC = b"MMIDIDX\x00\x00"
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_CHUNK = 2**18

FORK = np.dtype([("document", "<i8"), ("start", "<i4"), ("shared", "<i4")])
"""A new branch, stored from token `start` of a document on, less the first `shared` tokens."""


@dataclass(frozen=True)
class Index:
    """The arrays of an index file: each sequence's length and offset, and each document's start."""

    dtype: np.dtype
    lengths: Array | np.ndarray
    offsets: Array | np.ndarray
    documents: Array | np.ndarray
    forks: Array | np.ndarray = field(default_factory=lambda: np.empty(0, FORK), kw_only=True)

    def first_token(self, sequence: int) -> int:
        """Return where a sequence starts, in tokens. One past the last gives the total."""
        if sequence < len(self.lengths):
            return int(self.offsets[sequence]) // self.dtype.itemsize
        return self.first_token(sequence - 1) + int(self.lengths[sequence - 1]) if sequence else 0

    def documents_within(self, start: int, stop: int) -> np.ndarray:
        """Return the first token of each document that begins between these two tokens."""
        offsets, documents, size = self.offsets[:], self.documents[:], self.dtype.itemsize
        # Not searchsorted, which would copy the unaligned arrays whole.
        first, end = (
            bisect_left(documents, bisect_left(offsets, at * size)) for at in (start, stop)
        )
        return offsets[documents[first:end]] // size


def read_index(path: DataPath, forks: int = 0) -> Index:
    """Open an index. Only its header is read now, however many sequences there are."""
    header = first_block(path, _HEADER.size)
    if len(header) < _HEADER.size or not header.startswith(_MAGIC):
        raise D3dsError(f"{path}: this is not a Megatron index")
    _, version, code, sequences, boundaries = _HEADER.unpack(header)
    if version != VERSION:
        raise D3dsError(f"{path}: the index has format version {version}; d3ds reads {VERSION}")
    if code not in _DTYPES:
        raise D3dsError(f"{path}: the type code {code} is not that of integer token ids")
    end = _HEADER.size + 12 * sequences + 8 * boundaries
    if path.stat().st_size < end + forks * FORK.itemsize:
        raise D3dsError(f"{path}: the file is cut short")
    return Index(
        np.dtype(_DTYPES[code]),
        lengths=array_in(path, "<i4", sequences, _HEADER.size),
        offsets=array_in(path, "<i8", sequences, _HEADER.size + 4 * sequences),
        documents=array_in(path, "<i8", boundaries, _HEADER.size + 12 * sequences),
        forks=array_in(path, FORK, forks, end),
    )


def write_index(
    path: Path, dtype: np.dtype, count: int, lengths: Callable[[], Iterable[np.ndarray]]
) -> None:
    """Write the index of `count` documents of one sequence each. `lengths()` yields chunks."""
    code = next(code for code, name in _DTYPES.items() if np.dtype(name) == dtype)
    with path.open("wb") as file:
        file.write(_HEADER.pack(_MAGIC, VERSION, code, count, count + 1))
        for chunk in lengths():
            file.write(chunk.astype("<i4").tobytes())
        offset = 0
        for chunk in lengths():
            sizes = chunk.astype("<i8") * dtype.itemsize
            file.write((offset + sizes.cumsum() - sizes).tobytes())
            offset += int(sizes.sum())
        for start in range(0, count + 1, _CHUNK):
            file.write(np.arange(start, min(start + _CHUNK, count + 1), dtype="<i8").tobytes())
