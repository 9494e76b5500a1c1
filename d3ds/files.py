"""Writes files atomically, locks them, and turns failed reads and writes into messages."""

import errno
import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Literal, Protocol, overload

from d3ds.console import log
from d3ds.errors import D3dsError

PARTIAL = ".partial"
LEASE = ".lease"
LEASE_SECONDS = 30.0

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)

Lock = ExitStack
"""Closing it, or leaving its `with` block, releases the lock."""


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder]:
        sync(path)


def refresh(folder: Path) -> None:
    """Make what other nodes have written into `folder` visible here.

    NFS remembers for up to a minute that a name was absent, unless it sees the folder change.
    """
    tempfile.NamedTemporaryFile(dir=folder, prefix=".").close()


def partial_name(path: Path) -> Path:
    """Name the temporary file of `path`. A retry overwrites what a crash left under this name."""
    return path.with_name(path.name + PARTIAL)


def publish(partial: Path, path: Path) -> None:
    """Give a finished, flushed file or folder its real name."""
    partial.replace(path)
    sync(path.parent)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path` if the block succeeds and else is removed."""
    partial = partial_name(path)
    try:
        yield partial
        sync(partial)
        publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def copy_once(path: Path, copy: Path) -> None:
    """Copy a file, if there is one, unless an earlier attempt has done so."""
    if path.exists() and not copy.exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        with replacing(copy) as partial:
            shutil.copyfile(path, partial)


def link_once(path: Path, copy: Path) -> None:
    """Like `copy_once` for a file that is never written to again: a hard link, where it can be."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    try:
        copy.hardlink_to(path)
    except OSError:
        copy_once(path, copy)


def move(path: Path, to: Path) -> None:
    """Rename a file or a folder, if there is one, into a folder that may be new."""
    if path.exists():
        to.parent.mkdir(parents=True, exist_ok=True)
        path.rename(to)


@contextmanager
def reading(path: object) -> Iterator[None]:
    """Turn a failed read of `path`, or of a file under it, into a message for the user."""
    try:
        yield
    except OSError as error:
        raise D3dsError(f"cannot read {error.filename or path}: {error.strerror}") from error


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Turn a failed write under `path` into a message for the user."""
    try:
        yield
    except Exception as error:
        # Libraries written in Rust report a full disk in words only.
        full = (errno.ENOSPC, errno.EDQUOT)
        if any(getattr(error, "errno", 0) == n or os.strerror(n) in str(error) for n in full):
            raise D3dsError(
                f"{path}: the disk is full. Make room, then run the same command again."
            ) from error
        if isinstance(error, OSError):
            raise D3dsError(f"cannot write {error.filename or path}: {error.strerror}") from error
        raise


@overload
def lock(path: Path, *, wait: Literal[True]) -> Lock: ...
@overload
def lock(path: Path, *, wait: bool, at_once: bool = False) -> Lock | None: ...
def lock(path: Path, *, wait: bool, at_once: bool = False) -> Lock | None:
    """Hold `path` until the result is closed or the process dies. Return None if it is taken.

    A mount without `flock` gets a lease instead: a file that its holder keeps touching. Whether a
    holder on another machine has died shows only after `LEASE_SECONDS`, so it takes that long to
    return None, unless `at_once` is set. `filelock.FileLock` would fall back to a marker file,
    which a node that dies holds for ever.
    """
    with ExitStack() as held:
        file = held.enter_context(path.open("ab"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            return held.pop_all()
        except BlockingIOError:
            return None
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
    seconds = 0 if at_once else 1.2 * LEASE_SECONDS
    return _lease(path.with_name(path.name + LEASE), timeout=-1 if wait else seconds)


def _lease(path: Path, timeout: float) -> Lock | None:
    import filelock

    def on_loss(loss: filelock.LeaseCompromise) -> None:
        log.error("this process has lost the lock %s (%s)", path, loss.reason)
        if loss.reason == "owner-changed":  # two writers would damage each other's files
            os._exit(1)

    _warn_of_leases()
    lease = filelock.SoftFileLease(
        path, lease_duration=LEASE_SECONDS, on_compromise=on_loss, thread_local=False
    )
    held = ExitStack()
    try:
        held.enter_context(lease.acquire(timeout, poll_interval=LEASE_SECONDS / 100))
    except filelock.Timeout:
        return None
    return held


@cache
def _warn_of_leases() -> None:
    log.warning(
        "the file system has no flock, so d3ds locks with files named *%s. A process that stands "
        "still for %.0f seconds can lose its lock to another, and then ends",
        LEASE,
        LEASE_SECONDS,
    )


def check_version(what: object, record: Any, newest: int) -> None:
    """Refuse a stored record whose `format_version` this release cannot read."""
    version = record.get("format_version") if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise D3dsError(f"{what} was not written by d3ds: it has no format version")
    if version > newest:
        raise D3dsError(
            f"{what} has format version {version}, and this d3ds reads up to {newest}. "
            "Upgrade d3ds."
        )


class Readable(Protocol):
    """Both a path and a URL fit this protocol."""

    def read_bytes(self) -> bytes: ...


def read_text(path: Readable) -> str:
    """Read a user's small file in UTF-8, UTF-16 or UTF-32, without its byte-order mark."""
    with reading(path):
        content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise D3dsError(f"{path}, line {line}: this is not UTF-8 text") from error


def read_users_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise D3dsError(f"{path}, line {error.lineno}: {error.msg}") from None
