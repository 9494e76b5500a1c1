"""Works through all blocks of some token files, on all cores of all ranks."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, islice
from typing import TypeVar

from d3ds.data.lookahead import lookahead
from d3ds.data.tokens.progress import showing_progress
from d3ds.devices import cores_per_rank
from d3ds.find.sources import SearchedFile

T = TypeVar("T")

_REMOTE_THREADS = 16  # one that waits for a server needs no core
_BLOCKS_IN_A_ROUND = 256  # for each rank


def thread_pool(files: list[SearchedFile]) -> tuple[ThreadPoolExecutor, int]:
    is_remote = any(own.extent.file.is_remote for own in files)
    threads = max(cores_per_rank(), _REMOTE_THREADS * is_remote)
    return ThreadPoolExecutor(threads), threads


def scanned(files: list[SearchedFile], work: Callable[[int, int], T], shared: bool) -> Iterator[T]:
    """Yield `work(file, block)` for all blocks, in order.

    If they are `shared`, every rank of the process group calls this and does a part, and only
    rank 0 gets the results.
    """
    blocks = ((n, block) for n, file in enumerate(files) for block in range(len(file.blocks)))
    tokens = sum(file.extent.domain.tokens for file in files)
    width = files[0].extent.file.index.dtype.itemsize if files else 0  # the bar counts bytes
    pool, threads = thread_pool(files)
    with pool, showing_progress(f"searching {tokens:,} tokens", width * tokens) as advance:

        def results(own: Iterator[tuple[int, int]], weight: int = 1) -> Iterator[T]:
            jobs = ((pair, pool.submit(work, *pair)) for pair in own)
            for (file, block), job in lookahead(jobs, 2 * threads):
                yield job.result()
                advance(weight * width * files[file].blocks.tokens_in(block))

        yield from _in_rounds(blocks, results) if shared else results(blocks)


def _in_rounds(
    blocks: Iterator[tuple[int, int]],
    results: Callable[[Iterator[tuple[int, int]], int], Iterator[T]],
) -> Iterator[T]:
    """Give each rank a stretch of the next blocks, so that it opens few files, and gather."""
    import torch.distributed as dist

    from d3ds.backends.ranks import on_all_ranks, rank, world_size

    while dealt := list(islice(blocks, _BLOCKS_IN_A_ROUND * world_size())):
        start, stop = (len(dealt) * n // world_size() for n in (rank(), rank() + 1))
        own = results(iter(dealt[start:stop]), world_size())
        gathered: list[list[T]] = [[]] * world_size()
        dist.gather_object(on_all_ranks(partial(list, own)), None if rank() else gathered)
        yield from chain(*gathered)
