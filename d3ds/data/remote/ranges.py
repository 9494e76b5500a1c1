"""Fetches byte ranges of remote objects ahead of need, into a bounded cache in memory.

A shuffle reads each sample once, from anywhere in the data. Larger blocks would be evicted before
their other samples came up, so exactly the bytes of a sample are fetched.
"""

import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from cachetools import LRUCache

from d3ds.data.remote.access import CONNECTIONS, ObjectInfo, read_range

CACHE_BYTES = 2**27
_BYTES_OF_A_FUTURE = 2**11


class ByteRange(NamedTuple):
    url: str
    info: ObjectInfo
    start: int
    stop: int


class _Fetch(NamedTuple):
    future: Future[bytes]
    size: int


class RangeCache:
    """Holds a process's finished and pending fetches, and evicts the least recently used."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.fetches: LRUCache[ByteRange, _Fetch] = LRUCache(
            CACHE_BYTES, getsizeof=lambda fetch: fetch.size + _BYTES_OF_A_FUTURE
        )
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(CONNECTIONS, "d3ds-fetch")

    def fetch_ahead(self, wanted: ByteRange) -> ByteRange:
        """Start one attempt in a thread. If it fails, `read` tries again and raises the error."""
        with self._lock:
            if wanted not in self.fetches:
                future = self._pool.submit(read_range, *wanted, retry=False)
                self.fetches[wanted] = _Fetch(future, wanted.stop - wanted.start)
        return wanted

    def read(self, wanted: ByteRange, *, keep: bool = True) -> bytes:
        with self._lock:
            fetch = self.fetches.get(wanted) if keep else self.fetches.pop(wanted, None)
        # A fetch that is still queued is overtaken, and one that failed is repeated.
        if fetch and not fetch.future.cancel() and not fetch.future.exception():
            return fetch.future.result()
        future = Future[bytes]()
        try:
            future.set_result(read_range(*wanted))
        except BaseException:
            with self._lock:  # or the process could not end before the queue had drained
                for queued in self.fetches.values():
                    queued.future.cancel()
            raise
        if keep:
            with self._lock:
                self.fetches[wanted] = _Fetch(future, wanted.stop - wanted.start)
        return future.result()


ranges = RangeCache()
os.register_at_fork(after_in_child=ranges.reset)
