"""The few collectives that d3ds needs. Each also works in a lone process."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from d3ds.errors import D3dsError

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def sum_over_ranks(values: Any, device: torch.device) -> np.ndarray:
    tensor = values if isinstance(values, torch.Tensor) else torch.from_numpy(np.array(values))
    if world_size() > 1:
        tensor = tensor.to(device)
        dist.all_reduce(tensor)
    return tensor.cpu().numpy()


def from_all_ranks(value: T) -> list[T]:
    gathered = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(gathered, value)
    return gathered


def on_rank_zero(work: Callable[[], T]) -> T:
    """Run `work` on rank 0. Every rank gets its result or its error, so none is left waiting."""
    message: list[Any] = [None, None]
    failure = None
    if rank() == 0:
        try:
            message[0] = work()
        except Exception as error:
            failure, message[1] = error, _portable(error)
    if world_size() > 1:
        dist.broadcast_object_list(message, src=0)
    if message[1] is not None:
        raise failure or message[1]
    return message[0]


def on_all_ranks(work: Callable[[], T]) -> T:
    """Run `work` on every rank. If it meets a user's mistake on any, all raise the first one."""
    mistake = None
    try:
        result = work()
    except D3dsError as error:
        mistake = str(error)
    for found in from_all_ranks(mistake):
        if found is not None:
            raise D3dsError(found)
    return result


def _portable(error: Exception) -> Exception:
    """An error that is sure to survive pickling."""
    if isinstance(error, D3dsError):
        return D3dsError(str(error))
    return RuntimeError(f"rank 0 failed: {error!r}")
