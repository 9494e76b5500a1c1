"""The cache of tokenised files, and of other results that only one process should compute.

An entry is named by a hash of its input. Whoever holds the entry's lock builds it, and the other
processes wait or move on.
"""

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from copy import copy
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from d3ds.console import log
from d3ds.data.digest import digest_of
from d3ds.data.prefix import member
from d3ds.data.readers import suffix_of
from d3ds.data.readers.records import EmptyShard, ReadOptions
from d3ds.data.readers.sources import InputFiles
from d3ds.data.remote.url import DataPath, Url
from d3ds.data.tokens.documents import LOCATION
from d3ds.data.tokens.flat import open_flat
from d3ds.data.tokens.hashing import FileHash, hash_files
from d3ds.data.tokens.megatron import Index, read_index
from d3ds.data.tokens.prepare import ORIGIN, prepare
from d3ds.data.tokens.token_file import LOCATIONS, TokenFile, open_token_file
from d3ds.data.tokens.tokenizer import Tokenizer
from d3ds.errors import D3dsError
from d3ds.files import Lock, lock, reading, refresh, replacing, write_atomically, writing_to

VERSION = 4
"""Raise this whenever a file would give other tokens than before."""
SETTLED_SECONDS = 2.0
"""A younger file could change again within one tick of its clock, so its times prove nothing."""

T = TypeVar("T")


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "d3ds").expanduser()


class Busy(Exception):
    """Another process is building the entry, and this cache does not wait."""


class Cache:
    """A folder of entries that are named by a hash of their input."""

    def __init__(self, folder: Path | None) -> None:
        self.root = (folder or default_folder()).expanduser()
        self._folder = self.root / f"v{VERSION}"
        self._waits = True
        self._seen_busy: set[Path] = set()

    def without_waiting(self) -> "Cache":
        """Return the same cache, except that it raises `Busy` where this one would wait."""
        other = copy(self)
        other._waits = False
        return other

    def once(self, name: str, load: Callable[[Path], T | None], build: Callable[[Path], None]) -> T:
        """Load an entry. If it is absent or damaged, one process builds it while others wait."""
        path = self._folder / name
        if (found := load(path)) is not None:
            return found
        with writing_to(path), closing(self._lock(path)):
            refresh(path.parent)  # or this node would replace files that another has mapped
            if (found := load(path)) is None:
                self._build(path, build)
                found = load(path)
        if found is None:
            raise D3dsError(f"{path}: the cache does not read back what was just written to it")
        return found

    def _lock(self, path: Path) -> Lock:
        path.parent.mkdir(parents=True, exist_ok=True)
        holder = lock(member(path, ".lock"), wait=False, at_once=True)
        if holder is None:
            self._seen_busy.add(path)
            if not self._waits:
                raise Busy
            holder = lock(member(path, ".lock"), wait=True)

        return holder

    def _build(self, path: Path, build: Callable[[Path], None]) -> None:
        """Build the entry. An error is saved for the waiting ranks, which would each repeat it."""
        failure = member(path, ".failed")
        if path in self._seen_busy and (message := load_json(failure)):
            raise D3dsError(message)
        failure.unlink(missing_ok=True)
        try:
            build(path)
        except EmptyShard:
            raise
        except D3dsError as error:
            with suppress(OSError):
                failure.write_text(json.dumps(str(error)))
            raise

    def tokens(self, shard: InputFiles, tokenizer: Tokenizer, options: ReadOptions) -> TokenFile:
        """Open a token file in place, or tokenise the shard unless its content is cached."""
        if not shard.files:
            file = self.in_place(shard, tokenizer.eos_id)
            file.check_made_by(tokenizer)
            if file.mask is not None:
                self.remembered(
                    "masks", file.checksum.files, lambda: file.check_masks(tokenizer.eos_id)
                )
            return file
        files, is_built_here = list(shard.files), False

        def build(prefix: Path) -> None:
            nonlocal is_built_here
            before, is_built_here = _file_states(files), True
            prepare([shard], prefix, tokenizer, options, locations=True)
            try:
                for url in (path for path in files if isinstance(path, Url)):
                    url.check_unchanged()
                if _file_states(files) != before:
                    raise D3dsError(f"{shard.origin} changed while it was being read")
            except D3dsError:
                member(prefix, ".idx").unlink()
                raise

        file = self.once(self._entry(shard, tokenizer, options), self.reopen, build)
        return _for_shard(shard, file, repeat_warnings=not is_built_here)

    def in_place(self, shard: InputFiles, eos: int) -> TokenFile:
        """Open the user's own token file, with its hashes cached."""
        if shard.is_flat:
            file = open_flat(shard.origin, shard.dtype, eos, self._hash_files)
        else:
            file = open_token_file(shard.origin, self._hash_files)
        waiting = Cache(self.root)  # later callers of the checksum cannot handle `Busy`
        return replace(file, checksum=replace(file.checksum, hasher=waiting._hash_files))

    def with_index_on_disk(self, file: TokenFile) -> TokenFile:
        """Copy a remote file's index to the cache, so that searching it takes no requests."""
        url = getattr(file.index.lengths, "path", None)
        if not isinstance(url, Url):
            return file

        def load(path: Path) -> Index | None:
            is_whole = path.exists() and path.stat().st_size == url.entry.size
            return read_index(path, len(file.index.forks)) if is_whole else None

        def build(path: Path) -> None:
            log.info("copying %s (%.1f MB) to the cache", url, url.entry.size / 1e6)
            with replacing(path) as partial, url.open("rb") as source, partial.open("wb") as target:
                shutil.copyfileobj(source, target)
                url.check_unchanged()

        name = f"indexes/{digest_of(_file_states([url]), file.domains[0].digest)}"
        return replace(file, index=self.once(name, load, build))

    def cached_tokens(
        self, shard: InputFiles, tokenizer: Tokenizer, options: ReadOptions
    ) -> TokenFile | None:
        """Return what `tokens` does, or None if that would have to tokenise."""
        if not shard.files:
            return self.tokens(shard, tokenizer, options)
        file = self.reopen(self._folder / self._entry(shard, tokenizer, options))
        return None if file is None else _for_shard(shard, file, repeat_warnings=True)

    def _entry(self, shard: InputFiles, tokenizer: Tokenizer, options: ReadOptions) -> str:
        settings = asdict(options)
        return f"tokens/{digest_of(self.content_of(shard), tokenizer.fingerprint, settings)}"

    def content_of(self, shard: InputFiles) -> str:
        """Hash the content of the shard's files."""
        files = list(shard.files)
        if files and all(isinstance(path, Url) and path.entry.version for path in files):
            return digest_of(_file_states(files))  # hashing would be a second download
        return str(files and self.remembered("content", files, lambda: _digest_of_files(files)))

    def reopen(self, prefix: Path) -> TokenFile | None:
        """Open a cached token file, or return None if it is gone or damaged."""
        if not member(prefix, ".idx").exists():
            return None
        try:
            file = open_token_file(prefix, self._hash_files)
            table_bytes = member(prefix, LOCATIONS).stat().st_size
        except (D3dsError, FileNotFoundError) as error:
            cause = error.__cause__
            if isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError):
                raise  # a failed read shows no damage
            log.debug("a cache entry is damaged, and is made again: %s", error)
            return None
        return file if table_bytes == len(file.index.lengths) * LOCATION.itemsize else None

    def _hash_files(self, files: Sequence[DataPath], dtype: np.dtype, blocks: int) -> FileHash:
        name = f"survey/{blocks}"
        return FileHash(*self.remembered(name, files, lambda: hash_files(files, dtype, blocks)))

    def remembered(self, what: str, files: Sequence[DataPath], measure: Callable[[], Any]) -> Any:
        """Return `measure()`, which runs again only if the files were touched or moved."""
        states = _file_states(files)
        if not all(map(_is_reliable, states)):
            return measure()
        return self.once(
            f"{what}/{digest_of(states)}",
            load_json,
            lambda path: write_atomically(path, json.dumps(measure())),
        )


def _for_shard(shard: InputFiles, file: TokenFile, *, repeat_warnings: bool) -> TokenFile:
    """Name the file after its shard, and repeat the warnings that its builder saw."""
    if repeat_warnings and file.manifest:
        for warning in file.manifest.warnings:
            log.warning("%s", warning.replace(ORIGIN, str(shard.origin)))
    return replace(file, origin=str(shard.origin))


def load_json(path: Path) -> Any:
    """Return None if the file is absent or damaged, which a failed read does not show."""
    with reading(path), suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return json.loads(path.read_bytes())
    return None


def _file_states(files: Sequence[DataPath]) -> list[tuple[Any, ...]]:
    return list(map(_file_state, files))


def _file_state(path: DataPath) -> tuple[Any, ...]:
    if isinstance(path, Url):  # on the hub, a new commit leaves most files as they are
        return re.sub(r"@[0-9a-f]{40}/", "/", str(path)), path.entry.size, path.entry.version
    # Unlike the modification time, the change time cannot be set back, as `cp -p` and rsync do.
    status = path.stat()
    return str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _is_reliable(state: tuple[Any, ...]) -> bool:
    """Whether any change of the file's content would also change this state."""
    mark = state[-1]
    return bool(mark) if isinstance(mark, str) else time.time() - mark / 1e9 >= SETTLED_SECONDS


def _digest_of_files(files: Sequence[DataPath]) -> str:
    running = hashlib.sha256()
    for path in files:
        with reading(path), path.open("rb") as file:
            running.update(hashlib.file_digest(cast(Any, file), "sha256").digest())
        running.update(os.fsencode(suffix_of(path)))  # it can decide the format
    return running.hexdigest()
