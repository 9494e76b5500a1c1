import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from d3ds.order.mixture import Mixture
from d3ds.order.segments import replay_shares
from d3ds.order.shuffle import shuffled_batches
from d3ds.order.source import Source
from d3ds.order.state import OrderState
from tests.support.orders import batches, mixture, windows

SIZES = st.lists(st.integers(1, 60), min_size=1, max_size=3)


def skipped_to(order, step):
    return order.skip(order.begin(OrderState()), 0, step)


@given(SIZES, st.integers(1, 9), st.integers(0, 99))
def test_a_shuffle_has_each_sample_once_per_epoch_whatever_the_windows(sizes, batch, seed):
    order, size = mixture(sizes, batch, seed=seed), sum(sizes)
    steps = -(-2 * size // batch)
    drawn = batches(order, steps)
    assert sorted(drawn.flat[:size]) == sorted(drawn.flat[size : 2 * size]) == [*range(size)]
    assert (batches(order, steps, length=50) == drawn).all()


@given(st.integers(1, 90), st.integers(1, 9), st.integers(0, 99))
def test_a_lone_source_is_a_plain_shuffle(size, batch, seed):
    expected = shuffled_batches(size, batch, 20, seed)
    assert (batches(mixture([size], batch, seed=seed), 20) == expected).all()


@pytest.mark.parametrize("sizes", [[10], [3, 7]])
def test_every_sample_is_as_likely_in_every_place(sizes):
    places = batches(mixture(sizes, 10), 2000)
    counts = np.array([np.bincount(column) for column in places.T])
    assert ((counts - 200) ** 2 / 200).sum() < 130  # chi-squared, 81 degrees of freedom


def test_a_trillion_samples_need_no_table():
    order = mixture([10**12], 1000)
    batch = order.draw(skipped_to(order, 10**8), 10**8, 10**8 + 1).samples
    assert len(np.unique(batch)) == 1000
    assert batch.mean() == pytest.approx(5e11, rel=0.1)


def test_a_lone_sources_order_never_changes_between_releases():
    assert batches(mixture([1000], 4, seed=7), 4)[3].tolist() == [897, 208, 557, 383]


@given(st.integers(8, 90), st.integers(1, 8), st.integers(1, 7), st.integers(1, 60))
def test_no_window_of_several_batches_crosses_an_epoch(size, batch, length, steps):
    order, start = mixture([size], batch), 0
    found, _ = windows(order, steps, length)
    for end in np.cumsum(list(map(len, found))):
        assert 1 <= end - start <= length
        assert end - start == 1 or start * batch // size == (end * batch - 1) // size
        start = end
    assert order.count_windows(0, steps, length) == len(found)


@given(st.lists(st.floats(0.01, 10), min_size=1, max_size=7), st.integers(1, 9))
def test_a_mixture_keeps_its_shares_and_exhausts_each_source_before_repeating(weights, batch):
    order = mixture([11] * len(weights), batch, weights=weights)
    drawn = batches(order, 50)
    assert (order.draw(skipped_to(order, 17), 17, 20).samples == drawn[17:20]).all()
    for n, weight in enumerate(weights):
        running = (drawn // 11 == n).sum(axis=1).cumsum()
        assert abs(running - np.arange(1, 51) * batch * weight / sum(weights)).max() < 2
        assert np.ptp(np.bincount(drawn[drawn // 11 == n] % 11, minlength=11)) <= 1


def test_weights_by_size_make_exact_epochs():
    drawn = batches(mixture([7, 12, 5], 4, weights=[7, 12, 5]), 12)
    assert sorted(drawn[6:].flat) == list(range(24))


def test_blending_falls_linearly_to_the_replay_share():
    old = Source("old", "old", 1000, is_listed=False, replay_weight=1)
    order = Mixture([Source("new", "new", 1000), old], [(0, 100)], replay=replay_shares(0.2, 4))
    assert (batches(order, 6) >= 1000).sum(axis=1).tolist() == [90, 70, 50, 30, 20, 20]


@given(st.lists(st.integers(4, 30), min_size=1, max_size=4), st.integers(0, 9))
def test_unmixed_batches_hold_one_source_and_lose_no_sample(sizes, seed):
    order, steps = mixture(sizes, 4, seed=seed, unmixed=True), sum(size // 4 for size in sizes)
    drawn = batches(order, 2 * steps)
    sources = np.searchsorted(np.cumsum(sizes), drawn, side="right")
    assert (sources == sources[:, :1]).all()
    assert len(set(drawn[:steps].ravel())) == 4 * steps
    assert set(drawn.ravel()) == set(range(sum(sizes)))
