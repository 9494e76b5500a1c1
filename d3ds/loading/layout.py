"""A layout assigns a step's samples to ranks and passes. It changes no gradient."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from d3ds.errors import D3dsError
from d3ds_kernels.partition import fill_padded, fill_unpadded

Passes = list[list[np.ndarray]]
"""Indices into the batch, for each pass and each rank."""


class Work(NamedTuple):
    """The work of one or more steps, summed over all ranks."""

    tokens: int = 0
    positions: int = 0
    """The number of tokens, including padding."""
    cost: float = 0
    cost_of_slowest: float = 0
    """The cost if every rank had the costliest micro-batch of its pass, for which it waits."""

    def plus(self, other: "Work") -> "Work":
        return Work._make(a + b for a, b in zip(self, other, strict=True))

    def ratios(self) -> dict[str, float]:
        """Return the overheads, which are 1 at best. A step's time grows with their product."""
        padding, waiting = self.positions / self.tokens, self.cost_of_slowest / self.cost
        return {"padding": round(padding, 4), "waiting": round(waiting, 4)}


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

    def arrange(self, sizes: np.ndarray, ranks: int, micro_batch_size: int) -> Passes:
        """`sizes` [n, 2] has each sample's tokens, and the sum of its documents' squared tokens."""
        tokens, bound = sizes[:, 0], self.micro_batch_tokens
        if bound is not None and tokens.max() > bound:
            raise D3dsError(
                f"micro_batch_tokens is {bound}, and a sample has {tokens.max()} tokens; raise it"
            )
        if self.is_sequential(sizes):
            return sequential_passes(len(sizes), ranks, micro_batch_size)
        is_unpadded = self.mode == "unpadded"
        costs = self.costs(tokens, sizes[:, 1] if is_unpadded else tokens**2)
        order = np.argsort(-costs, kind="stable")
        fill = fill_unpadded if is_unpadded else fill_padded
        given = (costs[order], tokens[order], ranks)
        if bound is None:
            passes = -(-len(sizes) // (ranks * micro_batch_size))
            # Padded micro-batches never take more memory than those of `fixed` could.
            rows = len(sizes) if is_unpadded else micro_batch_size
            bins = fill(*given, passes, rows * int(tokens.max()))
        else:
            passes = -(-int(tokens.sum()) // (ranks * bound))
            bins = fill(*given, passes, bound)
            if bins.max() // ranks >= passes:  # or the last pass would hold only a few leftovers
                bins = fill(*given, int(bins.max()) // ranks + 1, bound)
        ends = np.cumsum(np.bincount(bins, minlength=(bins.max() // ranks + 1) * ranks)).tolist()
        indices = order[np.argsort(bins, kind="stable")]
        parts = [indices[start:end] for start, end in zip([0, *ends], ends, strict=False)]
        return [parts[first : first + ranks] for first in range(0, len(parts), ranks)]

    def is_sequential(self, sizes: np.ndarray) -> bool:
        """Samples that are all alike, as in pre-training, need no layout."""
        is_even = (sizes == (sizes[0, 0], sizes[0, 0] ** 2)).all()
        return self.mode == "fixed" or bool(is_even and self.micro_batch_tokens is None)

    def work(self, sizes: np.ndarray, passes: Passes) -> Work:
        indices = np.concatenate([part for parts in passes for part in parts])
        counts = np.array([[len(part) for part in parts] for parts in passes])
        bins, (tokens, squares) = (
            np.repeat(np.arange(counts.size), counts.ravel()),
            sizes[indices].T,
        )
        positions = tokens
        if self.mode != "unpadded":
            longest = np.zeros(counts.size, np.int64)
            np.maximum.at(longest, bins, tokens)
            positions, squares = longest[bins], longest[bins] ** 2
        costs = np.bincount(bins, self.costs(positions, squares), counts.size).reshape(counts.shape)
        slowest = float(costs.max(axis=1).sum() * counts.shape[1])
        return Work(int(tokens.sum()), int(positions.sum()), float(costs.sum()), slowest)

    def costs(self, tokens: np.ndarray, squares: np.ndarray) -> np.ndarray:
        return 6.0 * self.width * np.maximum(tokens, 1) + squares
