"""A clock that leaves out compiling, which is start-up, and a timer for the phases of planning."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from numba.core import event


class _Clock(event.Listener):
    """Wall-clock time, which stands still while the work waits for code to compile or load.

    Another thread's compiling stops it only inside `waiting`, since training goes on beside that.
    """

    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []  # those that compile, once for each nested call
        self._waits, self._stopped, self._read = 0, 0.0, 0.0

    def __call__(self) -> float:
        self._catch_up()
        return self._read - self._stopped

    def stopped(self) -> float:
        """Return the seconds that it has stood still so far."""
        self._catch_up()
        return self._stopped

    def leave_out(self, seconds: float) -> None:
        self._stopped += seconds

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._catch_up()
        self._waits += 1
        try:
            yield
        finally:
            self._catch_up()
            self._waits -= 1

    def on_start(self, _: object) -> None:
        self._catch_up()
        self._threads.append(threading.current_thread())

    def on_end(self, _: object) -> None:
        self._catch_up()
        if threading.current_thread() in self._threads:
            self._threads.remove(threading.current_thread())

    def follow_torch(self) -> None:
        """Stop for `torch.compile` too. Commands that only read a run must not import torch."""
        from torch._dynamo.callback import callback_handler

        if self.on_start not in callback_handler.start_callbacks:
            callback_handler.register_start_callback(self.on_start)
            callback_handler.register_end_callback(self.on_end)

    def _catch_up(self) -> None:
        before, self._read = self._read, time.perf_counter()
        if self._threads and (self._waits or threading.main_thread() in self._threads):
            self._stopped += self._read - before


clock = _Clock()
event.register("numba:compiler_lock", clock)


class Stopwatch:
    """Adds up the clock's seconds by name. Names may nest: `probe` includes `sketch`."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        started = clock()
        try:
            with clock.waiting():
                yield
        finally:
            self.seconds[name] += clock() - started
