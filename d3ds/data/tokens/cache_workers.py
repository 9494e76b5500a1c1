"""Opens many shards at once, sharing the work among ranks and cores.

Ranks never talk to each other here, so none waits inside a collective. Each goes through all the
shards, does the work on those whose lock in the cache is free, and passes over the rest. Only then,
holding no lock, does it wait for what others are still making. So there is no deadlock, the work of
a rank that dies is taken up, and a cache that is local to each node is filled as well.
"""

import logging
import multiprocessing
import os
import pickle
import signal
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing.connection import Connection

from d3ds.console import log
from d3ds.data.readers.records import EmptyShard, ReadOptions
from d3ds.data.readers.sources import InputFiles
from d3ds.data.remote.url import Url
from d3ds.data.tokens.cache import Busy, Cache
from d3ds.data.tokens.progress import showing_progress
from d3ds.data.tokens.token_file import TokenFile
from d3ds.data.tokens.tokenizer import Tokenizer
from d3ds.devices import cores_per_rank
from d3ds.errors import D3dsError

ShardRequest = tuple[InputFiles, ReadOptions]

_MOST_WORKERS = 16
_BYTES_WORTH_A_PROCESS = 2**24
"""A process takes seconds to start, because it imports transformers."""

_worker: tuple[Tokenizer, Cache]
"""Each worker process sets this once, so that it loads the tokenizer only once."""


def open_shards(
    requests: list[ShardRequest], tokenizer: Tokenizer, cache: Cache
) -> dict[ShardRequest, TokenFile | EmptyShard]:
    """Return `cache.tokens` of each request. An empty shard's error is returned, not raised."""
    workers = min(cores_per_rank(), _MOST_WORKERS)
    non_blocking = cache.without_waiting()
    found: dict[ShardRequest, TokenFile | EmptyShard] = {}

    def look_up(request: ShardRequest) -> None:
        with suppress(Busy, EmptyShard):  # `open_with` comes back to both
            if file := non_blocking.cached_tokens(request[0], tokenizer, request[1]):
                found[request] = file

    def open_with(opener: Cache, request: ShardRequest) -> None:
        try:
            found[request] = opener.tokens(request[0], tokenizer, request[1])
        except EmptyShard as error:
            found[request] = error

    def missing() -> list[ShardRequest]:
        return [request for request in dict.fromkeys(requests) if request not in found]

    is_remote = any(isinstance(shard.origin, Url) for shard, _ in requests)
    # Hashing and reading leave the GIL free, and a thread that waits for a server needs no core.
    with ThreadPoolExecutor(_MOST_WORKERS if is_remote else workers) as threads:
        list(threads.map(look_up, missing()))
    sizes = {request: request[0].size() for request in missing() if request[0].files}
    workers = min(workers, len(sizes), sum(sizes.values()) // _BYTES_WORTH_A_PROCESS)
    if workers > 1:
        _tokenise_in_processes(sizes, workers, tokenizer, non_blocking)
    for request in missing():
        with suppress(Busy):
            open_with(non_blocking, request)
    for request in missing():
        log.info("waiting for the process that is reading %s", request[0].origin)
        open_with(cache, request)
    return found


def _tokenise_in_processes(
    sizes: dict[ShardRequest, int], workers: int, tokenizer: Tokenizer, cache: Cache
) -> None:
    """Fill the cache from processes, because parsing and rendering hold the GIL."""
    context = multiprocessing.get_context("spawn")  # a fork could inherit a lock that is held
    from_parent, to_workers = context.Pipe(duplex=False)
    label = f"tokenising {len(sizes):,} files in {workers} processes"
    # It goes as bytes, or each start would wait for the last worker to import transformers.
    pickled = pickle.dumps(tokenizer)
    pool = ProcessPoolExecutor(workers, context, _start_worker, (from_parent, pickled, cache))
    try:
        with showing_progress(label, sum(sizes.values())) as advance:
            largest_first = sorted(sizes, key=sizes.__getitem__, reverse=True)
            jobs = {pool.submit(_tokenise, request): sizes[request] for request in largest_first}
            for job in as_completed(jobs):
                job.result()
                advance(jobs[job])
        pool.shutdown()
    except BrokenProcessPool:
        raise D3dsError(
            "a process that was tokenising was killed, perhaps for lack of memory. "
            "The same command goes on from the files that are done"
        ) from None
    finally:
        to_workers.close()
        pool.shutdown()


def _start_worker(from_parent: Connection, tokenizer: bytes, cache: Cache) -> None:
    global _worker

    def end_with_parent() -> None:
        from_parent.poll(None)  # returns when the parent closes its end, or dies
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    log.addHandler(logging.NullHandler())  # the parent shows the warnings, from the cache
    threading.Thread(target=end_with_parent, daemon=True).start()
    _worker = pickle.loads(tokenizer), cache


def _tokenise(request: ShardRequest) -> None:
    tokenizer, cache = _worker
    with suppress(Busy, EmptyShard):  # the parent comes back to both
        cache.tokens(request[0], tokenizer, request[1])
