"""From a global batch's sample ids to this rank's micro-batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from d3ds.backends.base import Backend
from d3ds.backends.ranks import sum_over_ranks
from d3ds.backends.shards import place_in
from d3ds.data.samples import Collate
from d3ds.loading.workers import Collator, Workers, read_ahead
from d3ds_kernels.hashing import key_of


@dataclass(frozen=True)
class MicroBatch:
    """What one rank passes through the model at once."""

    inputs: Any
    share: float
    """Its part in the global batch's mean loss. The shares of a data-parallel group add up to 1."""
    places: np.ndarray
    """Where its samples are in the global batch. Empty for a stand-in."""
    ids: np.ndarray
    count: int
    """The terms of its own mean loss, such as target tokens. 0 for a stand-in."""


@dataclass(frozen=True)
class Batch:
    """One optimizer step's global batch, as this rank holds it."""

    parts: list[MicroBatch]
    """This rank's, in host memory. Every rank has the same number."""
    count: int
    """The terms of its mean loss, over all ranks."""
    size: int
    """Its samples, over all ranks."""


@dataclass(frozen=True)
class Loader:
    """Splits a global batch over ranks and passes, reads this rank's part, and weighs it."""

    backend: Backend
    dataset: Any
    collate_fn: Callable[[list[Any]], Any] | None = None
    count_fn: Callable[[Any], int] | None = None
    workers: Workers | None = None
    seed: int = 0
    """For a dataset or a collator that draws random numbers."""

    def load(self, samples: np.ndarray) -> list[MicroBatch]:
        """This rank's part of `samples`, on its device."""
        return next(self.load_each([samples], first_step=0))

    def load_each(self, batches: Any, first_step: int) -> Iterator[list[MicroBatch]]:
        """The same for a run of steps, which are read ahead where that is safe."""
        read = self._read(batches, range(first_step, first_step + len(batches)))
        for ids, parts in zip(batches, read, strict=True):
            [batch] = self._weigh([parts], [len(ids)])
            yield [replace(part, inputs=self.on_device(part)) for part in batch.parts]

    def load_all(self, batches: Sequence[np.ndarray]) -> list[Batch]:
        """Many batches, for the price of one collective."""
        loaded = list(self._read(batches, [-1] * len(batches)))
        return self._weigh(loaded, [len(ids) for ids in batches])

    def on_device(self, part: MicroBatch) -> Any:
        device = self.backend.device
        if hasattr(part.inputs, "to"):  # a tensor, or transformers' BatchEncoding
            return part.inputs.to(device)
        return tree_map_only(torch.Tensor, lambda t: t.to(device, non_blocking=True), part.inputs)

    def _read(self, batches: Any, steps: Sequence[int]) -> Iterator[list[MicroBatch]]:
        """Each batch's micro-batches, in host memory and with no shares yet."""
        splits = {size: self._split(size) for size in set(map(len, batches))}
        requests = (
            (key_of("read", self.seed, step, int(ids[read[0]])), ids[read].tolist())
            for step, ids in zip(steps, batches, strict=True)
            for _, read in splits[len(ids)]
        )
        collate = Collator(self.dataset, self.collate_fn)
        if self.workers:
            collated = self.workers.map(requests)
        elif isinstance(self.collate_fn, Collate) and len(batches) > 1:
            one_step = max(map(len, splits.values()))
            collated = read_ahead(collate, requests, one_step, self.backend.device)
        else:
            collated = map(collate, requests)
        for ids in batches:
            yield [self._count(next(collated), own, ids) for own, _ in splits[len(ids)]]

    def _split(self, size: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each pass: this rank's places in the batch, and those that it reads.

        A rank without any reads a stand-in, since ZeRO needs every rank in every pass.
        """
        (own, ranks), micro = place_in(self.backend.data_group), self.backend.micro_batch_size
        if self.backend.needs_even_parts:
            micro = max(n for n in range(1, min(micro, -(-size // ranks)) + 1) if size % n == 0)
        passes = np.split(np.arange(size), range(micro * ranks, size, micro * ranks))
        if self.backend.needs_even_parts:
            parts = [places[own * micro : (own + 1) * micro] for places in passes]
        else:
            parts = [np.array_split(places, ranks)[own] for places in passes]
        stand_in = np.arange(micro if self.backend.needs_even_parts else 1)
        return [(places, places if len(places) else stand_in) for places in parts]

    def _count(self, inputs: Any, places: np.ndarray, ids: np.ndarray) -> MicroBatch:
        count = len(places) and (int(self.count_fn(inputs)) if self.count_fn else len(places))
        return MicroBatch(inputs, 0.0, places, ids[places], count)

    def _weigh(self, loaded: list[list[MicroBatch]], sizes: list[int]) -> list[Batch]:
        totals = sizes
        if self.count_fn is not None:
            own = [sum(part.count for part in parts) for parts in loaded]
            totals = (sum_over_ranks(own, self.backend.device) // self.backend.copies).tolist()
        return [
            Batch([replace(part, share=part.count / max(total, 1)) for part in parts], total, size)
            for parts, total, size in zip(loaded, totals, sizes, strict=True)
        ]
