"""`policy: balance` as batch samplers, for trainers whose loop d3ds cannot enter.

They need no model and no process group. Each rank plans only the lanes that it trains on.
"""

import os
from collections.abc import Collection, Generator, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from d3ds.backends.loop import split_batch
from d3ds.backends.ranks import launched_ranks
from d3ds.config.keys import misplaced_key_hint
from d3ds.config.schedule import ScheduleConfig
from d3ds.data.samples.targets import TokensFn
from d3ds.errors import D3dsError
from d3ds.integrations.ordering import Ordering
from d3ds.loading.datasets import SharedDataset, Sources, has_sources
from d3ds.order.base import FixedOrder, Order
from d3ds.order.segments import Segments
from d3ds.order.state import OrderState
from d3ds.plan.planner import Planner
from d3ds.plan.position import PlannedWindow, Position
from d3ds.plan.runner import PolicyRunner
from d3ds.plan.schedule import Schedule
from d3ds.plan.team import Team
from d3ds.plan.tokens import TRIAL_SAMPLES, TokenReader

_IDS_PER_READ = 1 << 16
_KEYWORDS = ("window", "decay", "lane_tokens", "pool")


class BalancedBatchSampler(torch.utils.data.Sampler[list[int]]):
    """A shuffle whose batches are balanced by token counts: `DataLoader(batch_sampler=...)`.

    Args:
        dataset: Map-style, or a dict of such by name; then give the loader `sampler.dataset`.
            A sample is its token ids, or a mapping with `input_ids` and perhaps `labels` or
            `attention_mask`. A second thread reads it while the loader does.
        batch_size: Samples per optimizer step, over all ranks.
        micro_batch_size: Samples in each list that is yielded. Default: this rank's whole share.
        rank: Which share of each batch to yield.
        world_size: How many shares there are. Give 1 if your trainer shards the batches itself.
        seed: Seeds the shuffle.
        drop_last: Leave out an epoch's last, short batch. Else it is filled with other samples.
        tokens_fn: `tokens_fn(sample)` gives the token ids of a sample of any other kind.
        mix: As for `attach`. An epoch is as many steps as the samples would fill.
        order: As for `attach`. A static order spans each epoch, and a curriculum the first.
        exclude: As for `attach`.
        **schedule: `window`, `decay` or `lane_tokens`, as in the config's `schedule:` section.
            Also `pool`: each rank then plans every lane, and a resume plans again from step 0.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        micro_batch_size: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        seed: int = 0,
        drop_last: bool = False,
        tokens_fn: TokensFn | None = None,
        mix: Mapping[str, Any] | None = None,
        order: Mapping[str, Any] | None = None,
        exclude: Collection[int] | str | os.PathLike[str] | None = None,
        **schedule: Any,
    ) -> None:
        where = "BalancedBatchSampler"
        if launched_ranks() > 1 and rank is None and world_size != 1:
            raise D3dsError(
                f"{where}: {launched_ranks()} ranks were launched, and all would get the same "
                "batches. Give rank and world_size, or world_size=1 if your trainer shards them"
            )
        rank, world_size = rank or 0, 1 if world_size is None else world_size
        micro = _micro_batch_size(where, batch_size, micro_batch_size, rank, world_size)
        self.dataset = Sources(dataset) if has_sources(dataset) else dataset
        """What the yielded ids index."""
        ordering = Ordering(self.dataset, mix, order, exclude, tokens_fn, f"{where}: ")
        if ordering.mix.steer:
            raise D3dsError(
                f"{where}: mix.steer needs the model; use attach, or Trainer's schedule"
            )
        sources = ordering.sources()
        ordering.check_exclusions(sources)
        size = sum(source.drawable for source in sources)
        if size < batch_size:
            raise D3dsError(f"{where}: {size} samples are too few for a batch of {batch_size}")
        self._is_own = np.arange(batch_size) * world_size // batch_size == rank
        self._balancer = _Balancer(self.dataset, self._is_own, seed, tokens_fn, schedule, where)
        self._steps = size // batch_size if drop_last else -(-size // batch_size)
        self._order = ordering.mixture(sources, [(0, batch_size)], self._steps, seed)
        self._reached = 0, self._order.begin(OrderState())
        """The latest epoch whose first state is known, and that state."""
        self._passes, self._micro = batch_size // (micro * world_size), micro
        self.set_epoch(0)

    def set_epoch(self, epoch: int, step: int = 0) -> None:
        """Choose the shuffle. To resume, `step` is how many of its batches are trained already."""
        if epoch < 0 or not 0 <= step <= self._steps:
            raise D3dsError(
                f"set_epoch: there is no step {step} in epoch {epoch} of {self._steps} steps"
            )
        self._epoch, self._first_step = epoch, step

    def __len__(self) -> int:
        return (self._steps - self._first_step) * self._passes

    def __iter__(self) -> Iterator[list[int]]:
        for batches in self._windows(self._epoch, self._first_step):
            yield from batches[:, self._is_own].reshape(-1, self._micro).tolist()

    def _windows(self, epoch: int, step: int) -> Iterator[np.ndarray]:
        """Yield the epoch's batches from `step` on."""
        order, balancer, steps = self._order, self._balancer, self._steps
        if order.epoch is not None and balancer.schedule.pool == 1:
            # Each epoch is a shuffle by itself, and its last batch is filled from its own start.
            state, rest = order.at_epoch(epoch), order.size % len(self._is_own)
            whole = min(steps, order.size // len(self._is_own))
            yield from balancer.windows(order, state, range(whole), step)
            if max(whole, step) < steps:
                last = order.draw(order.skip(state, 0, whole), whole, steps).samples
                last[0, rest:] = order.draw(state, 0, 1).samples[0, : last.size - rest]
                yield last
            return
        # Otherwise an epoch goes on where the one before has ended.
        if self._reached[0] > epoch:
            self._reached = 0, order.begin(OrderState())
        for number in range(self._reached[0], epoch + 1):
            span = range(number * steps, (number + 1) * steps)
            own = order if order.order.is_curriculum else replace(order, steps=span.stop)
            first = span.start + step if number == epoch else span.stop
            state = yield from balancer.windows(own, self._reached[1], span, first)
            self._reached = number + 1, state


class MegatronBatchSampler(torch.utils.data.Sampler[list[int]]):
    """In place of `MegatronPretrainingSampler`: its sequence of samples, balanced or as `order`.

    Megatron's datasets are shuffled and blended already, so samples move within a window only.
    It resumes from `consumed_samples` alone. Megatron builds its validation and test loaders with
    the same call, so a dataset of one of those splits keeps Megatron's order.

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
        **schedule: `window`, `decay` or `lane_tokens`, as in the config's `schedule:` section.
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
        tokens_fn: TokensFn | None = None,
        **schedule: Any,
    ) -> None:
        where, ranks = "MegatronBatchSampler", data_parallel_size
        split = getattr(dataset, "split", None) or getattr(dataset, "index_split", None)
        if getattr(split, "name", None) in ("valid", "test"):
            order, global_batch_size = np.arange(len(dataset)), micro_batch_size * ranks
        _micro_batch_size(where, global_batch_size, micro_batch_size, data_parallel_rank, ranks)
        self._order = None if order is None else _checked(order, len(dataset), where)
        self.total_samples = len(dataset if self._order is None else self._order)
        if not 0 <= consumed_samples < self.total_samples:
            raise D3dsError(
                f"{where}: no samples are left after {consumed_samples} of {self.total_samples}"
            )
        self.consumed_samples, self._batch_size = consumed_samples, global_batch_size
        self._split, self._rank = (ranks, micro_batch_size), data_parallel_rank
        if self._order is None:
            if "pool" in schedule:
                raise D3dsError(
                    f"{where}: pool: Megatron's dataset holds no more than the run needs"
                )
            # Ranks take micro-batches in turn from `consumed_samples` on, which a batch that ramps
            # up may leave in the middle of a step.
            turns = (np.arange(global_batch_size) - consumed_samples) // micro_batch_size
            is_own = turns % ranks == data_parallel_rank
            self._balancer = _Balancer(dataset, is_own, seed, tokens_fn, schedule, where)

    def __len__(self) -> int:
        """Count samples and not micro-batches, as Megatron does."""
        return self.total_samples

    def __iter__(self) -> Iterator[list[int]]:
        per_pass, left = int(np.prod(self._split)), np.empty(0, np.int64)
        for ids in self._sequence():
            ids = np.concatenate([left, ids])
            whole, left = np.split(ids, [len(ids) - len(ids) % per_pass])
            yield from whole.reshape(-1, *self._split)[:, self._rank].tolist()

    def _sequence(self) -> Iterator[np.ndarray]:
        """Yield the ids from `consumed_samples` on, in pieces."""
        consumed, total, size = self.consumed_samples, self.total_samples, self._batch_size
        if self._order is not None:
            for start in range(consumed, total, _IDS_PER_READ):
                yield self._order[start : start + _IDS_PER_READ]
            return
        steps, (first, skipped) = total // size, divmod(consumed, size)
        order = FixedOrder(
            lambda start, stop: np.arange(start * size, stop * size).reshape(-1, size),
            Segments([(0, size)]),
        )
        for batches in self._balancer.windows(order, OrderState(), range(steps), first):
            yield batches.ravel()[skipped:]
            skipped = 0
        yield np.arange(max(steps * size, consumed), total)


class _Balancer:
    """Runs the planner over an order from any step, with no state but that step.

    `is_own` marks this rank's columns of a batch. The others may be left as they were drawn.
    """

    def __init__(
        self,
        dataset: Any,
        is_own: np.ndarray,
        seed: int,
        tokens_fn: TokensFn | None,
        keywords: dict[str, Any],
        where: str,
    ) -> None:
        for key in keywords.keys() - _KEYWORDS:
            hint = misplaced_key_hint(key, list(_KEYWORDS))
            raise D3dsError(f"{where}: {key}: unknown keyword for a sampler; {hint}")
        settings = ScheduleConfig.parse(keywords | {"policy": "balance"}, f"{where}: ")
        self.schedule, self._is_own = Schedule(settings, f"{where}: "), is_own
        self._seed, self._tokens = seed, TokenReader(SharedDataset(dataset), tokens_fn)
        self._tokens.check(np.linspace(0, len(dataset) - 1, TRIAL_SAMPLES).astype(int), Team())

    def windows(
        self, order: Order, state: OrderState, steps: range, start: int
    ) -> Generator[np.ndarray, None, OrderState]:
        """Yield the batches of `steps` from `start` on. Take and return the state at their ends."""
        schedule, index, first = self.schedule, steps.start, steps.start
        team = Team()
        # A pool follows from all that was trained before, in every lane.
        if schedule.pool == 1:
            while first < steps.stop and first + schedule.length_at(first) <= start:
                index, first = index + 1, first + schedule.length_at(first)
            first = steps.stop if start >= steps.stop else first
            state, team = order.skip(state, steps.start, first), Team(plans_lane=self._is_own_lane)
        planner = Planner(
            order, PolicyRunner(schedule, self._tokens, team=team, shortest=1), self._seed
        )
        planner.start(state, Position(first, "", PlannedWindow(index - 1, first)))
        for batches in planner.windows(steps.stop):
            yield batches[max(start - first, 0) :]
            first += len(batches)
        return planner.order_state()

    def _is_own_lane(self, number: int, lane: range) -> bool:
        return bool(self._is_own[lane.start : lane.stop].any())


def _micro_batch_size(where: str, batch: int, micro: int | None, rank: int, ranks: int) -> int:
    if not 0 <= rank < ranks:
        raise D3dsError(f"{where}: rank {rank} is not one of {ranks} ranks")
    return split_batch(batch, micro, ranks, where)


def _checked(order: Any, samples: int, where: str) -> np.ndarray:
    ids = np.asarray(order).reshape(-1)
    if ids.dtype.kind not in "iu" or not len(ids):
        raise D3dsError(f"{where}: order should be an array of sample ids, as from numpy.load")
    if ids.min() < 0 or ids.max() >= samples:
        raise D3dsError(
            f"{where}: order has ids from {ids.min()} to {ids.max()}, "
            f"and the dataset has {samples} samples"
        )
    return ids
