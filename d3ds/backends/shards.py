"""Which elements of the unsplit model a rank holds, and which of those it owns."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from d3ds.backends.ranks import rank, world_size

Group = Any
"""A process group. None stands for all ranks."""


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's piece of a DTensor, or any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


@dataclass(frozen=True)
class Cut:
    """A rank's part of a split parameter, which is seen as a matrix of `rows` by `width`."""

    rows: int
    width: int
    columns: tuple[tuple[int, int], ...]
    """The first column and the width of each block that is held, in the order of holding."""

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        matrix = whole.view(self.rows, self.width)
        return torch.cat([matrix[:, at : at + count] for at, count in self.columns], 1).view(-1)

    def runs(self) -> tuple[np.ndarray, np.ndarray]:
        """The index in the whole and the length of each unbroken run, in the order of holding."""
        firsts, counts = np.array(self.columns, np.int64).T
        starts = np.arange(self.rows)[:, None] * self.width + firsts
        return starts.ravel(), np.tile(counts, self.rows)


@dataclass(frozen=True, eq=False)
class ParamShard:
    """Elements `start` to `stop` of a flattened parameter, as this rank holds it."""

    name: str
    """In the unsplit model."""
    parameter: torch.nn.Parameter
    start: int
    stop: int
    cut: Cut | None = None

    def __len__(self) -> int:
        return self.stop - self.start

    def of(self, held: torch.Tensor) -> torch.Tensor:
        return local(held).reshape(-1)[self.start : self.stop]

    def narrowed(self, start: int, stop: int) -> list["ParamShard"]:
        """What it has between those two indices: one shard, or none."""
        start, stop = max(start, self.start), min(stop, self.stop)
        return [replace(self, start=start, stop=stop)] if start < stop else []

    def runs(self) -> tuple[np.ndarray, np.ndarray]:
        """The index in the unsplit parameter and the length of each unbroken run, in order."""
        if self.cut is None:
            return np.array([self.start]), np.array([len(self)])
        starts, lengths = self.cut.runs()
        held_at = np.cumsum(lengths) - lengths
        first, end = np.clip([held_at, held_at + lengths], self.start, self.stop)
        return (starts + first - held_at)[first < end], (end - first)[first < end]


def whole_sizes(held: Iterable[ParamShard]) -> dict[str, int]:
    """`held` has each parameter in one shard."""
    return {s.name: len(s) if s.cut is None else s.cut.rows * s.cut.width for s in held}


def place_in(group: Group) -> tuple[int, int]:
    """This rank's number in the group, and the group's size."""
    if group is None:
        return rank(), world_size()
    return dist.get_rank(group), dist.get_world_size(group)


class Replicas:
    """Parameters that all ranks of a group hold. Each rank owns one stretch of them end to end."""

    def __init__(self, held: list[ParamShard], group: Group) -> None:
        own, size = place_in(group)
        stretch = max(1, -(-sum(map(len, held)) // size))
        self._group = group
        self._by_rank: list[list[ParamShard]] = [[] for _ in range(size)]
        before = 0
        for whole in held:
            for owner in range(before // stretch, -(-(before + len(whole)) // stretch)):
                start = owner * stretch - before
                self._by_rank[owner] += whole.narrowed(start, start + stretch)
            before += len(whole)
        self.shards = self._by_rank[own]

    def publish(self) -> None:
        """Give every rank the weights of each owner."""
        for owner, shards in enumerate(self._by_rank if len(self._by_rank) > 1 else ()):
            for shard in shards:
                dist.broadcast(shard.of(shard.parameter.data), group=self._group, group_src=owner)


class Twins:
    """Weights that several model-parallel ranks hold. The first of a group is the one that counts.

    The others may have drifted from it, as by dropout or a GPU's rounding, so each keeps its own.
    """

    def __init__(self) -> None:
        self._own: list[tuple[torch.Tensor, torch.Tensor]] | None = None

    def update(self, weights: list[tuple[torch.Tensor, Group]], as_before: bool) -> None:
        """Follow the first rank to where it has moved, or go back."""
        if as_before:
            for tensor, own in self._own or ():
                tensor.copy_(own)
            self._own = None
            return
        if self._own is None:
            self._own = [(t, t.clone()) for t, group in weights if place_in(group)[0] > 0]
        for tensor, group in weights:
            dist.broadcast(tensor, group=group, group_src=0)
