"""Sharing sequences among stretches of time, so that each stretch's sampling noise cancels.

Time is cut into `CELLS` equal cells. Sequences come in rounds of one for each cell, and swap cells
while that lowers the noise of nearby cells. Every cell gets one of every round, so none is left
with the sequences that fit nowhere.

Features are as in `balance.py`. The table holds, for each bucket, the metric times each cell's
count. A row is one SIMD vector, so one pass over a sequence scores it against all cells.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

CELLS = 32


def new_table(shape: tuple[int, ...]) -> np.ndarray:
    """Scratch for `assign_cells`. Aligned, a row lies in two cache lines and not three."""
    row_bytes = 4 * CELLS
    size = math.prod(shape) * row_bytes
    memory = np.empty(size + row_bytes, np.uint8)
    start = -memory.ctypes.data % row_bytes
    return memory[start : start + size].view(np.float32).reshape(*shape, CELLS)


@intrinsic
def _add_rows(typing: Any, table: Any, rows: Any, sums: Any) -> tuple[Any, Callable[..., None]]:
    """sums += table[rows].sum(axis=0). Numba's own loop would keep the sums in memory."""

    def generate(context: Any, build: Any, signature: Any, arguments: Any) -> None:
        table, rows, sums = (
            context.make_array(kind)(context, build, value)
            for kind, value in zip(signature.args, arguments, strict=True)
        )
        pointer = ir.VectorType(ir.FloatType(), CELLS).as_pointer()
        first_row, result = build.bitcast(table.data, pointer), build.bitcast(sums.data, pointer)
        total = cgutils.alloca_once_value(build, build.load(result, align=4))
        with cgutils.for_range(build, rows.nitems) as loop:
            number = build.zext(build.load(build.gep(rows.data, [loop.index])), ir.IntType(64))
            row = build.load(build.gep(first_row, [number]), align=4)
            build.store(build.fadd(build.load(total), row), total)
        build.store(build.load(total), result, align=4)

    return types.void(table, rows, sums), generate


@njit(cache=True, nogil=True)
def assign_cells(
    features: np.ndarray,
    offsets: np.ndarray,
    metric: np.ndarray,
    mean_square: float,
    with_mean: np.ndarray,
    inverse_norm: np.ndarray,
    excess: np.ndarray,
    choices: np.ndarray,
    nearness: np.ndarray,
    table: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """For each row of `choices`, the sequence in it that is kept, and that one's cell.

    It lowers the sum over pairs of cells of `nearness` times the product of their sums of z.
    `mean_square` is <mean, mean>, and `with_mean` each sequence's <mean, z>. `excess` is one more
    coordinate of z, for its length. `table` is scratch.
    """
    table[:] = 0
    targets, along_mean, excesses = np.zeros((3, CELLS))  # of each cell's sum
    kept, cells = np.empty(len(choices), np.int64), np.empty(len(choices), np.int64)
    costs, best = np.empty((CELLS, CELLS)), np.empty((CELLS, CELLS), np.int64)
    scores = np.empty(CELLS)
    for first in range(0, len(choices), CELLS):
        rows = choices[first : first + CELLS]
        sums = np.zeros((*rows.shape, CELLS), np.float32)
        if first:  # until then the table is all zeros
            _score(table, features, offsets, rows, sums)
        costs[:] = 0  # of the rows that a last, short round lacks
        for row in range(len(rows)):
            # Members compete at one length, or those of large norm would win too often.
            typical_norm = 0.0
            for sequence in rows[row]:
                typical_norm += 1 / inverse_norm[sequence] / rows.shape[1]
            costs[row] = np.inf
            for member, sequence in enumerate(rows[row]):
                start, stop = offsets[sequence], offsets[sequence + 1]
                scores[:] = 0
                for cell in range(CELLS):
                    product = sums[row, member, cell] - targets[cell] * with_mean[sequence]
                    product -= (stop - start) * (along_mean[cell] + targets[cell] * mean_square)
                    product += excess[sequence] * excesses[cell]
                    product *= inverse_norm[sequence] * typical_norm
                    for other in range(CELLS):
                        scores[other] += nearness[cell, other] * product
                for cell in range(CELLS):
                    if scores[cell] < costs[row, cell]:
                        costs[row, cell], best[row, cell] = scores[cell], sequence
        for row, cell in enumerate(_swapped(costs)[: len(rows)]):
            sequence = best[row, cell]
            kept[first + row], cells[first + row] = sequence, cell
            targets[cell] += offsets[sequence + 1] - offsets[sequence]
            along_mean[cell] += with_mean[sequence]
            excesses[cell] += excess[sequence]
        if first + CELLS < len(choices):  # nothing would read what the last round adds
            placed = slice(first, first + CELLS)
            _place(table, features, offsets, metric, kept[placed], cells[placed])
    return kept, cells


@njit(cache=True, nogil=True)
def _score(
    table: np.ndarray, features: np.ndarray, offsets: np.ndarray, rows: np.ndarray, sums: np.ndarray
) -> None:
    """Add to `sums` the product of each sequence's counts with each cell's.

    It takes one group at a time, so that its part of the table stays in the processor's cache.
    """
    for group in range(len(features)):
        for (row, member), sequence in np.ndenumerate(rows):
            buckets = features[group, offsets[sequence] : offsets[sequence + 1]]
            _add_rows(table[group], buckets, sums[row, member])


@njit(cache=True, nogil=True)
def _place(
    table: np.ndarray,
    features: np.ndarray,
    offsets: np.ndarray,
    metric: np.ndarray,
    sequences: np.ndarray,
    cells: np.ndarray,
) -> None:
    """Add each sequence's counts to its cell, from the group that `_score` left in the cache."""
    for group in range(len(features) - 1, -1, -1):
        for sequence, cell in zip(sequences, cells):  # noqa: B905 (Numba has no `strict`)
            for bucket in features[group, offsets[sequence] : offsets[sequence + 1]]:
                table[group, bucket, np.uint64(cell)] += metric[group, bucket]


@njit(cache=True, nogil=True)
def _swapped(costs: np.ndarray) -> np.ndarray:
    """A cell for each row, such that no swap between two rows lowers their cost."""
    cells, has_moved = np.arange(CELLS), True
    while has_moved:
        has_moved = False
        for one in range(CELLS):
            for other in range(one):
                here, there = cells[one], cells[other]
                if costs[one, there] + costs[other, here] < costs[one, here] + costs[other, there]:
                    cells[one], cells[other], has_moved = there, here, True
    return cells
