"""Requests to stop: a signal, or the end of whatever started this rank."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

import psutil

from d3ds.backends.waiting import Stopped as Stopped
from d3ds.backends.waiting import interrupt_work_when

STOPPED_EXIT_CODE = os.EX_TEMPFAIL
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
PARENT_VARIABLE = "D3DS_PARENT_PID"


class StopRequest:
    """Tracks whether this rank was asked to stop. With nothing to save, it exits at once."""

    def __init__(self) -> None:
        self.requested = False
        self.terminations = 0
        self._deferred = False

    def listen(self) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_signal)
        interrupt_work_when(lambda: self.requested)
        threading.Thread(target=self._watch, args=(_ancestors(),), daemon=True).start()

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Inside, there is work to save, so a request waits for the loop to notice it."""
        self._deferred = True
        yield
        self._deferred = False  # not after an error, which is still to be reported

    def defer(self) -> None:
        self._deferred = True

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self.terminations += number == signal.SIGTERM
        self._request()

    def _request(self) -> None:
        self.requested = True
        if not self._deferred:
            os._exit(STOPPED_EXIT_CODE)

    def _watch(self, ancestors: list[psutil.Process]) -> None:
        """Stop when an ancestor dies. The `deepspeed` command passes no signal on to its ranks."""
        while all(map(_is_alive, ancestors)):
            time.sleep(0.1)
        self._request()


def _ancestors() -> list[psutil.Process]:
    """Find the launcher's processes above this one, and `d3ds` if it started them."""
    found = []
    with suppress(psutil.Error):
        for parent in psutil.Process().parents()[:2]:
            programs = [word.rpartition("/")[2] for word in parent.cmdline()[:4]]
            if not any(name.startswith("deepspeed") or name == "ds" for name in programs):
                break
            found.append(parent)
    if PARENT_VARIABLE in os.environ:
        try:
            found.append(psutil.Process(int(os.environ[PARENT_VARIABLE])))
        except psutil.NoSuchProcess:
            os._exit(STOPPED_EXIT_CODE)
    return found


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
