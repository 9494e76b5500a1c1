"""The solvers: RSR against the same swaps in plain Python, and `search` on known optima."""

import csv
from functools import partial
from pathlib import Path

import numpy as np

from d3ds.bench.figures import Figure, Options, figure, in_turns, seconds_of
from d3ds.data.readers.matrix import read_matrix
from d3ds.files import read_text
from d3ds.policies.solvers import SOLVERS, cost, solve, swaps_for
from d3ds_kernels.hashing import below, key_of, splitmix


def run(options: Options) -> list[Figure]:
    small, large = (_tournament(size) for size in ((8, 20) if options.quick else (60, 1000)))
    for name in SOLVERS:
        solve(small, name)
    key, swaps = np.uint64(key_of("rsr", 0)), swaps_for(len(small))
    places = [int(below(np.uint64(splitmix(key, n)), len(small))) for n in range(2 * swaps)]
    in_python = partial(_plain_rsr, small.tolist(), places)
    assert in_python() == solve(small, "rsr").tolist(), "these should be the same swaps"
    seconds = in_turns({"rsr": partial(solve, small, "rsr"), "python": in_python}, 9)
    share = seconds["rsr"] / seconds["python"]
    figures = [figure(f"rsr at L = {len(small)}: time over plain Python's", share)]
    for matrix in (small, large):
        start = cost(matrix, solve(matrix, "row_sum"))
        for name in ("rsr", "greedy_insertion", "search"):
            where, work = f"{name} at L = {len(matrix)}", partial(solve, matrix, name)
            figures.append(figure(f"{where}: seconds", in_turns({name: work}, 3)[name]))
            figures.append(figure(f"{where}: cost over row_sum's", cost(matrix, work()) / start))
    return figures + (_lolib(Path(options.lolib)) if options.lolib else [])


def _tournament(size: int) -> np.ndarray:
    values = np.random.default_rng(0).normal(size=(size, size))
    return values - values.T


def _plain_rsr(advantage: list[list[float]], places: list[int]) -> list[int]:
    """Its random numbers are drawn already, which is in its favour."""
    order = sorted(range(len(advantage)), key=lambda item: -sum(advantage[item]))
    for one, other in zip(places[::2], places[1::2], strict=True):
        left, right = min(one, other), max(one, other)
        early, late = order[left], order[right]
        change = advantage[early][late]
        for between in order[left + 1 : right]:
            change += advantage[early][between] - advantage[late][between]
        if change < 0:
            order[left], order[right] = late, early
    return order


def _lolib(folder: Path) -> list[Figure]:
    optimal, seconds = 0, []
    for row in csv.DictReader(read_text(folder / "optima.tsv").splitlines(), delimiter="\t"):
        table = read_matrix(folder / "IO" / row["instance"])
        seconds.append(seconds_of(partial(solve, table, "search")))
        above = table.sum() - table.trace() - cost(table, solve(table, "search"))
        optimal += above == int(row["optimum"])
    return [
        figure("search on LOLIB: tables solved to the optimum", optimal),
        figure("search on LOLIB: seconds for the slowest", max(seconds)),
    ]
