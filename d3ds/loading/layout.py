"""A layout assigns a step's samples to ranks and passes. It changes no gradient."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from d3ds.errors import D3dsError
from d3ds.loading.grouping import SortedPrefixes
from d3ds_kernels.partition import fill_padded, fill_unpadded, join_neighbours

Passes = list[list[np.ndarray]]
"""Indices into the batch, for each pass and each rank."""

_GROUP_COSTS = (1.6, 1.1, 0.55, 0.3)  # the bounds on a group that are tried, in even micro-batches


class Work(NamedTuple):
    """The work of one or more steps, summed over all ranks."""

    tokens: int = 0
    positions: int = 0
    """The number of tokens, including padding."""
    cost: float = 0
    cost_of_slowest: float = 0
    """The cost if every rank had the costliest micro-batch of its pass, for which it waits."""
    shared: int = 0
    """The least number of tokens that were not computed, since a pass had them twice."""

    def plus(self, other: "Work") -> "Work":
        return Work._make(a + b for a, b in zip(self, other, strict=True))

    def ratios(self) -> dict[str, float]:
        """Return two overheads, and the share of tokens computed. Time goes by their product."""
        padding, waiting = self.positions / self.tokens, self.cost_of_slowest / self.cost
        ratios = {"padding": padding, "waiting": waiting}
        ratios |= {"computed": 1 - self.shared / self.tokens} if self.shared else {}
        return {name: round(ratio, 4) for name, ratio in ratios.items()}


def sequential_passes(
    size: int, ranks: int, micro_batch_size: int, must_be_even: bool = False
) -> Passes:
    """Cut the batch in its given order. With `must_be_even`, all micro-batches have one size."""
    micro = micro_batch_size
    if must_be_even:
        micro = max(n for n in range(1, min(micro, -(-size // ranks)) + 1) if size % n == 0)
    passes = np.split(np.arange(size), range(micro * ranks, size, micro * ranks))
    cuts = range(micro, micro * ranks, micro)
    return [np.split(p, cuts) if must_be_even else np.array_split(p, ranks) for p in passes]


@dataclass(frozen=True)
class Layout:
    """Distributes a step's samples by cost, so that the ranks of each pass finish together.

    A sequence of L tokens costs 6 * width * L + L^2: its matrix products, and its attention.
    """

    mode: Literal["unpadded", "grouped", "fixed"]
    """`unpadded` joins a micro-batch's samples in one row, and `grouped` pads each to the longest.
    `fixed` cuts the batch in its given order."""
    width: int = 4096
    """The model's hidden size."""
    micro_batch_tokens: int | None = None
    """The most token positions in a micro-batch. With it, the number of passes varies."""
    flash_attention: bool = False
    needs_mask: bool = False
    """Whether the model must know where padding begins, as LongRoPE must."""
    shares_prefixes: bool = False
    """Whether the model computes a pass's common prefixes once, so that they are paid once."""
    room_of_repeat: float = 1.0
    """What a token that is not computed counts toward `micro_batch_tokens`."""

    def for_run(self, is_watched: bool, has_tiled_head: bool) -> "Layout":
        """Adapt to a run. `watch` needs each sample's own activations, so nothing is shared.

        A repeat still has its copy of the keys and values, and its logits unless they are tiled.
        """
        shares, room = self.shares_prefixes and not is_watched, 1 / 8 if has_tiled_head else 1.0
        return replace(self, shares_prefixes=shares, room_of_repeat=room)

    def arrange(self, sizes: np.ndarray, ranks: int, micro_batch_size: int) -> Passes:
        """Deal out the samples that have these `Sizes`."""
        prefixes, bound = self._prefixes(sizes), self.micro_batch_tokens
        own = sizes[:, 2] if prefixes else 0
        tokens, costs = self._room(sizes, own), self._sample_costs(sizes, own)
        if bound is not None and (longest := sizes[:, 0].max()) > bound:
            raise D3dsError(
                f"micro_batch_tokens is {bound}, and a sample has {longest} tokens; raise it"
            )
        if prefixes is None and self._is_even(sizes):
            return sequential_passes(len(sizes), ranks, micro_batch_size)
        passes = -(-len(sizes) // (ranks * micro_batch_size))
        # Padded micro-batches never take more memory than those of `fixed` could.
        rows = len(sizes) if self.mode == "unpadded" else micro_batch_size
        bins = self._fill(costs, tokens, ranks, passes, bound or rows * int(tokens.max()))
        if prefixes:
            most = bound or micro_batch_size * int(tokens.max())
            grouped = self._fill_with_groups(prefixes, costs, tokens, ranks, passes, most)
            ways = [bins, *grouped]
            times = [self._work(sizes, way, ranks, prefixes).cost_of_slowest for way in ways]
            bins = ways[np.argmin(times)]
        ends = np.cumsum(np.bincount(bins, minlength=(bins.max() // ranks + 1) * ranks)).tolist()
        indices = np.lexsort([-costs, bins])
        parts = [indices[start:end] for start, end in zip([0, *ends], ends, strict=False)]
        return [parts[first : first + ranks] for first in range(0, len(parts), ranks)]

    def _fill(
        self, costs: np.ndarray, tokens: np.ndarray, ranks: int, passes: int, most: int
    ) -> np.ndarray:
        """Return each item's bin. With `micro_batch_tokens`, there are as few passes as fit."""
        order, bins = np.argsort(-costs, kind="stable"), np.empty(len(costs), np.int64)
        fill = fill_unpadded if self.mode == "unpadded" else fill_padded
        given = (costs[order], tokens[order], ranks)
        if self.micro_batch_tokens:
            passes = -(-int(tokens.sum()) // (ranks * most))
        bins[order] = fill(*given, passes, most)
        if self.micro_batch_tokens and bins.max() // ranks >= passes:
            # Or the last pass would hold only a few leftovers.
            bins[order] = fill(*given, int(bins.max()) // ranks + 1, most)
        return bins

    def _fill_with_groups(
        self,
        prefixes: SortedPrefixes,
        costs: np.ndarray,
        tokens: np.ndarray,
        ranks: int,
        passes: int,
        most: int,
    ) -> Iterator[np.ndarray]:
        """Yield ways to fill the bins with groups of samples, joined by longest prefix first.

        Large groups repeat the least, and small ones are the easiest to spread evenly.
        """
        order, common = prefixes.order, prefixes.common
        links = np.argsort(-common, kind="stable")[: np.count_nonzero(common)]
        sizes = np.column_stack([costs, tokens])[order]
        saved_room = np.floor(common * (1 - self.room_of_repeat))
        savings = np.column_stack([self.costs(common, common**2) * (common > 0), saved_room])
        least_cost, least_room = sizes.sum(axis=0) - savings.sum(axis=0)
        if self.micro_batch_tokens:
            passes = math.ceil(least_room / (ranks * most))
        # A micro-batch that is cut from a larger group pays for the prefix again.
        even = least_cost / (passes * ranks) + savings[:, 0].sum() / len(costs)
        for share in _GROUP_COSTS if len(links) else ():
            limits, bins = np.array([share * even, most]), np.empty(len(costs), np.int64)
            groups, totals = join_neighbours(sizes, links, savings, limits, passes * ranks)
            filled = self._fill(totals[:, 0], totals[:, 1].astype(np.int64), ranks, passes, most)
            bins[order] = filled[groups]
            if self.micro_batch_tokens or bins.max() // ranks < passes:
                yield bins

    def is_sequential(self, sizes: np.ndarray) -> bool:
        """Samples that are all alike and share nothing, as in pre-training, need no layout."""
        return self._is_even(sizes) and self._prefixes(sizes) is None

    def _is_even(self, sizes: np.ndarray) -> bool:
        is_even = (sizes[:, :2] == (sizes[0, 0], sizes[0, 0] ** 2)).all()
        return self.mode == "fixed" or bool(is_even and self.micro_batch_tokens is None)

    def _prefixes(self, sizes: np.ndarray) -> SortedPrefixes | None:
        """Return the step's prefixes, if any is shared."""
        if not self.shares_prefixes or sizes.shape[1] == 2:
            return None
        prefixes = SortedPrefixes(sizes[:, 2:])
        return prefixes if prefixes.common.any() or sizes[:, 2].any() else None

    def work(self, sizes: np.ndarray, passes: Passes) -> Work:
        parts, bins = [part for each in passes for part in each], np.empty(len(sizes), np.int64)
        bins[np.concatenate(parts)] = np.repeat(np.arange(len(parts)), list(map(len, parts)))
        return self._work(sizes, bins, len(passes[0]), self._prefixes(sizes))

    def _work(
        self, sizes: np.ndarray, bins: np.ndarray, ranks: int, prefixes: SortedPrefixes | None
    ) -> Work:
        tokens, count = sizes[:, 0], (bins.max() // ranks + 1) * ranks
        positions, repeated = tokens, prefixes.repeated(bins) if prefixes else 0
        if self.mode == "unpadded":
            costs = self._sample_costs(sizes, repeated)
        else:
            longest = np.zeros(count, np.int64)
            np.maximum.at(longest, bins, tokens)
            positions = longest[bins]
            costs = self.costs(positions, positions**2)
        costs = np.bincount(bins, costs, count).reshape(-1, ranks)
        totals = float(costs.sum()), float(costs.max(axis=1).sum() * ranks)
        return Work(int(tokens.sum()), int(positions.sum()), *totals, int(np.sum(repeated)))

    def room(self, sizes: np.ndarray) -> int:
        """Count the samples of one unpadded pass as `micro_batch_tokens` does."""
        prefixes = self._prefixes(sizes)
        repeated = prefixes.repeated(np.zeros(len(sizes), np.int64)) if prefixes else 0
        return int(self._room(sizes, repeated).sum())

    def _room(self, sizes: np.ndarray, repeated: np.ndarray | int) -> np.ndarray:
        return sizes[:, 0] - np.floor(repeated * (1 - self.room_of_repeat)).astype(np.int64)

    def _sample_costs(self, sizes: np.ndarray, repeated: np.ndarray | int) -> np.ndarray:
        """Price samples without their repeated tokens, which are the first of each document."""
        tokens, squares = sizes[:, 0], sizes[:, 1]
        if self.mode != "unpadded":
            return self.costs(tokens, tokens**2)
        return self.costs(tokens - repeated, squares * (1 - (repeated / tokens.clip(1)) ** 2))

    def costs(self, tokens: np.ndarray, squares: np.ndarray) -> np.ndarray:
        return 6.0 * self.width * np.maximum(tokens, 1) + squares
