"""The figures that a report is drawn from, against brute force and planted answers."""

from itertools import combinations, permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from d3ds.policies import d3, diagnostics
from d3ds.report import charts
from d3ds.report.changes import read_changes
from d3ds.report.charts import Mark, Series, thinned
from d3ds.report.divergence import divergence
from d3ds.report.influence import source_influence
from d3ds.report.losses import Losses, curve_of
from d3ds.report.windows import OrderedWindow, read_windows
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


def windows_of(between, noise, alike=False, count=40, batches=20):
    for seed in range(count):
        shares = np.random.default_rng(seed).dirichlet([1] * len(between), 1 if alike else batches)
        shares = np.broadcast_to(shares, (batches, len(between)))
        matrix = shares @ between @ shares.T + noise * antisymmetric(batches, 100 + seed)
        yield OrderedWindow("", seed, 0, matrix, np.arange(batches), {}, None, shares)


def test_the_influence_finds_a_planted_cycle_and_doubts_noise():
    cycle = np.array([[0, 1, -1], [-1, 0, 1], [1, -1, 0]])
    found = source_influence(list(windows_of(cycle, 0.3)))
    np.testing.assert_equal(np.where(found.is_steady, np.sign(found.between), 0), cycle)
    assert not source_influence(list(windows_of(0 * cycle, 1))).is_steady.any()
    assert source_influence(list(windows_of(cycle, 0.3, alike=True))) is None


def test_the_influence_of_more_sources_than_a_window_has_batches():
    planted = antisymmetric(20, 0)
    windows = list(windows_of(planted, 0.01, count=100, batches=8))
    found = source_influence(windows)
    design = np.concatenate([np.kron(w.fine_shares, w.fine_shares) for w in windows])
    scaled = np.concatenate([w.advantage.ravel() / w.advantage.std() for w in windows])
    fitted = np.linalg.lstsq(design, scaled)[0].reshape(20, 20)
    np.testing.assert_allclose(np.nan_to_num(found.between), fitted, atol=1e-6)
    assert found.is_steady.any()
    assert (found.between * planted)[found.is_steady].min() > 0


@pytest.mark.parametrize("shadow", [False, True])
def test_sources_and_losses_by_source_follow_the_ledger(ranks, tmp_path, shadow):
    """Each batch is of one source, so its loss is that source's; ids under 17 are letters."""
    schedule = {"window": 5, "estimator": "fisher", "shadow": shadow}
    config = write_config(tmp_path, data={"unmixed_batches": True}, schedule=schedule)
    run = tmp_path / "run"
    ranks[1].run(train_on_rank, config, "deepspeed=zero0")
    is_digits = np.array(samples_of(run))[:, 0] >= 17
    for line, own in zip(metrics_of(run), is_digits.tolist(), strict=True):
        assert line["train"] == {["letters", "digits"][own]: pytest.approx(line["loss"])}
    windows = read_windows(run, read_timeline(run))
    assert windows.sources == ["letters", "digits"]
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


@given(st.integers(1, 300), st.integers(1, 40), st.integers(0, 100))
def test_joined_steps_keep_their_mean_and_their_peak(count, most, seed):
    generator = np.random.default_rng(seed)
    values, spike = generator.integers(1, 9, count) * 1.0, int(generator.integers(count)) + 1
    later = Series("later", "ink", curve_of(values[count // 2 :], count // 2))
    series = [Series("all", "ink", curve_of(values), has_peaks=True), later]
    chart = charts.lines(series, [Mark(spike, "spike", "", "")], most_rows=most)
    rows, drawn = (
        list(zip(chart["first"], chart.get("last", chart["first"]), strict=True)),
        chart["series"],
    )
    assert [step for first, last in rows for step in range(first, last + 1)] == [
        *range(1, count + 1)
    ]
    assert len(rows) <= most + 42
    assert (spike, spike) in rows
    for row, (first, last) in enumerate(rows):
        own = values[first - 1 : last]
        assert drawn[0]["mean"][row] == pytest.approx(own.mean(), rel=1e-4)
        assert (drawn[1]["mean"][row] is None) == (last <= count // 2)
        if "last" in chart:
            peaks = [drawn[0][name][row] for name in ("low", "high", "at")]
            assert peaks == [own.min(), own.max(), first + own.argmax()]


def noisy(*stretches, noise=0.03, seed=0):
    """Each stretch goes from one loss to another, in some steps."""
    means = np.concatenate([np.linspace(*stretch) for stretch in stretches])
    return Losses(
        {None: curve_of(means * np.random.default_rng(seed).lognormal(0, noise, len(means)))}
    )


@given(st.integers(0, 1000), st.integers(1, 3000), st.sampled_from([0.01, 0.1, 0.3]))
def test_a_level_loss_has_not_diverged_however_noisy(seed, steps, noise):
    assert divergence(noisy((2, 2, steps), noise=noise, seed=seed), []) is None


def test_a_loss_that_rose_and_stayed_up_has_diverged():
    fall = (5, 2, 200)
    assert "near step 19" in divergence(noisy(fall, (6, 3.5, 50)), [])
    assert "near step 1," in divergence(noisy((5, 5, 1), (40, 30, 30)), [])
    assert divergence(noisy(fall, (6, 6, 50), (6, 6, 50)), [250])  # and on into the next stage
    assert divergence(noisy(fall, (6, 2, 50), (2, 2, 20)), []) is None  # it recovered
    assert divergence(noisy(fall, (6, 6, 5)), []) is None  # so far it is a spike
    harder = noisy(fall, (4, 3.5, 50))
    assert divergence(harder, [200]) is None
    harder.valid[None] = np.array([(0, 5), (200, 3.1), (250, 3.0)])
    assert divergence(harder, []) is None


def test_only_the_changes_that_last_are_told(tmp_path):
    def start(step, lr, ranks=2):
        append_event(tmp_path, "start", step=step, ranks=ranks, device="H100", config={"lr": lr})

    start(0, 0.1)
    start(10, 0.1)
    start(30, 0.5)
    append_event(tmp_path, "rewind", step=20, folder="rewound/1")
    start(20, 0.01, ranks=4)
    append_event(tmp_path, "rewind", step=50, folder="rewound/2")
    append_event(tmp_path, "branch", step=40, parent="/runs/long")
    start(40, 0.01, ranks=4)
    marks = read_changes(tmp_path, read_timeline(tmp_path)).marks
    kinds = [(10, "restart"), (20, "rewind"), (20, "change"), (40, "branch")]
    assert [(mark.step, mark.kind) for mark in marks] == kinds
    assert marks[2].text.endswith("lr went from 0.1 to 0.01; it moved to 4 GPUs (H100).")
