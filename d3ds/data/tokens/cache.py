"""Work on data that is done once, by whichever process comes first."""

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
from d3ds.data.readers import suffix_of
from d3ds.data.readers.records import EmptyShard, ReadOptions
from d3ds.data.readers.sources import InputFiles
from d3ds.data.remote.url import DataPath, Url
from d3ds.data.tokens.documents import PLACE
from d3ds.data.tokens.flat import open_flat
from d3ds.data.tokens.megatron import Index, read_index
from d3ds.data.tokens.prepare import ORIGIN, prepare
from d3ds.data.tokens.survey import Survey, survey
from d3ds.data.tokens.token_file import PLACES, TokenFile, member, open_token_file
from d3ds.data.tokens.tokenizer import Tokenizer
from d3ds.errors import D3dsError
from d3ds.files import Lock, lock, partial_name, publish, sync, write_atomically, writing_to

VERSION = 3
"""Raise it when a file would give other tokens than before."""
SETTLED_SECONDS = 2.0
"""A file this young could change again within one tick of its clock, so its times prove nothing."""

T = TypeVar("T")


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "d3ds").expanduser()


class Busy(Exception):
    """Another process is making the entry, and this cache was told not to wait."""


class Cache:
    """A folder of entries named by their content."""

    def __init__(self, folder: Path | None) -> None:
        self.root = (folder or default_folder()).expanduser()
        self._folder = self.root / f"v{VERSION}"
        self._waits = True
        self._seen_busy: set[Path] = set()

    def without_waiting(self) -> "Cache":
        """The same cache, but it raises `Busy` where this one would wait."""
        other = copy(self)
        other._waits = False
        return other

    def once(self, name: str, load: Callable[[Path], T | None], build: Callable[[Path], None]) -> T:
        """Load an entry. If it is absent or damaged, one process builds it while others wait."""
        path = self._folder / name
        if (found := load(path)) is not None:
            return found
        with writing_to(path), closing(self._lock(path)):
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
        assert holder is not None
        return holder

    def _build(self, path: Path, build: Callable[[Path], None]) -> None:
        """A failure is left for those who waited, or each rank in turn would repeat the work."""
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
        """A token file as it is, or else the shard's tokens, found by the content of its files."""
        if not shard.files:
            file = self.in_place(shard, tokenizer.eos_id)
            file.check_made_by(tokenizer)
            if file.mask is not None:
                self.remembered(
                    "masks", file.seal.files, lambda: file.check_masks(tokenizer.eos_id)
                )
            return file
        files, is_built_here = list(shard.files), False

        def build(prefix: Path) -> None:
            nonlocal is_built_here
            before, is_built_here = _stamps(files), True
            prepare([shard], prefix, tokenizer, options, places=True)
            try:
                for url in (path for path in files if isinstance(path, Url)):
                    url.check_unchanged()
                if _stamps(files) != before:
                    raise D3dsError(f"{shard.origin} changed while it was being read")
            except D3dsError:
                member(prefix, ".idx").unlink()
                raise

        file = self.once(self._entry(shard, tokenizer, options), self.reopen, build)
        return _standing_for(shard, file, repeat_warnings=not is_built_here)

    def in_place(self, shard: InputFiles, eos: int) -> TokenFile:
        if shard.is_flat:
            file = open_flat(shard.origin, shard.dtype, eos, self._survey)
        else:
            file = open_token_file(shard.origin, self._survey)
        patient = Cache(self.root)  # its seal is asked for later, by those who cannot pass it over
        return replace(file, seal=replace(file.seal, measure=patient._survey))

    def with_index_on_disk(self, file: TokenFile) -> TokenFile:
        """For those who search a remote file's documents. Its index is copied here, once."""
        url = getattr(file.index.lengths, "path", None)
        if not isinstance(url, Url):
            return file

        def load(path: Path) -> Index | None:
            is_whole = path.exists() and path.stat().st_size == url.entry.size
            return read_index(path) if is_whole else None

        def build(path: Path) -> None:
            log.info("copying %s (%.1f MB) to the cache", url, url.entry.size / 1e6)
            with url.open("rb") as original, partial_name(path).open("wb") as copy:
                shutil.copyfileobj(original, copy)
            url.check_unchanged()
            sync(partial_name(path))
            publish(partial_name(path), path)

        name = f"indexes/{digest_of(_stamps([url]), file.domains[0].digest)}"
        return replace(file, index=self.once(name, load, build))

    def cached_tokens(
        self, shard: InputFiles, tokenizer: Tokenizer, options: ReadOptions
    ) -> TokenFile | None:
        """As `tokens`, but None where that would have to tokenise."""
        if not shard.files:
            return self.tokens(shard, tokenizer, options)
        file = self.reopen(self._folder / self._entry(shard, tokenizer, options))
        return None if file is None else _standing_for(shard, file, repeat_warnings=True)

    def _entry(self, shard: InputFiles, tokenizer: Tokenizer, options: ReadOptions) -> str:
        settings = asdict(options)
        return f"tokens/{digest_of(self.content_of(shard), tokenizer.fingerprint, settings)}"

    def content_of(self, shard: InputFiles) -> str:
        files = list(shard.files)
        if files and all(isinstance(path, Url) and path.entry.version for path in files):
            return digest_of(_stamps(files))  # hashing would be a second download
        return str(files and self.remembered("content", files, lambda: _digest_of_files(files)))

    def reopen(self, prefix: Path) -> TokenFile | None:
        """None if the entry is gone or damaged."""
        if not member(prefix, ".idx").exists():
            return None
        try:
            file = open_token_file(prefix, self._survey)
            places = member(prefix, PLACES).stat().st_size
        except (D3dsError, FileNotFoundError) as error:
            log.debug("a cache entry is damaged, and is made again: %s", error)
            return None
        return file if places == len(file.index.lengths) * PLACE.itemsize else None

    def _survey(self, files: Sequence[DataPath], dtype: np.dtype, blocks: int) -> Survey:
        name = f"survey/{blocks}"
        checksum, highest = self.remembered(name, files, lambda: survey(files, dtype, blocks))
        return checksum, highest

    def remembered(self, what: str, files: Sequence[DataPath], measure: Callable[[], Any]) -> Any:
        """Read files again only if they have been touched or moved since the last time."""
        stamps = _stamps(files)
        if not all(map(_is_telling, stamps)):
            return measure()
        return self.once(
            f"{what}/{digest_of(stamps)}",
            load_json,
            lambda path: write_atomically(path, json.dumps(measure())),
        )


def _standing_for(shard: InputFiles, file: TokenFile, *, repeat_warnings: bool) -> TokenFile:
    """Another rank, or an earlier run, may have been the only one to see the warnings."""
    if repeat_warnings and file.manifest:
        for warning in file.manifest.warnings:
            log.warning("%s", warning.replace(ORIGIN, str(shard.origin)))
    return replace(file, origin=str(shard.origin))


def load_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def _stamps(files: Sequence[DataPath]) -> list[tuple[Any, ...]]:
    return list(map(_stamp, files))


def _stamp(path: DataPath) -> tuple[Any, ...]:
    if isinstance(path, Url):  # on the hub, a new commit leaves most files as they are
        return re.sub(r"@[0-9a-f]{40}/", "/", str(path)), path.entry.size, path.entry.version
    # Unlike the modification time, the change time cannot be set back, as `cp -p` and rsync do.
    status = path.stat()
    return str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _is_telling(stamp: tuple[Any, ...]) -> bool:
    """Whether another content would have another stamp."""
    mark = stamp[-1]
    return bool(mark) if isinstance(mark, str) else time.time() - mark / 1e9 >= SETTLED_SECONDS


def _digest_of_files(files: Sequence[DataPath]) -> str:
    running = hashlib.sha256()
    for path in files:
        try:
            with path.open("rb") as file:
                running.update(hashlib.file_digest(cast(Any, file), "sha256").digest())
        except OSError as error:
            raise D3dsError(f"cannot read {path}: {error.strerror}") from error
        running.update(os.fsencode(suffix_of(path)))  # it can decide the format
    return running.hexdigest()
