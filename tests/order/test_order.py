import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from d3ds.order.base import count_windows, window_end
from d3ds.order.mixture import Mixture, MixtureComponent
from d3ds.order.shuffle import Shuffle, UnmixedShuffle


@given(st.integers(1, 300), st.integers(1, 9), st.integers(0, 99), st.integers(0, 20))
def test_a_shuffle_has_each_sample_once_per_epoch_from_any_step(size, batch, seed, start):
    shuffle = Shuffle(size, batch, seed)
    batches = shuffle.batches(0, 20 + 2 * size)
    assert sorted(batches.flat[:size]) == sorted(batches.flat[size : 2 * size]) == [*range(size)]
    assert (shuffle.batches(start, start + 2) == batches[start : start + 2]).all()


def test_every_sample_is_as_likely_in_every_place():
    places = Shuffle(10, 10, seed=0).batches(0, 2000)
    counts = np.array([np.bincount(column) for column in places.T])
    assert ((counts - 200) ** 2 / 200).sum() < 130  # chi-squared, 81 degrees of freedom


def test_a_trillion_samples_need_no_table():
    batch = Shuffle(10**12, 1000, seed=0).batches(10**8, 10**8 + 1)
    assert len(np.unique(batch)) == 1000
    assert batch.mean() == pytest.approx(5e11, rel=0.1)


def test_orders_never_change_between_releases():
    assert Shuffle(1000, 4, seed=7).batches(3, 4).tolist() == [[897, 208, 557, 383]]
    mixture = Mixture(
        [MixtureComponent("a", 0, 50, 3), MixtureComponent("b", 50, 50, 1)], 4, seed=7
    )
    assert mixture.batches(3, 4).tolist() == [[2, 5, 17, 99]]


@given(st.integers(8, 90), st.integers(1, 8), st.integers(1, 7), st.integers(1, 60))
def test_no_window_of_several_batches_crosses_an_epoch(size, batch, length, steps):
    start = windows = 0
    while start < steps:
        end = min(window_end(start, length, batch, size), steps)
        assert 1 <= end - start <= length
        assert end - start == 1 or start * batch // size == (end * batch - 1) // size
        start, windows = end, windows + 1
    assert count_windows(0, steps, length, batch, size) == windows


@given(st.lists(st.floats(0.01, 10), min_size=1, max_size=7), st.integers(1, 9))
def test_a_mixture_keeps_its_shares_and_exhausts_each_stream_before_repeating(weights, batch):
    streams = [MixtureComponent(str(n), 100 * n, 11, weight) for n, weight in enumerate(weights)]
    mixture = Mixture(streams, batch, seed=0)
    batches = mixture.batches(0, 50)
    assert (mixture.batches(17, 20) == batches[17:20]).all()
    for n, weight in enumerate(weights):
        running = (batches // 100 == n).sum(axis=1).cumsum()
        assert abs(running - np.arange(1, 51) * batch * weight / sum(weights)).max() < 2
        uses = np.bincount(batches[batches // 100 == n] % 100, minlength=11)
        assert uses.max() - uses.min() <= 1


def test_weights_by_size_make_exact_epochs():
    mixture = Mixture(
        [
            MixtureComponent("a", 0, 7, 7),
            MixtureComponent("b", 7, 12, 12),
            MixtureComponent("c", 19, 5, 5),
        ],
        4,
        0,
    )
    assert mixture.epoch == 24
    assert sorted(mixture.batches(6, 12).flat) == list(range(24))


def test_blending_falls_linearly_to_the_replay_share():
    streams = [
        MixtureComponent("new", 0, 999, 1),
        MixtureComponent("old", 1000, 999, 0, earlier_weight=1),
    ]
    batches = Mixture(streams, 100, seed=0, replay=0.2, blend_steps=4).batches(0, 6)
    assert (batches >= 1000).sum(axis=1).tolist() == [90, 70, 50, 30, 20, 20]


@given(st.lists(st.integers(4, 30), min_size=1, max_size=4), st.integers(0, 9))
def test_unmixed_batches_hold_one_part_and_lose_no_sample(sizes, seed):
    source, steps = UnmixedShuffle(sizes, 4, seed), sum(size // 4 for size in sizes)
    batches = source.batches(0, 2 * steps)
    assert (batches[3:] == source.batches(min(3, 2 * steps), 2 * steps)).all()
    parts = np.searchsorted(np.cumsum(sizes), batches, side="right")
    assert (parts == parts[:, :1]).all()
    assert len(set(batches[:steps].ravel())) == 4 * steps
    assert set(batches.ravel()) == set(range(sum(sizes)))
