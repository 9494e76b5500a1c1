"""Work on data that is done once, by whichever process comes first."""

import hashlib
import json
import os
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from d3ds.console import log
from d3ds.data.digest import digest_of
from d3ds.data.prepare import prepare
from d3ds.data.readers import suffix_of
from d3ds.data.records import ReadOptions
from d3ds.data.sources import Shard
from d3ds.data.token_file import Survey, TokenFile, member, open_token_file, survey
from d3ds.data.tokenizer import Tokenizer
from d3ds.errors import D3dsError
from d3ds.files import lock, write_atomically, writing_to

VERSION = 1
"""Raise it when the same file would give other tokens or samples. Each version has its folder."""

SETTLED_SECONDS = 2.0
"""A file this young could change again within one tick of its clock, so its times prove nothing."""

T = TypeVar("T")


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "d3ds").expanduser()


class Cache:
    def __init__(self, folder: Path | None) -> None:
        self._folder = (folder or default_folder()).expanduser() / f"v{VERSION}"

    def once(self, name: str, load: Callable[[Path], T | None], build: Callable[[Path], None]) -> T:
        """Load an entry. If it is absent or damaged, one process builds it while others wait."""
        path = self._folder / name
        if (found := load(path)) is not None:
            return found
        with writing_to(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            holder = lock(member(path, ".lock"), wait=True)
            assert holder is not None
            with holder:
                if (found := load(path)) is None:
                    build(path)
                    found = load(path)
        if found is None:
            raise D3dsError(f"{path}: the cache does not read back what was just written to it")
        return found

    def tokens(self, shard: Shard, tokenizer: Tokenizer, options: ReadOptions) -> TokenFile:
        """A token file as it is, or else the shard's tokens, found by the content of its files."""
        if not shard.files:
            file = open_token_file(shard.origin, self._survey)
            file.check_made_by(tokenizer)
            return file
        files = list(shard.files)
        key = digest_of(self.content_of(shard), tokenizer.fingerprint, vars(options))

        def build(prefix: Path) -> None:
            before = _stamps(files)
            prepare([shard], prefix, tokenizer, options)
            if _stamps(files) != before:
                member(prefix, ".idx").unlink()
                raise D3dsError(f"{shard.origin} changed while it was being read")

        return replace(self.once(f"tokens/{key}", self._open, build), origin=str(shard.origin))

    def content_of(self, shard: Shard) -> str:
        files = list(shard.files)
        return str(files and self._remembered("content", files, lambda: _digest_of_files(files)))

    def _open(self, prefix: Path) -> TokenFile | None:
        if not member(prefix, ".idx").exists():
            return None
        try:
            return open_token_file(prefix, self._survey)
        except D3dsError as error:
            log.debug("a cache entry is damaged, and is made again: %s", error)
            return None

    def _survey(self, files: list[Path], dtype: np.dtype) -> Survey:
        checksum, highest = self._remembered("survey", files, lambda: survey(files, dtype))
        return checksum, highest

    def _remembered(self, what: str, files: list[Path], measure: Callable[[], Any]) -> Any:
        """Read files again only if they have been touched or moved since the last time."""
        stamps = _stamps(files)
        if time.time() - max(stamp[-1] for stamp in stamps) / 1e9 < SETTLED_SECONDS:
            return measure()
        return self.once(
            f"{what}/{digest_of(stamps)}",
            load_json,
            lambda path: write_atomically(path, json.dumps(measure())),
        )


def load_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def _stamps(files: list[Path]) -> list[tuple[str, int, int, int]]:
    # Unlike the modification time, the change time cannot be set back, as `cp -p` and rsync do.
    statuses = ((str(path.absolute()), path.stat()) for path in files)
    return [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in statuses]


def _digest_of_files(files: list[Path]) -> str:
    running = hashlib.sha256()
    for path in files:
        try:
            with path.open("rb") as file:
                running.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise D3dsError(f"cannot read {path}: {error.strerror}") from error
        running.update(os.fsencode(suffix_of(path)))  # it can decide the format
    return running.hexdigest()
