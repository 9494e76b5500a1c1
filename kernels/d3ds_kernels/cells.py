"""Sharing sequences among stretches of time, so that each stretch's sampling noise cancels.

Time is cut into `CELLS` equal cells. Sequences come in rounds of one for each cell, and swap cells
while that lowers the noise of nearby cells. Every cell gets one of every round, so none is left
with the sequences that fit nowhere.

Features are as in `balance.py`. The table holds, for each bucket, the metric times each cell's
count. A row is one SIMD vector, so one pass over a sequence scores it against all cells.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

CELLS = 32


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
    sums, scores = np.empty(CELLS, np.float32), np.empty(CELLS)
    for first in range(0, len(choices), CELLS):
        rows = choices[first : first + CELLS]
        costs[:] = 0  # of the rows that a last, short round lacks
        for row in range(len(rows)):
            # Members compete at one length, or those of large norm would win too often.
            typical_norm = 0.0
            for sequence in rows[row]:
                typical_norm += 1 / inverse_norm[sequence] / rows.shape[1]
            costs[row] = np.inf
            for sequence in rows[row]:
                start, stop = offsets[sequence], offsets[sequence + 1]
                sums[:] = 0
                for group in range(len(features)):
                    _add_rows(table[group], features[group, start:stop], sums)
                scores[:] = 0
                for cell in range(CELLS):
                    product = sums[cell] - targets[cell] * with_mean[sequence]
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
            start, stop = offsets[sequence], offsets[sequence + 1]
            for group in range(len(features)):
                for bucket in features[group, start:stop]:
                    table[group, bucket, np.uint64(cell)] += metric[group, bucket]
            targets[cell] += stop - start
            along_mean[cell] += with_mean[sequence]
            excesses[cell] += excess[sequence]
    return kept, cells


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
