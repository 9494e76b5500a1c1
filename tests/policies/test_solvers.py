import csv
import json
from itertools import combinations, permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from d3ds.data.readers.matrix import read_matrix
from d3ds.policies.solvers import SOLVERS, cost, solve
from tests.support.runs import cli


def tournament(size, seed):
    values = np.random.default_rng(seed).normal(size=(size, size))
    return values - values.T


def plain_cost(matrix, order):
    return sum(max(0, matrix[i][j]) for place, i in enumerate(order) for j in order[:place])


@given(st.integers(1, 30), st.integers(0, 1000))
def test_rsr_is_never_worse_than_its_start(size, seed):
    matrix = tournament(size, seed)
    orders = {name: solve(matrix, name, seed) for name in SOLVERS}
    assert all(sorted(order) == list(range(size)) for order in orders.values())
    assert (np.diff(matrix.sum(axis=1)[orders["row_sum"]]) <= 0).all()
    assert cost(matrix, orders["rsr"]) == pytest.approx(plain_cost(matrix, orders["rsr"]))
    assert cost(matrix, orders["rsr"]) <= cost(matrix, orders["row_sum"]) + 1e-12
    assert (solve(matrix, "rsr", seed) == orders["rsr"]).all()


def test_rsr_against_brute_force():
    excess = {name: [] for name in SOLVERS}
    for seed in range(60):
        matrix = tournament(6, seed)
        best = min(plain_cost(matrix, order) for order in permutations(range(6)))
        for name in SOLVERS:
            excess[name].append(cost(matrix, solve(matrix, name)) - best)
    assert min(map(min, excess.values())) > -1e-9
    assert sum(excess["rsr"]) < sum(excess["row_sum"]) / 2
    assert max(excess["search"]) < 1e-9


@pytest.mark.parametrize("seed", range(10))
def test_no_swap_improves_what_rsr_returns(seed):
    matrix = tournament(9, seed)
    order = solve(matrix, "rsr", seed)
    for pair in combinations(range(9), 2):
        swapped = order.copy()
        swapped[[*pair]] = order[[*pair[::-1]]]
        assert plain_cost(matrix, swapped) >= plain_cost(matrix, order)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_plain_sort_is_found_and_a_tie_changes_nothing(solver):
    scores = np.random.default_rng(0).normal(size=60)
    assert solve(scores[:, None] - scores, solver).tolist() == np.argsort(-scores).tolist()
    assert solve(np.zeros((9, 9)), solver).tolist() == list(range(9))


@pytest.mark.parametrize(
    ("solver", "mean_share"), [("rsr", 0.97), pytest.param("search", 1, marks=pytest.mark.slow)]
)
def test_lolibs_optima(shared_data, solver, mean_share):
    with (shared_data / "lolib" / "optima.tsv").open() as file:
        optima = {
            row["instance"]: int(row["optimum"]) for row in csv.DictReader(file, delimiter="\t")
        }
    shares = []
    for name, optimum in optima.items():
        path = shared_data / "lolib" / "IO" / name
        result, table = json.loads(cli("solve", path, "--solver", solver)), read_matrix(path)
        above = np.triu(table[np.ix_(result["order"], result["order"])], 1).sum()
        assert above + result["cost"] == table.sum() - table.trace()
        shares.append(above / optimum)
    assert max(shares) <= 1
    assert np.mean(shares) >= mean_share
