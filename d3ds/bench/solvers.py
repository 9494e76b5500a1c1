"""The solvers' speed and cost on random matrices, and `search` against known optima."""

import csv
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from d3ds.bench.figures import Figure, Options, figure, seconds_of
from d3ds.data.readers.matrix import read_matrix
from d3ds.files import read_text
from d3ds.policies.solvers import SOLVERS, cost, solve


def run(options: Options) -> Iterator[Figure]:
    small, large = (_tournament(size) for size in ((8, 20) if options.quick else (60, 1000)))
    for name in SOLVERS:
        solve(small, name)
    for matrix in (small, large):
        start = cost(matrix, solve(matrix, "row_sum"))
        for name in ("rsr", "greedy_insertion", "search"):
            where, work = f"{name} at L = {len(matrix)}", partial(solve, matrix, name)
            yield figure(
                f"{where}: seconds", [seconds_of(work) for _ in range(1 if options.quick else 3)]
            )
            yield figure(f"{where}: cost over row_sum's", cost(matrix, work()) / start)
    if options.lolib:
        yield from _lolib(Path(options.lolib))


def _tournament(size: int) -> np.ndarray:
    values = np.random.default_rng(0).normal(size=(size, size))
    return values - values.T


def _lolib(folder: Path) -> Iterator[Figure]:
    optimal, seconds = 0, []
    for row in csv.DictReader(read_text(folder / "optima.tsv").splitlines(), delimiter="\t"):
        table = read_matrix(folder / "IO" / row["instance"])
        seconds.append(seconds_of(partial(solve, table, "search")))
        above = table.sum() - table.trace() - cost(table, solve(table, "search"))
        optimal += above == int(row["optimum"])
    yield figure("search on LOLIB: tables solved to the optimum", optimal)
    yield figure("search on LOLIB: seconds for the slowest", max(seconds))
