"""Describes which elements of the unsplit model a rank holds, and which of those it owns."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from d3ds.backends.ranks import rank, world_size

Group = Any
"""A process group. None stands for all ranks."""


def unwrapped(name: str) -> str:
    """Remove torch's wrappers from a parameter's name, since that name keys its sketch."""
    return re.sub(r"\b(_checkpoint_wrapped_module|_fsdp_wrapped_module|_orig_mod)\.", "", name)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard of a DTensor, or any other tensor unchanged."""
    return getattr(tensor, "_local_tensor", tensor)


@dataclass(frozen=True)
class ColumnBlocks:
    """The column blocks that a rank holds of a parameter, seen as a `rows` by `width` matrix."""

    rows: int
    width: int
    columns: tuple[tuple[int, int], ...]
    """The first column and the width of each block, in the order of the local tensor."""

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        matrix = whole.view(self.rows, self.width)
        return torch.cat([matrix[:, at : at + count] for at, count in self.columns], 1).view(-1)

    def runs(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the global start and the length of each contiguous run, in local order."""
        firsts, counts = np.array(self.columns, np.int64).T
        starts = np.arange(self.rows)[:, None] * self.width + firsts
        return starts.ravel(), np.tile(counts, self.rows)


@dataclass(frozen=True, eq=False)
class ParamShard:
    """A shard is elements `start` to `stop` of this rank's flattened copy of a parameter."""

    name: str
    """The parameter's name in the unsplit model."""
    parameter: torch.nn.Parameter
    start: int
    stop: int
    cut: ColumnBlocks | None = None

    def __len__(self) -> int:
        return self.stop - self.start

    def of(self, held: torch.Tensor) -> torch.Tensor:
        return local(held).reshape(-1)[self.start : self.stop]

    def narrowed(self, start: int, stop: int) -> list["ParamShard"]:
        """Intersect the shard with a range, which gives one shard or none."""
        start, stop = max(start, self.start), min(stop, self.stop)
        return [replace(self, start=start, stop=stop)] if start < stop else []

    def runs(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the global start and the length of each contiguous run, in local order."""
        if self.cut is None:
            return np.array([self.start]), np.array([len(self)])
        starts, lengths = self.cut.runs()
        offsets = np.cumsum(lengths) - lengths
        first, end = np.clip([offsets, offsets + lengths], self.start, self.stop)
        return (starts + first - offsets)[first < end], (end - first)[first < end]


def whole_sizes(held: Iterable[ParamShard]) -> dict[str, int]:
    """Return each parameter's size in the unsplit model, given one shard for each."""
    return {s.name: len(s) if s.cut is None else s.cut.rows * s.cut.width for s in held}


def rank_and_size(group: Group) -> tuple[int, int]:
    """Return this rank's number in the group, and the group's size."""
    if group is None:
        return rank(), world_size()
    return dist.get_rank(group), dist.get_world_size(group)


class Replicas:
    """Divides replicated parameters among a group: each rank owns one contiguous range."""

    def __init__(self, held: list[ParamShard], group: Group) -> None:
        group_rank, size = rank_and_size(group)
        length = max(1, -(-sum(map(len, held)) // size))
        self._group = group
        self._by_rank: list[list[ParamShard]] = [[] for _ in range(size)]
        before = 0
        for whole in held:
            for owner in range(before // length, -(-(before + len(whole)) // length)):
                start = owner * length - before
                self._by_rank[owner] += whole.narrowed(start, start + length)
            before += len(whole)
        self.shards = self._by_rank[group_rank]

    def publish(self) -> None:
        """Broadcast each owner's weights to the group."""
        for owner, shards in enumerate(self._by_rank if len(self._by_rank) > 1 else ()):
            for shard in shards:
                dist.broadcast(shard.of(shard.parameter.data), group=self._group, group_src=owner)


class ModelParallelCopies:
    """Synchronises the weights that several model-parallel ranks hold. The first rank owns them.

    The other copies may have drifted, through dropout or rounding, so each rank restores its own.
    """

    def __init__(self) -> None:
        self._originals: list[tuple[torch.Tensor, torch.Tensor]] | None = None

    def update(self, weights: list[tuple[torch.Tensor, Group]], as_before: bool) -> None:
        """Copy the first rank's weights, or with `as_before` restore this rank's originals."""
        if as_before:
            for tensor, original in self._originals or ():
                tensor.copy_(original)
            self._originals = None
            return
        if self._originals is None:
            self._originals = [
                (t, t.clone()) for t, group in weights if rank_and_size(group)[0] > 0
            ]
        for tensor, group in weights:
            dist.broadcast(tensor, group=group, group_src=0)
