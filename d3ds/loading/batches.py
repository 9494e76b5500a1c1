"""The loader, and the batches and micro-batches that it returns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import tee
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from d3ds.backends.base import Backend
from d3ds.backends.ranks import sum_over_ranks
from d3ds.backends.shards import rank_and_size
from d3ds.data.samples.prefetch import fetching_ahead
from d3ds.data.samples.sample import Collate
from d3ds.loading.datasets import Sizes, has_branches, rows_of, sizes_of
from d3ds.loading.layout import Layout, Passes, Work, sequential_passes
from d3ds.loading.unpadded import SAMPLE_LENGTHS
from d3ds.loading.workers import Collator, ReadRequest, Workers, read_ahead
from d3ds.rows import codes_of, pieces_in, samples_of
from d3ds_kernels.hashing import key_of


@dataclass(frozen=True)
class MicroBatch:
    """A micro-batch is what one rank passes through the model at once."""

    inputs: Any
    share: float
    """Its weight in the global batch's mean loss. The shares of a data-parallel group sum to 1."""
    places: np.ndarray
    """Its samples' indices in the global batch. A dummy, which an idle rank runs, has none."""
    ids: np.ndarray
    count: int
    """The number of terms in its mean loss, such as target tokens. A dummy has 0."""
    lengths: tuple[int, ...] | None = None
    """The samples' lengths if they share one row, and None if each has a row."""
    pieces: int = 1
    """How many rows the step's samples were cut into. `ids` then names a sample for each piece."""
    rows: np.ndarray | None = None
    """The ids that were read: those of the pieces or branches, where the samples have such."""
    has_branches: bool = False
    """Whether some conversation of the step takes several rows. Each has the conversation's place
    and id, and they may lie in other passes and on other ranks."""

    @property
    def is_first_branch(self) -> np.ndarray:
        """With `has_branches`, mark the one row of the step that stands for each sample."""
        assert self.rows is not None
        return codes_of(self.rows) <= 1

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `input_ids`, or () if the inputs have none."""
        ids = self.inputs.get("input_ids") if isinstance(self.inputs, Mapping) else None
        return tuple(getattr(ids, "shape", ()))

    def starts_by_position(self) -> np.ndarray | None:
        """Find the samples in a row that a collator joined, by where `position_ids` restart."""
        positions = self.inputs.get("position_ids") if isinstance(self.inputs, Mapping) else None
        if positions is None or self.shape != (1, positions.numel()):
            return None
        starts = np.flatnonzero(positions.cpu().numpy() == 0)
        return starts if len(starts) == len(self.places) and starts[0] == 0 else None

    def sum_by_sample(self, values: torch.Tensor) -> torch.Tensor:
        """Sum a value for each next token, [rows, length - 1], over each sample."""
        if self.lengths is None:
            return values.sum(dim=1)[: len(self.ids)]
        pieces = torch.nn.functional.pad(values[0], (0, 1)).split(self.lengths)
        return torch.stack([piece.sum() for piece in pieces])[: len(self.ids)]


@dataclass(frozen=True)
class Batch:
    """One optimizer step's global batch, as this rank holds it."""

    parts: list[MicroBatch]
    """This rank's micro-batches, in host memory. Every rank has the same number."""
    count: int
    """The number of terms in the mean loss, over all ranks."""
    size: int
    """The number of samples, over all ranks."""


class _LocalPass(NamedTuple):
    """What this rank reads for one pass."""

    places: np.ndarray
    rows: np.ndarray
    """The id to read for each of `places`, or a dummy's if there are none."""
    is_unpadded: bool
    has_branches: bool


@dataclass(frozen=True)
class Loader:
    """Splits a global batch over ranks and passes, reads this rank's part, and weighs it."""

    backend: Backend
    dataset: Any
    collate_fn: Callable[[list[Any]], Any] | None = None
    count_fn: Callable[[Any], int] | None = None
    workers: Workers | None = None
    seed: int = 0
    """The seed for a dataset or a collator that draws random numbers."""
    layout: Layout | None = None
    sizes: Sizes | None = None
    """Gives the layout the samples' lengths. By default they come from the dataset."""
    on_read: Callable[[int, Any], None] | None = None

    def of(self, dataset: Any) -> "Loader":
        """Return a loader that reads another dataset in the same way."""
        return replace(self, dataset=dataset, workers=None, sizes=None, on_read=None)

    @property
    def passes_vary(self) -> bool:
        """Whether steps with equally many samples may differ in their number of passes."""
        if self.layout is None:
            return False
        return self.layout.micro_batch_tokens is not None or has_branches(self.dataset)

    def work(self, ids: np.ndarray) -> Work:
        """Return the work that all ranks together do for this batch."""
        assert self.layout is not None
        rows, _ = self._rows_of(ids)
        sizes = self._sizes_of(rows)
        return self.layout.work(sizes, self._passes(ids, len(rows), sizes))

    def load(self, samples: np.ndarray) -> list[MicroBatch]:
        """Load this rank's part of `samples` onto its device."""
        return next(self.load_each([samples], first_step=0))

    def load_each(self, batches: Any, first_step: int) -> Iterator[list[MicroBatch]]:
        """Load consecutive steps onto the device, reading ahead where that is safe."""
        read = self._read(batches, range(first_step, first_step + len(batches)))
        for ids, parts in zip(batches, read, strict=True):
            [batch] = self._weigh([parts], [len(ids)])
            yield [replace(part, inputs=self.on_device(part)) for part in batch.parts]

    def load_all(self, batches: Sequence[np.ndarray]) -> list[Batch]:
        """Load many batches into host memory, with one collective for all."""
        loaded = list(self._read(batches, [-1] * len(batches)))
        return self._weigh(loaded, [len(ids) for ids in batches])

    def on_device(self, part: MicroBatch) -> Any:
        device = self.backend.device
        if hasattr(part.inputs, "to"):  # a tensor, or transformers' BatchEncoding
            return part.inputs.to(device)
        return tree_map_only(torch.Tensor, lambda t: t.to(device, non_blocking=True), part.inputs)

    def _read(self, batches: Any, steps: Sequence[int]) -> Iterator[list[MicroBatch]]:
        """Yield each batch's micro-batches in host memory, with their shares still unset."""
        layouts, for_requests = tee(map(self._local_passes, batches))
        requests: Iterator[ReadRequest] = (
            self._request(step, each.rows, each.is_unpadded)
            for step, passes in zip(steps, for_requests, strict=True)
            for each in passes
        )
        if not self.workers:
            requests = fetching_ahead(self.dataset, requests, lambda request: request.ids)
        collate = Collator(self.dataset, self.collate_fn, self.layout, self.on_read)
        if self.workers:
            collated = self.workers.map(requests)
        elif isinstance(self.collate_fn, Collate) and len(batches) > 1:
            backend = self.backend
            one_step = -(
                -len(batches[0]) // (self._rows_in_a_pass(batches[0]) * backend.data_ranks)
            )
            collated = read_ahead(collate, requests, one_step, backend.device)
        else:
            collated = map(collate, requests)
        for ids, passes in zip(batches, layouts, strict=True):
            yield [self._count(next(collated), each, ids) for each in passes]

    def _request(self, step: int, ids: np.ndarray, unpad: bool) -> ReadRequest:
        return ReadRequest(key_of("read", self.seed, step, int(ids[0])), ids.tolist(), unpad)

    def _local_passes(self, ids: np.ndarray) -> list[_LocalPass]:
        """A rank with no sample reads a dummy, since ZeRO needs every rank in every pass."""
        rank, _ = rank_and_size(self.backend.data_group)
        (rows, places), sizes, unpad = self._rows_of(ids), None, False
        if self.layout is not None and self.layout.mode != "fixed":
            sizes = self._sizes_of(rows)
            unpad = self.layout.mode == "unpadded" and not self.layout.is_sequential(sizes)
        passes = self._passes(ids, len(rows), sizes)
        dummy = np.arange(len(passes[0][0]) if self.backend.needs_even_parts else 1)
        dummy = dummy if sizes is None else sizes[:, 0].argmin(axis=0, keepdims=True)
        return [
            _LocalPass(places[own], rows[own if len(own) else dummy], unpad, len(rows) > len(ids))
            for own in (parts[rank] for parts in passes)
        ]

    def _rows_of(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Without a layout, a step's passes are fixed, so a sample stays whole."""
        return rows_of(self.dataset, ids) if self.layout else (ids, np.arange(len(ids)))

    def _passes(self, ids: np.ndarray, rows: int, sizes: np.ndarray | None) -> Passes:
        ranks, micro = self.backend.data_ranks, self._rows_in_a_pass(ids)
        if self.layout is None or sizes is None:
            return sequential_passes(rows, ranks, micro, self.backend.needs_even_parts)
        return self.layout.arrange(sizes, ranks, micro)

    def _rows_in_a_pass(self, ids: np.ndarray) -> int:
        """Shorter rows come in greater numbers, so that a pass has the same tokens."""
        return self.backend.micro_batch_size * pieces_in(ids)

    def _sizes_of(self, ids: np.ndarray) -> np.ndarray:
        signed = bool(self.layout and self.layout.shares_prefixes)
        return (self.sizes or sizes_of(self.dataset, signed=signed))(ids)

    def _count(self, inputs: Any, own: _LocalPass, ids: np.ndarray) -> MicroBatch:
        places, rows = own.places, own.rows[: len(own.places)]
        is_joined = self.layout is not None and isinstance(inputs, dict)
        lengths = inputs.pop(SAMPLE_LENGTHS, None) if is_joined else None
        count = len(places) and (int(self.count_fn(inputs)) if self.count_fn else len(places))
        lengths, pieces = lengths and tuple(lengths), pieces_in(ids)
        return MicroBatch(
            inputs, 0.0, places, samples_of(rows), count, lengths, pieces, rows, own.has_branches
        )

    def _weigh(self, loaded: list[list[MicroBatch]], sizes: list[int]) -> list[Batch]:
        totals = sizes
        if self.count_fn is not None:
            counts = [sum(part.count for part in parts) for parts in loaded]
            totals = (sum_over_ranks(counts, self.backend.device) // self.backend.copies).tolist()
        return [
            Batch([replace(part, share=part.count / max(total, 1)) for part in parts], total, size)
            for parts, total, size in zip(loaded, totals, sizes, strict=True)
        ]
