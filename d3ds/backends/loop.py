"""What the backends share whose loop, and not an engine, steps the optimizer."""

import weakref
from functools import partial
from typing import Any

import torch

from d3ds.backends.base import Backend
from d3ds.backends.optimizers import Optimizers
from d3ds.errors import D3dsError


class LoopBackend(Backend):
    """It is told the batch sizes, and counts the steps by a hook."""

    def __init__(self, optimizer: Any, batch_size: int, micro_batch_size: int | None) -> None:
        together = Optimizers(optimizer)
        members = together.members
        self._optimizer = together if len(members) > 1 else members[0]
        self._batch_size = batch_size
        self._micro_batch_size = split_batch(
            batch_size, micro_batch_size, self.data_ranks, "attach"
        )
        steps = self._steps = [0] * len(members)  # the hooks must not keep this backend alive

        def count(index: int, *_: Any) -> None:
            steps[index] += 1

        for index, member in enumerate(members):
            weakref.finalize(self, member.register_step_post_hook(partial(count, index)).remove)

    @property
    def micro_batch_size(self) -> int:
        return self._micro_batch_size

    @property
    def batch_size(self) -> int:
        return self._batch_size

    def set_batch_size(self, batch_size: int, micro_batch_size: int) -> None:
        self._batch_size, self._micro_batch_size = batch_size, micro_batch_size

    @property
    def optimizer(self) -> torch.optim.Optimizer | Optimizers:
        return self._optimizer

    @property
    def steps_taken(self) -> int:
        return max(self._steps)


def split_batch(batch_size: int, micro_batch_size: int | None, ranks: int, where: str) -> int:
    """The micro-batch size, which by default is a rank's whole share."""
    for name, value in [("batch_size", batch_size), ("micro_batch_size", micro_batch_size)]:
        if value is not None and not (isinstance(value, int) and value > 0):
            raise D3dsError(f"{where}: {name} should be a whole number above 0, not {value!r}")
    micro = micro_batch_size or max(batch_size // ranks, 1)
    if batch_size % (micro * ranks):
        raise D3dsError(f"{where}: batch_size {batch_size} does not divide by {ranks} x {micro}")
    return micro
