"""Waiting for ranks that work for long, outside any collective.

A collective ends the job when one rank is late by its time-out, and no signal handler runs inside
it. So ranks wait on two counters in the process group's key-value store instead: how many have
finished, and a heartbeat from those that still work. The time-out then applies to the heartbeat,
which tells a slow rank from a dead one. The death of a rank on the same machine shows at once.

The work stays in the calling thread, since a dataset may work in no other. A second thread talks
to the store, since a request to a store whose host has frozen never returns.
"""

import logging
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from types import FrameType
from typing import Any, TypeVar

import psutil

from d3ds.console import log
from d3ds.errors import D3dsError

T = TypeVar("T")

FIRST_REPORT_SECONDS = 10.0
GRACE_SECONDS = 5.0
"""Work that ends within this time is finished even after a request to stop."""
_BEAT_SECONDS = 0.5
_INTERRUPT_SIGNAL = signal.SIGUSR2


class Stopped(Exception):
    """All ranks raise this together when they agree to stop."""


class Interrupted(BaseException):
    """This is raised inside cancelled work. Like KeyboardInterrupt, it passes most handlers."""


@dataclass
class Counters:
    """The counters that the ranks of one process group wait on."""

    store: Any
    prefix: str = ""
    due: int = 0
    """The value that `finished` reaches once all ranks have caught up with this one."""

    def __post_init__(self) -> None:
        # A process id means the same to the children of one parent. Its hash has its start time.
        self._neighbours = f"processes/{socket.gethostname()}/{hash(psutil.Process().parent())}"
        self.store.append(self._neighbours, f"{os.getpid()} ")

    @cached_property
    def background(self) -> "Counters":
        """Counters of their own, for waits that run beside those of the training's thread."""
        return Counters(self.store, "background/")

    def dead_neighbour(self) -> int | None:
        """Return the process id of a rank that has ended, among those of this rank's launcher."""
        pids = map(int, self.store.get(self._neighbours).split())
        return next((pid for pid in pids if not _is_alive(pid)), None)


def _is_alive(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


@dataclass
class _Stopping:
    """Says whether this process's work may be cancelled. Only d3ds's commands turn that on."""

    is_requested: Callable[[], bool] | None = None
    is_due: bool = False


_stopping = _Stopping()


def interrupt_work_when(is_requested: Callable[[], bool]) -> None:
    """Cancel long work from now on, once `is_requested()` is true on any rank."""
    _stopping.is_requested = is_requested
    signal.signal(_INTERRUPT_SIGNAL, _raise_if_due)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Work inside runs to its end, as a save must."""
    before, _stopping.is_requested = _stopping.is_requested, None
    try:
        yield
    finally:
        _stopping.is_requested = before


def _raise_if_due(number: int, frame: FrameType | None) -> None:
    """The signal may come late, so the stack says whether the work is still running."""
    is_due, _stopping.is_due = _stopping.is_due, False
    is_unwinding = isinstance(sys.exception(), Interrupted)  # its `finally` blocks must run whole
    if is_due and not is_unwinding and frame is not None and _frames_of_work(frame):
        raise Interrupted


def _run(work: Callable[[], T]) -> T:
    """Call `work`. This frame marks where the work begins in a stack."""
    return work()


def _frames_of_work(innermost: FrameType) -> list[FrameType]:
    """Return the work's stack frames, outermost first, or none if no work is running."""
    frames = []
    for frame, _ in traceback.walk_stack(innermost):
        frames.append(frame)
        if frame.f_code is _run.__code__:
            return frames[::-1]
    return []


class Wait:
    """Coordinates one rank during one piece of work: call `run`, and then `join` the others."""

    def __init__(self, counters: Counters | None, rank: int, workers: int) -> None:
        """The first `workers` ranks work. A lone process has no `counters`."""
        self._counters, self._rank, self._workers = counters, rank, workers
        self._stop_key = f"stop/{counters.due if counters else 0}"
        # What runs while an exception is handled is the clean-up, such as the save after a stop.
        self._is_requested = None if sys.exception() else _stopping.is_requested
        self._caller = threading.get_ident()
        self._began = self._last_heartbeat = time.monotonic()
        self._next_report = FIRST_REPORT_SECONDS
        self._due = 0
        self._work_done, self._all_done = threading.Event(), threading.Event()
        self._error: Exception | None = None

    def run(self, work: Callable[[], T]) -> T | None:
        """Do the work if this rank is a worker, and else return None. Every rank calls this."""
        threading.Thread(target=self._watch, name="d3ds-wait", daemon=True).start()
        try:
            return _run(work) if self._rank < self._workers else None
        finally:
            if self._counters is not None:
                self._counters.due += self._workers
                self._due = self._counters.due
            self._last_heartbeat = time.monotonic()
            self._work_done.set()

    def join(self) -> None:
        """Return once all workers have finished. Raise if one has died, or all are silent."""
        if self._counters is None:
            return
        limit = self._counters.store.timeout.total_seconds()
        try:
            while not self._all_done.wait(_BEAT_SECONDS):
                if time.monotonic() - self._last_heartbeat > limit:
                    who = "rank 0" if self._workers == 1 else "another rank"
                    raise TimeoutError(f"{who} has shown no sign of life for {limit:.0f} s")
        finally:
            self._all_done.set()
        if self._error is not None:
            raise self._error

    def _watch(self) -> None:
        try:
            while not self._work_done.wait(_BEAT_SECONDS):
                self._add("beats", 1)
                self._report(f"working ({self._describe_work()})")
                if self._is_requested and self._must_stop() and self._seconds > GRACE_SECONDS:
                    _stopping.is_due = True
                    signal.pthread_kill(self._caller, _INTERRUPT_SIGNAL)
            self._poll()
        except Exception as error:  # a rank has died, or the store is gone with its host
            self._error = error
        self._all_done.set()

    def _poll(self) -> None:
        """Poll with growing pauses, so that short work is noticed soon and long work is cheap."""
        left = self._due - self._add("finished", int(self._rank < self._workers))
        beats, checked = 0, time.monotonic()
        while left > 0 and not self._all_done.wait(
            min(2e-4 + self._seconds / 8, _BEAT_SECONDS / 2)
        ):
            left = self._due - self._add("finished", 0)
            if time.monotonic() - checked > _BEAT_SECONDS:
                before, beats, checked = beats, self._add("beats", 0), time.monotonic()
                if beats != before:
                    self._last_heartbeat = checked
                dead = self._counters and self._counters.dead_neighbour()
                if dead and self._add("finished", 0) < self._due:  # else it may have ended in time
                    raise D3dsError(f"another rank (process {dead}) has ended, so this one stops")
                if self._is_requested and self._is_requested():
                    self._add(self._stop_key, 1)
                self._report(f"waiting for {left} of {self._workers} ranks")

    def _must_stop(self) -> bool:
        is_asked = self._is_requested is not None and self._is_requested()
        return self._add(self._stop_key, int(is_asked)) > 0 or is_asked

    def _add(self, key: str, amount: int) -> int:
        counters = self._counters
        return 0 if counters is None else int(counters.store.add(counters.prefix + key, amount))

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._began

    def _report(self, doing: str) -> None:
        """Log progress after 10, 20, 40 and 80 seconds, and then every minute."""
        if self._rank == 0 and self._seconds > self._next_report:
            self._next_report += min(self._next_report, 60)
            # In a user's loop, logging shows only warnings unless it has been set up.
            level = logging.INFO if log.isEnabledFor(logging.INFO) else logging.WARNING
            log.log(level, "after %.0f s, rank 0 is still %s", self._seconds, doing)

    def _describe_work(self) -> str:
        """Name the work's two outermost functions, and the one that is running now."""
        frames = _frames_of_work(sys._current_frames()[self._caller])[1:]
        names = [f.f_code.co_qualname for f in frames if not f.f_code.co_name.startswith("<")]
        return " > ".join(dict.fromkeys(names[:2] + names[-1:])) or "in a library"


class BackgroundGather(Wait):
    """A wait that brings every rank's result to rank 0, with no collective and no interruption."""

    def __init__(self, counters: Counters | None, rank: int, workers: int) -> None:
        super().__init__(counters and counters.background, rank, workers)
        self._is_requested = None

    def gather(self, work: Callable[[], Any]) -> list[Any]:
        """Do the work, and wait for all ranks. Rank 0 gets their results, and the others none."""
        if self._counters is None:
            return [work()]
        store, keys = self._counters.store, [f"result/{n}" for n in range(self._workers)]
        self.run(lambda: store.set(keys[self._rank], pickle.dumps(work())))
        self.join()
        return list(map(pickle.loads, store.multi_get(keys))) if self._rank == 0 else []

    def _report(self, doing: str) -> None:
        """Nobody is held up. Whoever comes to wait for this work reports that wait."""
