"""Zarr arrays with one chunk per window.

Zarr writes the metadata. Chunks are encoded here, in Zarr's format, because Zarr neither flushes
what it writes nor tells a missing chunk from an empty one.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numcodecs import Zstd

from d3ds.files import sync, write_atomically
from d3ds.store.log import DamageError, checksum

METADATA = "zarr.json"
_ZSTD = Zstd(level=1)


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
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._metadata = read_json(folder / METADATA)
        try:
            self.capacity, *self.shape = self._metadata["shape"]
            self.dtype = np.dtype(self._metadata["data_type"]).newbyteorder("<")
        except (KeyError, TypeError, ValueError):
            raise DamageError(f"{folder / METADATA} is damaged") from None

    @classmethod
    def create(
        cls, folder: Path, capacity: int, shape: tuple[int, ...], dtype: np.dtype
    ) -> "WindowArray":
        import zarr
        from zarr.codecs import Crc32cCodec, ZstdCodec

        files: dict[str, Any] = {}
        zarr.create_array(
            zarr.storage.MemoryStore(files),
            shape=(capacity, *shape),
            chunks=(1, *shape),
            dtype=dtype,
            fill_value=_fill_value(dtype),
            compressors=[ZstdCodec(level=_ZSTD.level), Crc32cCodec()],
            chunk_key_encoding={"name": "default", "separator": "."},
            zarr_format=3,
        )
        folder.mkdir(exist_ok=True)
        write_atomically(folder / METADATA, files[METADATA].to_bytes())
        sync(folder.parent)
        return cls(folder)

    def resize(self, capacity: int) -> None:
        self._metadata["shape"][0] = self.capacity = capacity
        write_atomically(self.folder / METADATA, json.dumps(self._metadata, indent=2))

    def chunk(self, window: int) -> Path:
        return self.folder / ".".join(["c", str(window), *"0" * len(self.shape)])

    def write(self, window: int, value: np.ndarray) -> int:
        """Write a window's value, padded if the window is short. Returns its checksum."""
        padded = np.full(self.shape, _fill_value(self.dtype), self.dtype)
        padded[tuple(slice(length) for length in value.shape)] = value
        packed = bytes(_ZSTD.encode(padded.tobytes()))
        self.chunk(window).write_bytes(packed + checksum(packed).to_bytes(4, "little"))
        sync(self.chunk(window))
        sync(self.folder)
        return checksum(packed)

    def read(self, window: int, expected_checksum: int) -> np.ndarray:
        where = f"window {window}: {self.chunk(window)}"
        try:
            content = self.chunk(window).read_bytes()
        except FileNotFoundError:
            raise DamageError(f"{where} is missing") from None
        packed, trailer = content[:-4], int.from_bytes(content[-4:], "little")
        if len(content) <= 4 or checksum(packed) != trailer:
            raise DamageError(f"{where} is truncated or corrupt")
        if trailer != expected_checksum:
            raise DamageError(f"{where} holds other data than was committed")
        try:
            return np.frombuffer(_ZSTD.decode(packed), self.dtype).reshape(self.shape)
        except ValueError:
            raise DamageError(f"{where} does not have the shape in {METADATA}") from None


def _fill_value(dtype: np.dtype) -> float:
    """Never 0, which could pass for a measurement or a sample id."""
    return np.nan if dtype.kind == "f" else -1
