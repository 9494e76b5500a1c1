"""The text of the samples that a user's loop has trained on, for `d3ds show` and `d3ds spikes`.

d3ds cannot open such a dataset again, so the loop keeps each sample as it is read. That goes to
d3ds's cache, since a store may be uploaded with its model. The store only names the folder.

A folder has two tables of fixed slots, in sparse files: `latest` for all samples, and `odd` for
those whose loss stood out. A sample's id picks its slot, so the size is bounded, and ranks and
workers write with no lock. A checksum tells a sample from a torn slot, or from another one.
"""

import json
import os
import re
import struct
import weakref
import zlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.console import log
from d3ds.data.tokens.cache import default_folder
from d3ds.data.tokens.tokenizer import decoder_of, load_tokenizer
from d3ds.errors import D3dsError
from d3ds.files import check_version
from d3ds.rows import codes_of, samples_of
from d3ds.store.arrays import read_json
from d3ds.store.reader import LOG, TEXTS

TOKENIZER = "tokenizer.json"
FORMAT_VERSION = 1
SLOTS = {"latest": 2**17, "odd": 2**15}
_SLOT_BYTES = 2**14
_HEAD = struct.Struct("<IH??")  # checksum, bytes, whether they are tokens, whether they are cut
_ROOM = _SLOT_BYTES - _HEAD.size
_PIECE_STRIDE = 81_007  # the golden section of the slots, which keeps a sample's pieces far apart


def texts_folder() -> Path:
    return default_folder() / "texts"


def read_pointer(store: Path) -> dict[str, Any] | None:
    if not (path := store / LOG / TEXTS).exists():
        return None
    pointer = read_json(path)
    check_version(path, pointer, FORMAT_VERSION)
    if not re.fullmatch("[0-9a-f]+", str(pointer.get("folder"))):
        raise D3dsError(f"{path} is damaged; delete it")
    return dict(pointer)


class Texts:
    """One store's folder in the cache.

    Args:
        sources: Each source's first id and fingerprint. After a rewind, another amendment may give
            the same ids to other data.
    """

    def __init__(self, folder: str, sources: Sequence[tuple[int, str]]) -> None:
        self.folder, self._sources = texts_folder() / folder, sources
        self._firsts = [first for first, _ in sources]
        self._descriptors: dict[str, int] = {}

    def __reduce__(self) -> Any:
        return Texts, (self.folder.name, self._sources)  # a worker opens the files itself

    @classmethod
    def of_store(cls, store: Path) -> "Texts | None":
        if (pointer := read_pointer(store)) is None:
            return None
        texts = cls(pointer["folder"], pointer["sources"])
        if not texts.folder.is_dir():
            log.warning("the samples go without their text, which was kept in %s", texts.folder)
        return texts

    def pointer(self) -> str:
        fields = {"folder": self.folder.name, "sources": self._sources}
        return json.dumps({"format_version": FORMAT_VERSION} | fields)

    def write(self, sample: int, content: str | np.ndarray) -> None:
        """Keep a sample's text or tokens, as far as they fit."""
        if isinstance(content, str):
            body = content[: _ROOM + 1].encode(errors="replace")
        else:
            body = content[: _ROOM // 4 + 1].astype("<u4").tobytes()
        fields = min(len(body), _ROOM), not isinstance(content, str), len(body) > _ROOM
        record = _HEAD.pack(0, *fields)[4:] + body[:_ROOM]
        self._put("latest", sample, struct.pack("<I", self._checksum(sample, record)) + record)

    def set_apart(self, sample: int) -> None:
        """Keep a written sample for longer."""
        if slot := self._get("latest", sample):
            self._put("odd", sample, slot)

    def text(self, sample: int) -> str | None:
        if not (slot := self._get("latest", sample) or self._get("odd", sample)):
            return None
        (_, _, is_tokens, is_cut), body = _HEAD.unpack_from(slot), slot[_HEAD.size :]
        if not is_tokens:
            return body.decode(errors="ignore") + " [...]" * is_cut
        return self._decode and self._decode(np.frombuffer(body, "<u4")) + " [...]" * is_cut

    @cached_property
    def _decode(self) -> Callable[[np.ndarray], str] | None:
        try:
            known = read_json(self.folder / TOKENIZER)
            return load_tokenizer(known).decode if isinstance(known, str) else decoder_of(known)
        except D3dsError as error:
            log.warning("the samples go without their text: %s", error)
            return None

    def _checksum(self, sample: int, record: bytes) -> int:
        _, key = self._sources[bisect_right(self._firsts, samples_of(sample)) - 1]
        return zlib.crc32(record, zlib.crc32(f"{key} {sample}".encode()))

    def _put(self, table: str, sample: int, slot: bytes) -> None:
        if table not in self._descriptors:  # it stays open, as closing would flush it on NFS
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            self._descriptors[table] = os.open(self.folder / table, os.O_WRONLY | os.O_CREAT, 0o600)
            weakref.finalize(self, os.close, self._descriptors[table])
        os.pwrite(self._descriptors[table], slot, _offset(table, sample))

    def _get(self, table: str, sample: int) -> bytes | None:
        try:
            with (self.folder / table).open("rb") as file:
                file.seek(_offset(table, sample))
                slot = file.read(_SLOT_BYTES).ljust(_HEAD.size)
        except OSError:
            return None
        checksum, size, *_ = _HEAD.unpack_from(slot)
        slot = slot[: _HEAD.size + size]
        return slot if checksum == self._checksum(sample, slot[4:]) else None


def _offset(table: str, sample: int) -> int:
    return (samples_of(sample) + codes_of(sample) * _PIECE_STRIDE) % SLOTS[table] * _SLOT_BYTES
