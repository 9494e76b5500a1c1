"""The figures that a report is drawn from, against brute force and planted answers."""

from itertools import combinations, permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from d3ds.policies import d3, diagnostics
from d3ds.report.influence import domain_edges
from d3ds.report.losses import thinned
from d3ds.report.windows import Ordered, read_windows
from d3ds.run.timeline import append_event, read_timeline
from d3ds.window import Window
from tests.support.runs import metrics_of, samples_of, train_on_rank, write_config


def antisymmetric(size, seed):
    noise = np.random.default_rng(seed).normal(size=(size, size))
    return noise - noise.T


@given(st.integers(3, 9), st.integers(0, 100))
def test_the_diagnostics_are_their_definitions(size, seed):
    matrix, order = antisymmetric(size, seed), np.random.default_rng(seed).permutation(size)
    triples = list(combinations(range(size), 3))
    cycles = sum(
        any(min(matrix[a, b], matrix[b, c], matrix[c, a]) > 0 for a, b, c in permutations(triple))
        for triple in triples
    )
    differences = (np.eye(size)[:, None] - np.eye(size)).reshape(-1, size)
    rest = matrix.ravel() - differences @ np.linalg.lstsq(differences, matrix.ravel())[0]
    costs = [sum(max(matrix[b, a], 0) for a, b in combinations(o, 2)) for o in (order, range(size))]
    found = diagnostics.diagnose(matrix, order)
    assert found["cyclic_triples"] == pytest.approx(cycles / len(triples))
    assert found["sort_share"] == pytest.approx(1 - rest @ rest / np.square(matrix).sum())
    if costs[1]:
        assert found["violation_removed"] == pytest.approx(1 - costs[0] / costs[1])


@pytest.mark.parametrize(("signal", "low", "high"), [(0, -0.3, 0.3), (1, 0.9, 1)])
def test_two_halves_of_a_sketch_agree_only_on_a_signal(signal, low, high):
    generator = np.random.default_rng(0)
    moment, noise = generator.normal(size=400), generator.normal(size=(100, 400))
    squares = signal * generator.random((100, 1)) * moment + noise
    measured = {"gradient_squared": squares, "second_moment": moment}
    plan = d3.D3(estimator="adam").plan(Window(np.empty((100, 0)), measured, step_size=1))
    assert low < plan.findings["agreement"] < high


def windows_of(between, noise, alike=False):
    for seed in range(40):
        shares = np.random.default_rng(seed).dirichlet([1, 1, 1], 1 if alike else 20)
        shares = np.broadcast_to(shares, (20, 3))
        matrix = shares @ between @ shares.T + noise * antisymmetric(20, 100 + seed)
        yield Ordered("", seed, 0, matrix, np.arange(20), {}, shares)


def test_the_domain_graph_finds_a_planted_cycle_and_doubts_noise():
    cycle = np.array([[0, 1, -1], [-1, 0, 1], [1, -1, 0]])
    edges = domain_edges(list(windows_of(cycle, 0.3)))
    assert {(e.first, e.then) for e in edges if e.is_steady} == {(0, 1), (1, 2), (2, 0)}
    assert [edge.is_steady for edge in domain_edges(list(windows_of(0 * cycle, 1)))] == [False] * 3
    assert not domain_edges(list(windows_of(cycle, 0.3, alike=True)))


@pytest.mark.parametrize("shadow", [False, True])
def test_domains_and_losses_by_source_follow_the_ledger(ranks, tmp_path, shadow):
    """Each batch is of one source, so its loss is that source's; ids under 17 are letters."""
    schedule = {"window": 5, "estimator": "fisher", "shadow": shadow}
    config = write_config(tmp_path, data={"unmixed_batches": True}, schedule=schedule)
    run = tmp_path / "run"
    ranks[1].run(train_on_rank, config, "deepspeed=zero0")
    is_digits = np.array(samples_of(run))[:, 0] >= 17
    line = metrics_of(run)[9]
    assert line["train"] == {["letters", "digits"][int(is_digits[9])]: pytest.approx(line["loss"])}
    windows = read_windows(run, read_timeline(run))
    assert windows.domains == ["letters", "digits"]
    assert np.concatenate([shares[:, 1] for _, shares in windows.along]).tolist() == list(is_digits)
    first = windows.ordered[0]
    assert (first.order != np.arange(5)).any()
    assert (first.shares if shadow else first.shares[first.order])[:, 1].tolist() == [
        *is_digits[:5]
    ]


def test_steps_that_a_restart_repeats_leave_the_clock(tmp_path):
    append_event(tmp_path, "start", step=0)
    for step in (10, 20, 30):
        append_event(tmp_path, "clock", step=step, train_seconds=step, schedule_seconds=1)
    append_event(tmp_path, "start", step=10)
    append_event(tmp_path, "clock", step=20, train_seconds=25, schedule_seconds=2)
    assert read_timeline(tmp_path).clock == [(10, 10, 1), (20, 25, 2)]


@given(st.integers(1, 50), st.integers(1, 20))
def test_thinning_keeps_a_line_straight(count, most):
    points = thinned(np.column_stack([np.arange(count), 3 * np.arange(count) + 1]), most)
    assert len(points) == min(count, most)
    np.testing.assert_allclose(points[:, 1], 3 * points[:, 0] + 1)
