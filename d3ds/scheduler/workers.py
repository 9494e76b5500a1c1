"""Reading and collating micro-batches, here or ahead of time in other processes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from d3ds.scheduler.randomness import seeded

Request = tuple[int, list[int]]
"""A seed, and the ids of a micro-batch."""


@dataclass(frozen=True)
class Collator:
    """Random draws depend on the request alone: not on the process, nor on what it read before."""

    dataset: Any
    collate_fn: Callable[[list[Any]], Any] | None

    def __getitem__(self, request: Request) -> Any:
        seed, ids = request
        with seeded(seed):
            return (self.collate_fn or default_collate)([self.dataset[index] for index in ids])

    __call__ = __getitem__


class Workers:
    """A DataLoader's processes, which serve one run of requests at a time."""

    def __init__(self, collator: Any, count: int, prefetch_factor: int, pin_memory: bool) -> None:
        self._requests = _Requests()
        self._loader = DataLoader(
            collator,
            batch_size=None,
            sampler=self._requests,
            collate_fn=_as_it_is,
            num_workers=count,
            prefetch_factor=prefetch_factor,
            pin_memory=pin_memory,
            persistent_workers=True,
            generator=torch.Generator(),  # else each run would draw from training's generator
        )
        # They fork now: before this process starts a thread, or opens one of the dataset's files.
        list(self.map([]))

    def map(self, requests: Iterable[Request]) -> Iterator[Any]:
        self._requests.waiting = requests
        return iter(self._loader)


class _Requests:
    waiting: Iterable[Request] = ()

    def __iter__(self) -> Iterator[Request]:
        return iter(self.waiting)


def _as_it_is(batch: Any) -> Any:
    return batch
