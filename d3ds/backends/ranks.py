"""The few collectives that d3ds needs. Each also works in a lone process."""

import os
import secrets
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist

from d3ds.backends.waiting import BackgroundGather, Counters, Interrupted, Stopped, Wait
from d3ds.errors import D3dsError, DivergedError

T = TypeVar("T")
_COUNTERS: WeakKeyDictionary[Any, Counters] = WeakKeyDictionary()  # by process group


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def launched_ranks() -> int:
    """Count the job's processes, even if they have not joined a process group."""
    return world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE") or 1)


def sum_over_ranks(values: Any, device: torch.device) -> np.ndarray:
    tensor = values if isinstance(values, torch.Tensor) else torch.from_numpy(np.array(values))
    return (all_reduced(tensor.to(device)) if world_size() > 1 else tensor).cpu().numpy()


def all_reduced(tensor: torch.Tensor) -> torch.Tensor:
    """Sum over the ranks in place, without waiting for the device."""
    if world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def from_all_ranks(value: T) -> list[T]:
    gathered = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(gathered, value)
    return gathered


def on_rank_zero(work: Callable[[], T]) -> T:
    """Run `work` on rank 0. Every rank gets its result or its error, however long it takes."""
    wait = Wait(_counters(), rank(), workers=1)
    result = failure = None
    try:
        result = wait.run(work)
    except (Exception, Interrupted) as error:
        failure = error
    wait.join()
    sent = None if failure is None else _picklable(failure)
    outcome: Any = _first_given((result, sent) if rank() == 0 else None)
    if outcome[1] is not None:
        raise failure if isinstance(failure, Exception) else outcome[1]
    return outcome[0]


def on_all_ranks(work: Callable[[], T]) -> T:
    """Run `work` on every rank, and wait for the slowest, however long it takes.

    If it raises a `D3dsError` on any rank, all ranks raise that of the lowest.
    """
    wait = Wait(_counters(), rank(), workers=world_size())
    result: Any = None
    failure = None
    try:
        result = wait.run(work)
    except (D3dsError, Interrupted) as error:
        failure = _picklable(error)
    wait.join()
    if (first := _first_given(failure)) is not None:
        raise first
    return result


def background_gather() -> BackgroundGather:
    """Prepare a gather that any thread may run, one at a time. Every rank calls this."""
    return BackgroundGather(_counters(), rank(), workers=world_size())


def _counters() -> Counters | None:
    """Return this group's counters, or None if no other process runs (as in a fake group)."""
    if world_size() == 1 or dist.get_backend() == "fake":
        return None
    group: Any = dist.group.WORLD
    if group not in _COUNTERS:
        # The prefix is new, since a store can outlive a group and keep its counts.
        prefix = _first_given(f"d3ds/{secrets.token_hex(8)}")
        _COUNTERS[group] = Counters(dist.PrefixStore(str(prefix), group.get_group_store()))
    return _COUNTERS[group]


def _first_given(value: T | None) -> T | None:
    """Return the value of the lowest rank that has one. This is also a barrier."""
    if world_size() == 1:
        return value
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
    candidate = world_size() if value is None else rank()
    lowest = torch.tensor(candidate, device="cpu" if "cpu" in kinds else kinds[0])
    dist.all_reduce(lowest, dist.ReduceOp.MIN)
    message, source = [value], int(lowest)
    if source < world_size():
        dist.broadcast_object_list(message, src=source)
    return message[0]


def _picklable(error: BaseException) -> Exception:
    if isinstance(error, Interrupted | Stopped):
        return Stopped()
    if isinstance(error, D3dsError):
        return (DivergedError if isinstance(error, DivergedError) else D3dsError)(str(error))
    return RuntimeError(f"rank 0 failed: {error!r}")
