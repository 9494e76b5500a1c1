"""`policy: balance` for any trainer, as a PyTorch batch sampler."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from d3ds.backends.loop import split_batch
from d3ds.config.schedule import ScheduleConfig
from d3ds.data.order import Shuffle
from d3ds.errors import D3dsError
from d3ds.policies import balance
from d3ds.policies.base import Window, window_seed
from d3ds.scheduler.reading import SharedDataset, TargetReader, in_background


class BalancedBatchSampler(torch.utils.data.Sampler[list[int]]):
    """A shuffle whose batches are balanced by token counts: `DataLoader(batch_sampler=...)`.

    Every rank works out the same order by itself, so the sampler needs no process group.

    Args:
        dataset: Map-style. A sample is its token ids, or a mapping with `input_ids` and perhaps
            `labels` or `attention_mask`. A second thread reads it while the loader does.
        batch_size: Samples per optimizer step, over all ranks.
        micro_batch_size: Samples in each list that is yielded. Default: this rank's whole share.
        rank: Which share of each batch to yield.
        world_size: How many shares there are.
        seed: Seeds the shuffle.
        drop_last: Leave out an epoch's last, short batch. Else it is filled with other samples.
        tokens_fn: `tokens_fn(sample)` gives the token ids of a sample of any other kind.
        **schedule: `window`, `candidates` or `decay`, as in the config's `schedule:` section.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        micro_batch_size: int | None = None,
        rank: int = 0,
        world_size: int = 1,
        seed: int = 0,
        drop_last: bool = False,
        tokens_fn: Callable[[Any], Any] | None = None,
        **schedule: Any,
    ) -> None:
        where = "BalancedBatchSampler"
        if not 0 <= rank < world_size:
            raise D3dsError(f"{where}: rank {rank} is not one of {world_size} ranks")
        micro = split_batch(batch_size, micro_batch_size, world_size, where)
        if len(dataset) < batch_size:
            raise D3dsError(
                f"{where}: {len(dataset)} samples are too few for a batch of {batch_size}"
            )
        self._balancer = Balancer(dataset, batch_size, seed, tokens_fn, schedule, where)
        self._size, self._batch_size, self._seed = len(dataset), batch_size, seed
        self._steps = self._size // batch_size if drop_last else -(-self._size // batch_size)
        self._split, self._rank = (batch_size // (micro * world_size), world_size, micro), rank
        self.set_epoch(0)

    def set_epoch(self, epoch: int, step: int = 0) -> None:
        """Choose the shuffle. To resume, `step` is how many of its batches are trained already."""
        if epoch < 0 or not 0 <= step <= self._steps:
            raise D3dsError(
                f"set_epoch: there is no step {step} in epoch {epoch} of {self._steps} steps"
            )
        self._epoch, self._first_step = epoch, step

    def __len__(self) -> int:
        return (self._steps - self._first_step) * self._split[0]

    def __iter__(self) -> Iterator[list[int]]:
        shuffle, before = (
            Shuffle(self._size, self._batch_size, self._seed),
            self._epoch * self._size,
        )
        for batches in self._balancer.batches(
            lambda places: shuffle.at(before + places % self._size), self._first_step, self._steps
        ):
            for batch in batches:
                yield from batch.reshape(self._split)[:, self._rank].tolist()


class Balancer:
    """Balances a sequence of samples window by window, one window ahead of its reader."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        seed: int,
        tokens_fn: Callable[[Any], Any] | None,
        schedule: dict[str, Any],
        where: str,
    ) -> None:
        for key in schedule.keys() - {"window", "candidates", "decay"}:
            raise D3dsError(f"{where}: {key}: unknown keyword")
        self._settings = ScheduleConfig.parse({**schedule, "policy": "balance"}, f"{where}: ")
        self._read = TargetReader(SharedDataset(dataset), tokens_fn)
        self._batch_size, self._seed = batch_size, seed

    def batches(
        self, ids_at: Callable[[np.ndarray], np.ndarray], start: int, stop: int
    ) -> Iterator[np.ndarray]:
        """Each window's batches from step `start` on. `ids_at(places)` is the sequence."""
        length, plan = self._settings.window, partial(self._window, ids_at, stop)
        first, skipped = divmod(start, length)
        end, ahead = -(-stop // length), None
        for index in range(first, end):
            is_ready = ahead is not None and ahead.exception() is None
            batches = ahead.result() if ahead and is_ready else plan(index)
            if self._read.may_run_ahead and index + 1 < end:
                ahead = in_background(partial(plan, index + 1))
            yield batches[skipped * (index == first) :]

    def _window(
        self, ids_at: Callable[[np.ndarray], np.ndarray], stop: int, index: int
    ) -> np.ndarray:
        length, size = self._settings.window, self._batch_size
        ids = ids_at(np.arange(index * length * size, min((index + 1) * length, stop) * size))
        window = Window(
            ids.reshape(-1, size), {}, {}, 0, window_seed(self._seed, index), self._read
        )
        return ids[balance.plan(window, self._settings).grouping]
