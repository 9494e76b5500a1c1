"""The steered order, on made-up scores."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize

from d3ds.errors import D3dsError
from d3ds.order.state import OrderState
from d3ds.order.steering import bounded
from d3ds.store.reader import MIX_WEIGHTS
from tests.support.orders import mixture


def steered(sizes=(500, 500, 500), batch=8, steps=100, **keys):
    return mixture(sizes, batch, steps, mix={"steer": True, **keys})


def drawn(order, steps, score):
    """The batches, and each window's weights. `score()` gives the sources' mean scores."""
    batches, weights, state, start = [], [], order.begin(OrderState()), 0
    order.steering.counts[:] = 20
    while start < steps:
        order.steering.sums[:] = 20 * score()
        draw = order.draw(state, start, min(start + 60, steps))
        batches.append(draw.samples), weights.append(draw.arrays[MIX_WEIGHTS])
        state, start = order.after(draw.state, draw.samples), start + len(draw.samples)
    return np.concatenate(batches), np.array(weights)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(seed=st.integers(0, 10**6), batch=st.integers(1, 9), epochs=st.floats(1, 3))
def test_bounds_hold_and_no_sample_repeats_within_its_sources_epoch(seed, batch, epochs):
    rng = np.random.default_rng(seed)
    sizes = [int(rng.integers(5, 60)), 900, 900]
    order = steered(sizes, batch, floor={"b": 0.1}, ceiling={"c": 0.6}, max_epochs=epochs)
    bias = rng.normal(size=3)
    batches, weights = drawn(order, 100, lambda: bias + rng.normal(size=3))
    assert batches.shape == (100, batch)
    assert (weights[:, 1] >= 0.1 - 1e-9).all() and (weights[:, 2] <= 0.6 + 1e-9).all()
    np.testing.assert_allclose(weights.sum(1), 1)
    times = np.bincount(batches.ravel(), minlength=sum(sizes))
    own = np.split(times, np.cumsum(sizes)[:-1])
    assert all(np.ptp(each) <= 1 for each in own)
    assert own[0].sum() <= epochs * sizes[0] + 1e-5
    assert own[1].sum() >= 10 * batch - 2 and own[2].sum() <= 60 * batch + 1


def test_weights_go_smoothly_to_what_scores_well_and_the_rest_to_their_floors():
    batches, weights = drawn(steered(), 100, lambda: np.array([1.0, 0, -1]))
    np.testing.assert_allclose(weights[0], 1 / 3)
    np.testing.assert_allclose(weights[-1], [1 - 0.04 / 3, 0.02 / 3, 0.02 / 3])
    assert np.abs(np.diff(np.log(weights), axis=0)).max() <= 2
    assert (batches[50:] < 500).mean() > 0.97


def test_without_evidence_the_starting_weights_stay_and_a_weight_of_zero_always_does():
    order = steered(weights={"a": 3, "b": 1, "c": 0}, floor=0.1)
    batches, weights = drawn(order, 100, lambda: np.array([0, 0, 5.0]))
    np.testing.assert_allclose(weights, [[0.75, 0.25, 0]] * len(weights))
    assert np.bincount(batches.ravel() // 500).tolist() == [600, 200]


def test_without_evidence_the_weights_follow_mix_at():
    order = steered(weights={"a": 1, "b": 1, "c": 2}, at={40: {"a": 3, "b": 1, "c": 0}})
    _, weights = drawn(order, 100, lambda: np.zeros(3))
    np.testing.assert_allclose(weights[[0, -1]], [[0.25, 0.25, 0.5], [0.75, 0.25, 0]], atol=0.01)


@pytest.mark.parametrize("seed", range(5))
def test_bounded_weights_are_the_nearest_by_kl_divergence(seed):
    rng = np.random.default_rng(seed)
    logs, floors, ceilings = rng.normal(size=5) * 2, rng.uniform(0.01, 0.1, 5), np.full(5, 0.4)
    nearest = minimize(
        lambda w: w @ (np.log(w) - logs),
        np.full(5, 0.2),
        bounds=list(zip(floors, ceilings, strict=True)),
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
        tol=1e-12,
    )
    np.testing.assert_allclose(bounded(logs, floors, ceilings)[0], nearest.x, atol=1e-4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"floor": 0.4}, "mix.floor: they add up to 1.2"),
        ({"ceiling": 0.3}, "mix.ceiling: they add up to 0.9"),
        ({"floor": {"a": 0.5}, "ceiling": 0.4}, "'a' is above its ceiling"),
        ({"max_epochs": 0.5}, "give 750 samples, and the run needs 800"),
        ({"max_epochs": {"d": 1}}, "mix.max_epochs: there is no source 'd'"),
        ({"weights": {"a": 1, "b": 0, "c": 0}}, "two or more sources"),
        ({"steer": False, "floor": 0.1}, "floor is for steering"),
    ],
)
def test_impossible_settings_are_named(keys, message):
    with pytest.raises(D3dsError, match=message):
        steered(**keys)
