"""From a global batch's sample ids to this rank's micro-batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import tee
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from d3ds.backends.base import Backend
from d3ds.backends.ranks import sum_over_ranks
from d3ds.backends.shards import place_in
from d3ds.data.samples.prefetch import fetching_ahead
from d3ds.data.samples.sample import Collate
from d3ds.loading.datasets import Sizes, sizes_of
from d3ds.loading.layout import Layout, Passes, Work, in_turn
from d3ds.loading.unpadded import SAMPLE_LENGTHS
from d3ds.loading.workers import Collator, Request, Workers, read_ahead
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
    lengths: tuple[int, ...] | None = None
    """Of its samples, where they share one row. Else each has a row."""

    def sum_by_sample(self, values: torch.Tensor) -> torch.Tensor:
        """From a value for each next token, [rows, length - 1], to each sample's sum."""
        if self.lengths is None:
            return values.sum(dim=1)[: len(self.ids)]
        pieces = torch.nn.functional.pad(values[0], (0, 1)).split(self.lengths)
        return torch.stack([piece.sum() for piece in pieces])[: len(self.ids)]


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
    layout: Layout | None = None
    sizes: Sizes | None = None
    """For a layout. Default: what the dataset tells."""

    def of(self, dataset: Any) -> "Loader":
        """One that reads another dataset in the same way."""
        return replace(self, dataset=dataset, workers=None, sizes=None)

    def work(self, ids: np.ndarray) -> Work:
        """What all ranks together compute for this batch."""
        assert self.layout is not None
        sizes = self._sizes_of(ids)
        return self.layout.work(sizes, self._passes(ids, sizes))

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
        shares, for_requests = tee(map(self._own_share, batches))
        requests: Iterator[Request] = (
            Request(key_of("read", self.seed, step, int(ids[read[0]])), ids[read].tolist(), unpad)
            for step, ids, share in zip(steps, batches, for_requests, strict=True)
            for _, read, unpad in share
        )
        if not self.workers:
            requests = fetching_ahead(self.dataset, requests, lambda request: request.ids)
        collate = Collator(self.dataset, self.collate_fn, self.layout)
        if self.workers:
            collated = self.workers.map(requests)
        elif isinstance(self.collate_fn, Collate) and len(batches) > 1:
            backend = self.backend
            one_step = -(-len(batches[0]) // (backend.micro_batch_size * backend.data_ranks))
            collated = read_ahead(collate, requests, one_step, backend.device)
        else:
            collated = map(collate, requests)
        for ids, share in zip(batches, shares, strict=True):
            yield [self._count(next(collated), own, ids) for own, _, _ in share]

    def _own_share(self, ids: np.ndarray) -> list[tuple[np.ndarray, np.ndarray, bool]]:
        """For each pass: this rank's places in the batch, those that it reads, and if in one row.

        A rank without any reads a stand-in, since ZeRO needs every rank in every pass.
        """
        own, _ = place_in(self.backend.data_group)
        sizes, unpad = None, False
        if self.layout is not None and self.layout.mode != "fixed":
            sizes = self._sizes_of(ids)
            unpad = self.layout.mode == "unpadded" and not self.layout.is_in_turn(sizes)
        passes = self._passes(ids, sizes)
        stand_in = np.arange(len(passes[0][0]) if self.backend.needs_even_parts else 1)
        stand_in = stand_in if sizes is None else sizes[:, 0].argmin(axis=0, keepdims=True)
        return [
            (parts[own], parts[own] if len(parts[own]) else stand_in, unpad) for parts in passes
        ]

    def _passes(self, ids: np.ndarray, sizes: np.ndarray | None) -> Passes:
        ranks, micro = self.backend.data_ranks, self.backend.micro_batch_size
        if self.layout is None or sizes is None:
            return in_turn(len(ids), ranks, micro, self.backend.needs_even_parts)
        return self.layout.arrange(sizes, ranks, micro)

    def _sizes_of(self, ids: np.ndarray) -> np.ndarray:
        return (self.sizes or sizes_of(self.dataset))(ids)

    def _count(self, inputs: Any, places: np.ndarray, ids: np.ndarray) -> MicroBatch:
        is_joined = self.layout is not None and isinstance(inputs, dict)
        lengths = inputs.pop(SAMPLE_LENGTHS, None) if is_joined else None
        count = len(places) and (int(self.count_fn(inputs)) if self.count_fn else len(places))
        return MicroBatch(inputs, 0.0, places, ids[places], count, lengths and tuple(lengths))

    def _weigh(self, loaded: list[list[MicroBatch]], sizes: list[int]) -> list[Batch]:
        totals = sizes
        if self.count_fn is not None:
            own = [sum(part.count for part in parts) for parts in loaded]
            totals = (sum_over_ranks(own, self.backend.device) // self.backend.copies).tolist()
        return [
            Batch([replace(part, share=part.count / max(total, 1)) for part in parts], total, size)
            for parts, total, size in zip(loaded, totals, sizes, strict=True)
        ]
