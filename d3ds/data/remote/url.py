"""Gives a URL as much of the interface of `pathlib.Path` as reading data takes.

universal_pathlib does not fit: it takes a failed request for an absent file, and sends a request
for each `exists` and `is_dir`, where one listing should answer for a thousand files.
"""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple
from urllib.parse import unquote

from d3ds.config.urls import refuse_secrets, scheme_of
from d3ds.data.lookahead import lookahead
from d3ds.data.remote import access
from d3ds.data.remote.access import Missing, ObjectInfo
from d3ds.data.remote.file import RemoteFile
from d3ds.data.remote.ranges import ByteRange, ranges
from d3ds.errors import D3dsError

BLOCK_BYTES = 2**22


class _Stat(NamedTuple):
    st_size: int


@dataclass
class _Folder:
    """Caches the lookups in one folder. Its URLs share it, so one listing answers for them all."""

    entries: dict[str, ObjectInfo | None] = field(default_factory=dict)
    """An absent name maps to None."""
    listed: frozenset[str] | None = None


@dataclass(unsafe_hash=True)
class Url:
    """Names an object or a folder, and remembers it as it was first looked up or listed."""

    _text: str
    _folder: _Folder = field(default_factory=_Folder, compare=False, repr=False)

    def __post_init__(self) -> None:
        self._base, _, self._name = self._text.rpartition("/")
        self._inside = _Folder()
        self._children: list[Url] | None = None

    def __str__(self) -> str:
        return self._text

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self._text}/{name}", self._inside)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only this object's info: its folder may hold very many."""
        known = self._folder.entries
        kept = {self._name: known[self._name]} if self._name in known else {}
        return Url, (self._text, _Folder(kept))

    @property
    def name(self) -> str:
        return unquote(self._name) if self._text.startswith("http") else self._name

    @property
    def parts(self) -> tuple[str, ...]:
        """The parts are unquoted, so that URLs sort as the same files on a disk do."""
        parts = self._text.split("/")
        return tuple(map(unquote, parts) if self._text.startswith("http") else parts)

    @property
    def suffix(self) -> str:
        return PurePosixPath(self._name).suffix

    def with_name(self, name: str) -> "Url":
        is_longer = name.startswith(self.name)  # then it keeps its percent signs
        quoted = self._name + name.removeprefix(self.name) if is_longer else name
        return Url(f"{self._base}/{quoted}", self._folder)

    def with_suffix(self, suffix: str) -> "Url":
        return Url(self._text.removesuffix(self.suffix) + suffix, self._folder)

    def absolute(self) -> "Url":
        return self

    resolve = absolute

    def exists(self) -> bool:
        return self._look_up() is not None

    def is_dir(self) -> bool:
        return self.exists() and self.entry.is_folder

    def is_file(self) -> bool:
        return self.exists() and not self.entry.is_folder

    def is_symlink(self) -> bool:
        return False

    def stat(self) -> _Stat:
        return _Stat(self.entry.size)

    @property
    def entry(self) -> ObjectInfo:
        if (entry := self._look_up()) is None:
            raise Missing(f"{self}: there is no such file")
        return entry

    def iterdir(self) -> list["Url"]:
        if self._children is None:
            listed = access.list_folder(self._text)
            self._inside.entries |= {name: entry for name, entry in listed.items() if entry}
            self._inside.listed = frozenset(listed)
            self._children = [self / name for name in listed]
        return self._children

    def range(self, start: int, stop: int) -> ByteRange:
        return ByteRange(self._text, self.entry, start, min(stop, self.entry.size))

    def fetch_ahead(self) -> None:
        """Start to fetch the first block that `open` will read."""
        if self.entry.size:
            ranges.fetch_ahead(self.range(0, BLOCK_BYTES))

    def read_blocks(self, starts: Sequence[int], size: int) -> Iterator[bytes]:
        """Yield `size` bytes from each start, with several requests under way."""
        started = (ranges.fetch_ahead(self.range(at, at + size)) for at in starts)
        return (ranges.read(block, keep=False) for block in lookahead(started, access.CONNECTIONS))

    def read_bytes(self) -> bytes:
        with self.open("rb") as file:
            return file.read()

    def open(self, mode: str, buffering: int = io.DEFAULT_BUFFER_SIZE) -> IO[bytes]:
        assert mode == "rb"
        return io.BufferedReader(RemoteFile(self._text, self.entry, BLOCK_BYTES), buffering)

    def check_unchanged(self) -> None:
        access.check_unchanged(self._text, self.entry)

    def _look_up(self) -> ObjectInfo | None:
        folder = self._folder
        if folder.listed is not None and self._name not in folder.listed:
            return None
        if self._name not in folder.entries:
            folder.entries[self._name] = access.look_up(self._text)
        return folder.entries[self._name]


DataPath = Path | Url


def located(text: str) -> DataPath:
    """Turn a user's text into a path or a URL."""
    refuse_secrets(text, "")
    if (scheme := scheme_of(text)) is None:
        return Path(os.path.expanduser(text))  # noqa: PTH111, which raises for an unknown user
    rest = text.partition("://")[2]
    if scheme == "file":
        return Path(rest)
    if scheme not in access.LIBRARIES or not rest.strip("/"):
        known = ", ".join(f"{name}://" for name in access.LIBRARIES)
        raise D3dsError(f"{text}: d3ds reads URLs that begin with {known}, and then a name")
    return Url(f"{scheme}://{rest.rstrip('/')}")


def real_name(path: DataPath | str) -> str:
    """Return a name that is the same for every way to write one file's path."""
    return str(path) if scheme_of(str(path)) else os.path.realpath(str(path))


def map_concurrently(ask: Callable[[DataPath], Any], paths: Sequence[DataPath]) -> list[Any]:
    """Call `ask` on each path, in threads if the paths are URLs."""
    with ThreadPoolExecutor(access.CONNECTIONS) as threads:
        is_remote = any(isinstance(path, Url) for path in paths)
        return list(threads.map(ask, paths) if is_remote else map(ask, paths))
