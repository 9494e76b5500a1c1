"""Zarr arrays whose first axis is the window. No chunk holds parts of two windows.

Zarr writes the metadata. Chunks are encoded here, in Zarr's format, because Zarr neither flushes
what it writes nor tells a missing chunk from an empty one.
"""

import json
import math
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numcodecs import Zstd

from d3ds.files import sync, write_atomically
from d3ds.store.log import DamageError, checksum

METADATA = "zarr.json"
_ZSTD = Zstd(level=1)
_LARGEST_CHUNK = 1 << 23  # bytes; so a short window of a long array costs little


def write_group(folder: Path, attributes: dict[str, Any] | None = None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    group = {"zarr_format": 3, "node_type": "group", "attributes": attributes or {}}
    write_atomically(folder / METADATA, json.dumps(group, indent=2))
    sync(folder.parent)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise DamageError(f"cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise DamageError(f"{path} is damaged: it is not JSON") from None


class WindowArray:
    """One array of a store. A window's value may be smaller, and has only the chunks it reaches."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._metadata = read_json(folder / METADATA)
        try:
            self.capacity, *self.shape = self._metadata["shape"]
            _, *self.chunk_shape = self._metadata["chunk_grid"]["configuration"]["chunk_shape"]
            self.dtype = np.dtype(self._metadata["data_type"]).newbyteorder("<")
            self.attributes = dict(self._metadata.get("attributes", {}))
        except (KeyError, TypeError, ValueError):
            raise DamageError(f"{folder / METADATA} is damaged") from None

    @classmethod
    def create(
        cls, folder: Path, shape: Sequence[int], dtype: np.dtype, attributes: dict[str, Any]
    ) -> "WindowArray":
        """Create an array whose windows have this `shape`."""
        import zarr
        from zarr.codecs import Crc32cCodec, ZstdCodec

        chunk = [max(size, 1) for size in shape]
        while math.prod(chunk) * dtype.itemsize > _LARGEST_CHUNK:
            longest = chunk.index(max(chunk))
            chunk[longest] = -(-chunk[longest] // 2)
        files: dict[str, Any] = {}
        zarr.create_array(
            zarr.storage.MemoryStore(files),
            shape=(1, *shape),
            chunks=(1, *chunk),
            dtype=dtype,
            fill_value=_fill_value(dtype),
            compressors=[ZstdCodec(level=_ZSTD.level), Crc32cCodec()],
            chunk_key_encoding={"name": "default", "separator": "."},
            attributes=attributes,
            zarr_format=3,
        )
        folder.mkdir(exist_ok=True)
        write_atomically(folder / METADATA, files[METADATA].to_bytes())
        sync(folder.parent)
        return cls(folder)

    def grow(self, capacity: int, shape: Sequence[int]) -> None:
        """Make room for this many windows of this shape."""
        current = [self.capacity, *self.shape]
        wanted = [max(pair) for pair in zip(current, [capacity, *shape], strict=True)]
        if wanted != current:
            self._metadata["shape"] = wanted
            write_atomically(self.folder / METADATA, json.dumps(self._metadata, indent=2))
            self.capacity, *self.shape = wanted

    def write(self, window: int, value: np.ndarray) -> int:
        """Write a window's value, padded to whole chunks. Returns its checksum."""
        checksums = []
        for path, region in self._chunks(window, value.shape):
            piece = np.asarray(value[region])
            padded = np.full(self.chunk_shape, _fill_value(self.dtype), self.dtype)
            padded[tuple(map(slice, piece.shape))] = piece
            packed = bytes(_ZSTD.encode(padded.tobytes()))
            checksums.append(checksum(packed))
            path.write_bytes(packed + checksums[-1].to_bytes(4, "little"))
            sync(path)
        sync(self.folder)
        return _combined(checksums)

    def read(self, window: int, shape: Sequence[int], expected_checksum: int) -> np.ndarray:
        value, checksums = np.empty(shape, self.dtype), []
        for path, region in self._chunks(window, shape):
            try:
                content = path.read_bytes()
            except FileNotFoundError:
                raise DamageError(f"{path} is missing") from None
            packed, trailer = content[:-4], int.from_bytes(content[-4:], "little")
            if len(content) <= 4 or checksum(packed) != trailer:
                raise DamageError(f"{path} is truncated or corrupt")
            checksums.append(trailer)
            try:
                padded = np.frombuffer(_ZSTD.decode(packed), self.dtype).reshape(self.chunk_shape)
            except ValueError:
                raise DamageError(f"{path} does not have the shape in {METADATA}") from None
            value[region] = padded[tuple(map(slice, np.shape(value[region])))]
        if _combined(checksums) != expected_checksum:
            raise DamageError(f"{path} holds other data than was committed")
        return value

    def remove(self, window: int) -> None:
        if self.chunk_shape == self.shape:
            paths = [path for path, _ in self._chunks(window, self.shape)]
        else:
            paths = list(self.folder.glob(f"c.{window}.*"))
        for path in paths:
            path.unlink(missing_ok=True)

    def _chunks(
        self, window: int, shape: Sequence[int]
    ) -> Iterator[tuple[Path, tuple[slice, ...]]]:
        """Yield the file and the region of each chunk that a value of this shape reaches."""
        sides = self.chunk_shape
        counts = (range(max(-(-size // side), 1)) for size, side in zip(shape, sides, strict=True))
        for index in product(*counts):
            region = (slice(n * side, (n + 1) * side) for n, side in zip(index, sides, strict=True))
            yield self.folder / ".".join(map(str, ["c", window, *index])), tuple(region)


def _combined(checksums: list[int]) -> int:
    return checksums[0] if len(checksums) == 1 else checksum(np.array(checksums, "<u4").tobytes())


def _fill_value(dtype: np.dtype) -> float:
    """Padding is never 0, which could pass for a measurement or a sample id."""
    return np.nan if dtype.kind == "f" else -1
