"""Reads and collates micro-batches, in this thread, a second thread or worker processes."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, default_collate

from d3ds.data.lookahead import lookahead
from d3ds.loading.datasets import length_of
from d3ds.loading.layout import Layout
from d3ds.loading.unpadded import mask_of, unpad
from d3ds.randomness import seeded


class ReadRequest(NamedTuple):
    """A micro-batch to read."""

    seed: int
    ids: list[int]
    is_unpadded: bool


@dataclass(frozen=True)
class Collator:
    """Turns a request into a micro-batch.

    Random draws depend on the request alone: not on the process, nor on what it read before.
    """

    dataset: Any
    collate_fn: Callable[[list[Any]], Any] | None
    layout: Layout | None = None
    on_read: Callable[[int, Any], None] | None = None
    """Gets each sample with its id, before a collator can change it."""

    def __getitem__(self, request: ReadRequest) -> Any:
        with seeded(request.seed):
            return self.read(request)

    __call__ = __getitem__

    def read(self, request: ReadRequest) -> Any:
        samples = [self.dataset[index] for index in request.ids]
        if self.on_read:
            for index, sample in zip(request.ids, samples, strict=True):
                self.on_read(index, sample)
        batch = (self.collate_fn or default_collate)(samples)
        if not (self.layout and (request.is_unpadded or self.layout.needs_mask)):
            return batch
        # A collator may have joined the samples, or made two rows of each, as of a preference pair.
        if len(batch["input_ids"]) != len(samples):
            return batch
        if request.is_unpadded:
            return unpad(batch, list(map(length_of, samples)), self.layout.flash_attention)
        if "position_ids" not in batch:
            batch.setdefault("attention_mask", mask_of(batch, list(map(length_of, samples))).long())
        return batch


def read_ahead(
    collator: Collator, requests: Iterator[ReadRequest], depth: int, device: torch.device
) -> Iterator[Any]:
    """Yield the micro-batches in order, from a thread that keeps `depth` ready and pinned.

    Threads share the random generators, so the collator and its dataset must not draw from them.
    """

    def read(request: ReadRequest) -> Any:
        batch = collator.read(request)
        if device.type != "cuda":
            return batch
        with torch.cuda.device(device):  # a new thread would open a context on the first GPU
            return tree_map_only(torch.Tensor, torch.Tensor.pin_memory, batch)

    thread = ThreadPoolExecutor(1, "d3ds-read-ahead")
    try:
        submitted = (thread.submit(read, request) for request in requests)
        for job in lookahead(submitted, depth):
            yield job.result()
    finally:
        thread.shutdown(wait=False, cancel_futures=True)


class Workers:
    """A DataLoader's processes, which serve one run of requests at a time."""

    def __init__(self, collator: Any, count: int, prefetch_factor: int, pin_memory: bool) -> None:
        self._requests = _SwappableSampler()
        self._loader = DataLoader(
            collator,
            batch_size=None,
            sampler=self._requests,
            collate_fn=_identity,
            num_workers=count,
            prefetch_factor=prefetch_factor,
            pin_memory=pin_memory,
            persistent_workers=True,
            generator=torch.Generator(),  # else each run would draw from training's generator
        )
        # They fork now: before this process starts a thread, or opens one of the dataset's files.
        list(self.map([]))

    def map(self, requests: Iterable[ReadRequest]) -> Iterator[Any]:
        self._requests.waiting = requests
        return iter(self._loader)


class _SwappableSampler:
    """A sampler whose contents can be swapped while the processes live on."""

    waiting: Iterable[ReadRequest] = ()

    def __iter__(self) -> Iterator[ReadRequest]:
        return iter(self.waiting)


def _identity(batch: Any) -> Any:
    return batch
