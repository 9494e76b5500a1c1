"""A batch sampler for Megatron-LM's data loader, which resumes from `consumed_samples` alone."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from d3ds.backends.loop import split_batch
from d3ds.errors import D3dsError
from d3ds.scheduler.sampler import Balancer

_WHERE = "MegatronBatchSampler"
_IDS_PER_READ = 1 << 16


class MegatronBatchSampler(torch.utils.data.Sampler[list[int]]):
    """In place of `MegatronPretrainingSampler`: its sequence of samples, balanced or as `order`.

    Megatron's datasets are shuffled and blended already, so samples move within a window only.

    Args:
        dataset: Where Megatron's sampler takes `total_samples`.
        consumed_samples: How many samples all ranks together have trained on.
        micro_batch_size: Samples in each list that is yielded.
        data_parallel_rank: Which share of each batch to yield.
        data_parallel_size: How many shares there are.
        global_batch_size: Samples per optimizer step.
        order: Sample ids to follow, such as `numpy.load` makes of `d3ds export`'s index file.
        seed: Seeds the balancing.
        tokens_fn: As for `BalancedBatchSampler`. Default: a sample's `tokens` or `input_ids`.
        **schedule: `window`, `candidates` or `decay`, as in the config's `schedule:` section.
    """

    def __init__(
        self,
        dataset: Any,
        consumed_samples: int,
        micro_batch_size: int,
        data_parallel_rank: int,
        data_parallel_size: int,
        *,
        global_batch_size: int,
        order: Any = None,
        seed: int = 0,
        tokens_fn: Callable[[Any], Any] | None = None,
        **schedule: Any,
    ) -> None:
        if not 0 <= data_parallel_rank < data_parallel_size:
            raise D3dsError(
                f"{_WHERE}: rank {data_parallel_rank} is not one of {data_parallel_size} ranks"
            )
        split_batch(global_batch_size, micro_batch_size, data_parallel_size, _WHERE)
        self._order = None if order is None else _checked(order, len(dataset))
        self.total_samples = len(dataset if self._order is None else self._order)
        if not 0 <= consumed_samples < self.total_samples:
            raise D3dsError(
                f"{_WHERE}: no samples are left after {consumed_samples} of {self.total_samples}"
            )
        self.consumed_samples, self._batch_size = consumed_samples, global_batch_size
        self._split, self._rank = (data_parallel_size, micro_batch_size), data_parallel_rank
        if self._order is None:
            self._balancer = Balancer(dataset, global_batch_size, seed, tokens_fn, schedule, _WHERE)

    def __len__(self) -> int:
        """As in Megatron: samples, not micro-batches."""
        return self.total_samples

    def __iter__(self) -> Iterator[list[int]]:
        per_pass, left = int(np.prod(self._split)), np.empty(0, np.int64)
        for ids in self._sequence():
            ids = np.concatenate([left, ids])
            whole, left = np.split(ids, [len(ids) - len(ids) % per_pass])
            yield from whole.reshape(-1, *self._split)[:, self._rank].tolist()

    def _sequence(self) -> Iterator[np.ndarray]:
        """The ids from `consumed_samples` on, in pieces."""
        consumed, total = self.consumed_samples, self.total_samples
        if self._order is not None:
            for start in range(consumed, total, _IDS_PER_READ):
                yield self._order[start : start + _IDS_PER_READ]
            return
        steps = total // self._batch_size
        first, skipped = divmod(consumed, self._batch_size)
        for batches in self._balancer.batches(lambda places: places, first, steps):
            yield batches.ravel()[skipped:]
            skipped = 0
        yield np.arange(max(steps * self._batch_size, consumed), total)


def _checked(order: Any, samples: int) -> np.ndarray:
    ids = np.asarray(order).reshape(-1)
    if ids.dtype.kind not in "iu" or not len(ids):
        raise D3dsError(f"{_WHERE}: order should be an array of sample ids, as from numpy.load")
    if ids.min() < 0 or ids.max() >= samples:
        raise D3dsError(
            f"{_WHERE}: order has ids from {ids.min()} to {ids.max()}, "
            f"and the dataset has {samples} samples"
        )
    return ids
