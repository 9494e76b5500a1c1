"""The commit log, whose line w says that window w is completely on the disk.

Lines are padded to one length, so any window is one seek away however long the log grows. A commit
that is too long for that is appended to a second file, and its line says where.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import google_crc32c
import msgspec
import numpy as np

from d3ds.errors import D3dsError
from d3ds.files import sync
from d3ds.store.records import RecordFile

LINE_BYTES = 1024
OVERFLOW = "overflow.jsonl"
_POINTER = re.compile(rb'\{"overflow":(\d+),')


class DamageError(D3dsError):
    """Stored bytes are not the ones that were committed."""


@dataclass(frozen=True)
class Commit:
    """One line of the log, which describes one window."""

    window: int
    first_step: int
    """Steps count from 0."""
    steps: int
    basis: str
    """The plan's cache key: a hash of everything that it was made from."""
    chunks: dict[str, list[int]]
    """Each array's checksum, followed by its shape. Version 1 has the first axis only."""
    memory: list[str]
    """The names of the arrays that the policy left for the next window."""
    fallback: str | None
    seconds: dict[str, float]


class Outline(msgspec.Struct, gc=False):
    """The fields of a commit that reports add up."""

    chunks: dict[str, msgspec.Raw]
    fallback: str | None
    seconds: dict[str, float]


def checksum(content: bytes) -> int:
    return int(google_crc32c.value(content))


class CommitLog:
    """Appends to the log, and reads any line of it with its checksum checked."""

    def __init__(self, path: Path) -> None:
        self.path, self.overflow = path, path.with_name(OVERFLOW)
        self._lines = RecordFile(path, np.dtype((np.void, LINE_BYTES)))

    def __len__(self) -> int:
        """Count the complete lines. A shorter last one was torn by a crash, and commits nothing."""
        try:
            return self.path.stat().st_size // LINE_BYTES
        except OSError as error:
            raise DamageError(f"cannot read the commit log {self.path}: {error.strerror}") from None

    def read(self, window: int) -> Commit:
        line = self._in_full(self._lines.read(window, 1).tobytes())
        try:
            fields = json.loads(line)
            del fields["crc32c"]
            commit = Commit(**fields)
        except (ValueError, KeyError, TypeError):
            commit = None
        if commit is None or commit.window != window or line_of(commit) != line:
            raise DamageError(f"window {window}: line {window + 1} of {self.path} is damaged")
        return commit

    def outlines(self) -> Iterator[Outline | None]:
        """Parse all lines quickly, without their checksums. A line that is not JSON gives None."""
        decoder = msgspec.json.Decoder(Outline)
        with self.path.open("rb") as file:
            for _ in range(len(self)):
                try:
                    yield decoder.decode(self._in_full(file.read(LINE_BYTES)))
                except ValueError:
                    yield None

    def append(self, commit: Commit) -> None:
        line = line_of(commit)
        if len(line) > LINE_BYTES:
            with self.overflow.open("ab") as file:
                offset = file.tell()
                file.write(line)
            sync(self.overflow)
            sync(self.overflow.parent)
            line = _padded({"overflow": offset})
        self._lines.write_at(commit.window, line)
        sync(self.path)

    def truncate(self, windows: int) -> None:
        if self._lines.shorten(windows):
            sync(self.path)

    def _in_full(self, line: bytes) -> bytes:
        """Follow the line's pointer to the overflow file, if it has one. A lost line is empty."""
        pointer = _POINTER.match(line)
        if pointer is None:
            return line
        if line != _padded({"overflow": int(pointer[1])}) or not self.overflow.exists():
            return b""
        with self.overflow.open("rb") as file:
            file.seek(int(pointer[1]))
            return file.readline()


def line_of(commit: Commit) -> bytes:
    """Serialise a commit to `LINE_BYTES`, or to more if it does not fit."""
    return _padded(vars(commit))


def _padded(fields: dict[str, Any]) -> bytes:
    checked = fields | {"crc32c": checksum(json.dumps(fields).encode())}
    return json.dumps(checked, separators=(",", ":")).encode().ljust(LINE_BYTES - 1) + b"\n"
