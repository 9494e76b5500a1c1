"""Writing a checkpoint's files while training goes on.

A process has at most one write in flight. Its thread reads only a copy in host memory, and runs no
collective, so it needs no device and cannot get between the training's collectives.
"""

import atexit
import os
import socket
import sys
import zlib
from collections import Counter
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast
from weakref import WeakKeyDictionary

import psutil
import torch
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.utils._pytree import tree_leaves

from d3ds.backends.ranks import from_all_ranks, on_all_ranks, rank
from d3ds.backends.waiting import uninterrupted
from d3ds.console import log
from d3ds.errors import D3dsError

_SHARE_OF_FREE_MEMORY = 0.5
_STAGING = StagingOptions(
    use_pinned_memory=False,
    use_shared_memory=False,
    use_async_staging=False,
    use_non_blocking_copy=False,
)
_stagers: WeakKeyDictionary[Any, DefaultStager] = WeakKeyDictionary()  # by engine
_in_flight: list[futures.Future[None]] = []


def wait_for_checkpoint() -> None:
    """Wait until the checkpoint that is being written, if any, is on the disk under its name.

    Call it on every rank.

    Raises:
        D3dsError: On every rank, if the write failed. The earlier checkpoints are as they were.
    """
    if _in_flight:
        try:
            with uninterrupted():
                on_all_ranks(_in_flight[0].result)
        finally:
            if _in_flight[0].done():  # else Ctrl-C has cut the wait short
                _in_flight.clear()


def start_write(write: Callable[[], None]) -> None:
    """Run `write` in a thread, which a process that ends normally waits for."""
    thread = futures.ThreadPoolExecutor(1, "d3ds-checkpoint")
    _in_flight.append(thread.submit(write))
    thread.shutdown(wait=False)


def has_write_failed() -> bool:
    """Tell whether this rank knows that `wait_for_checkpoint` would raise."""
    return any(write.done() and write.exception() is not None for write in _in_flight)


def let_write_end() -> None:
    """Wait for the write without the other ranks, and drop its outcome. For a job that fails."""
    futures.wait(_in_flight)
    _in_flight.clear()


@atexit.register
def _report_unseen_failure() -> None:
    if has_write_failed() and isinstance(error := _in_flight[0].exception(), D3dsError):
        log.error("the last checkpoint was not saved: %s", error)
        sys.stdout.flush()
        os._exit(1)  # an exception in an exit handler would leave the exit code at 0


def copy_to_host(engine: Any, files: dict[str, Any]) -> dict[str, Any] | None:
    """Copy `files` into the engine's buffers, or return None if some host lacks the memory."""
    if engine not in _stagers:
        if not _has_room_for(files):
            return None
        _stagers[engine] = DefaultStager(_STAGING)
    return cast(dict[str, Any], _stagers[engine].stage(files))


def free_host_copy(engine: Any) -> None:
    if engine in _stagers:
        _stagers.pop(engine).close()


def _has_room_for(files: dict[str, Any]) -> bool:
    storages = [leaf.untyped_storage() for leaf in tree_leaves(files) if torch.is_tensor(leaf)]
    size = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    reports = from_all_ranks((socket.gethostname(), size, free_memory()))
    needed: Counter[str] = Counter()
    for host, size, free in reports:
        needed[host] += size
        if needed[host] > _SHARE_OF_FREE_MEMORY * free:
            if rank() == 0:
                log.info("%s is short of memory, so training waits for this checkpoint", host)
            return False
    return True


def free_memory(root: Path = Path("/")) -> int:
    """Return the bytes that this process may still take, within a limit of Slurm or Docker."""
    free = [psutil.virtual_memory().available]
    with suppress(OSError, IndexError):
        group = Path((root / "proc/self/cgroup").read_text().split("0::/")[1].strip())
        for folder in (root / "sys/fs/cgroup" / each for each in (group, *group.parents)):
            with suppress(OSError, ValueError):  # a group without a limit has "max", or no file
                used = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                held = int(used["anon"]) + int(used["shmem"])  # cached files can be dropped
                free.append(int((folder / "memory.max").read_text()) - held)
    return int(min(free))


def write_file(path: Path, content: Any) -> int:
    """Write bytes as they are and all else with `torch.save`, flush, and return the CRC-32."""
    with path.open("wb") as file:
        checksummed = _Checksummed(file)
        if isinstance(content, bytes):
            checksummed.write(content)
        else:
            torch.save(content, cast(IO[bytes], checksummed))
        if checksummed.error is not None:
            raise checksummed.error
        file.flush()
        os.fsync(file.fileno())
    return checksummed.crc


class _Checksummed:
    """Passes bytes on to a file. It keeps an error for later, as `torch.save` would garble it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.crc = file, 0
        self.error: OSError | None = None

    def write(self, data: bytes) -> None:
        if self.error is None:
            self.crc = zlib.crc32(data, self.crc)
            try:
                self._file.write(data)
            except OSError as error:
                self.error = error

    def flush(self) -> None:
        pass
