"""Each estimator on losses 1/2 (w - c)' diag(h) (w - c), where S has a closed form."""

import numpy as np
import pytest
import torch
import zarr

import d3ds
from d3ds.order.shuffle import shuffled_batches
from d3ds.policies.solvers import cost
from tests.support.engines import Setup, train

GAMMA = 0.1


class Quadratic(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(size))

    def forward(self, h, c):
        return (h * (self.w - c) ** 2).sum(dim=1).mean() / 2


def run_quadratic(h, c, store, optimizer, steps, **settings):
    """Two ranks, ZeRO-3, and batches of two copies of one loss."""
    dataset = [None] * 2 * len(h)
    for row, samples in enumerate(shuffled_batches(len(dataset), 2, len(h), seed=0)):
        for sample in samples:
            dataset[sample] = {"h": torch.tensor(h[row]).float(), "c": torch.tensor(c[row]).float()}
    engine = Setup(3, batch=2).engine(
        Quadratic(h.shape[1]), lambda model: optimizer(model.parameters(), lr=GAMMA)
    )
    train(engine, d3ds.attach(engine, dataset, store=store, steps=steps, **settings))


@pytest.fixture
def measure(ranks, tmp_path):
    def measure(h, c, optimizer=torch.optim.SGD, **settings):
        settings.setdefault("window", len(h))
        ranks[2].run(run_quadratic, h, c, tmp_path, optimizer, len(h), **settings)
        return zarr.open_group(tmp_path, mode="r")

    return measure


def random_losses(count):
    """With one block of weights no two share a bucket, so the sketch is exact."""
    rng = np.random.default_rng(0)
    return rng.uniform(0.5, 2, (count, 7)), rng.normal(size=(count, 7))


def advantage(g, h):
    change = -GAMMA * g @ g.T + GAMMA**2 / 2 * g**2 @ h.T
    return change.T - change


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, atol=2e-3 * abs(wanted).max())


@pytest.mark.parametrize(
    "settings",
    [{"estimator": "lookahead"}, {"estimator": "hutchinson"}, {"shrinkage": 0}, {"probes": 2}],
    ids=["lookahead", "hutchinson", "unpooled", "two probes"],
)
def test_estimators_of_each_batchs_own_curvature(measure, settings):
    h, c = random_losses(5)
    assert_close(measure(h, c, **settings)["advantage"][0], advantage(-h * c, h))


def test_batches_without_a_probe_get_the_pool(measure):
    h, c = random_losses(5)
    pooled = np.vstack([h[:2], np.tile(h[:2].mean(axis=0), (3, 1))])
    found = measure(h, c, probed_batches=2, shrinkage=0)["advantage"][0]
    assert_close(found, advantage(-h * c, pooled))


def test_full_shrinkage_pools_over_this_window_and_the_last(measure):
    h, c = random_losses(6)
    store = measure(h, c, window=3, shrinkage=1, curvature_decay=0.5, shadow=True)
    w = np.zeros(7)
    for row in range(3):
        w -= GAMMA * h[row] * (w - c[row])
    pool = (0.5 * h[:3].mean(axis=0) + h[3:].mean(axis=0)) / 1.5
    assert_close(store["advantage"][1], advantage(h[3:] * (w - c[3:]), np.tile(pool, (3, 1))))


def after_adam(h, c):
    model = Quadratic(7).double()
    adam = torch.optim.Adam(model.parameters(), lr=GAMMA)
    for row in range(len(h)):
        adam.zero_grad()
        model(torch.tensor(h[[row]]), torch.tensor(c[[row]])).backward()
        adam.step()
    return model.w.detach().numpy(), adam.state[model.w]["exp_avg_sq"].numpy()


def test_adam_begins_as_fisher_and_then_reads_the_second_moment(measure):
    h, c = random_losses(6)
    store = measure(h, c, torch.optim.Adam, estimator="adam", window=3, shadow=True)
    g = -h[:3] * c[:3]
    assert_close(store["advantage"][0], advantage(g, np.tile((g**2).mean(axis=0), (3, 1))))
    w, moment = after_adam(h[:3], c[:3])
    g = h[3:] * (w - c[3:])
    assert_close(store["advantage"][1], advantage(g, np.tile(moment, (3, 1))))


def test_secant_sees_the_curvature_that_the_batches_share(measure):
    h, c = random_losses(5)
    h = np.tile(h[0], (5, 1))
    found = measure(h, c, estimator="secant")["advantage"][0]
    np.testing.assert_allclose(found, advantage(-h * c, h), atol=0.02 * abs(found).max())


@pytest.mark.parametrize("estimator", ["hutchinson", "lookahead"])
def test_a_preconditioned_step_is_divided_by_the_root_of_adams_moment(measure, estimator):
    h, c = random_losses(6)
    settings = {"estimator": estimator, "shrinkage": 0, "precondition": True, "shadow": True}
    store = measure(h, c, torch.optim.Adam, window=3, **settings)
    w, moment = after_adam(h[:3], c[:3])
    step = h[3:] * (w - c[3:]) / np.sqrt(moment + 0.01 * moment.mean())
    change = GAMMA**2 / 2 * step**2 @ h[3:].T
    assert_close(store["advantage"][1], change.T - change)


def test_fisher(measure):
    h, c = random_losses(5)
    shared = np.tile(((h * c) ** 2).mean(axis=0), (5, 1))
    assert_close(measure(h, c, estimator="fisher")["advantage"][0], advantage(-h * c, shared))


def test_first_order_puts_the_most_helpful_batch_first(measure):
    h, c = random_losses(5)
    products = (h * c) @ (h * c).T
    help_given = GAMMA * (products.sum(axis=1) - products.diagonal())
    store = measure(h, c, estimator="first_order")
    assert_close(store["advantage"][0], help_given[:, None] - help_given)
    assert store["order"][0].tolist() == np.argsort(-help_given).tolist()


def test_commutator_predicts_what_really_swapping_two_steps_does(measure):
    h, c = random_losses(4)
    gamma = 1e-3

    def mean_loss_after(*rows):
        w = np.zeros(7)
        for row in rows:
            w -= gamma * h[row] * (w - c[row])
        return (h * (w - c) ** 2).sum(axis=1).mean() / 2

    gain = [[mean_loss_after(j, i) - mean_loss_after(i, j) for j in range(4)] for i in range(4)]
    found = measure(h, c, estimator="commutator", step_size=gamma)["advantage"][0]
    np.testing.assert_allclose(found, gain, atol=0.02 * np.abs(gain).max())


@pytest.mark.parametrize("estimator", ["hutchinson", "lookahead"])
def test_a_planted_cycle_shows_as_a_cycle(measure, estimator):
    """Batch i steps along axis i, where the batch before it is steep: so A before B before C."""
    h = np.ones((3, 3)) + 4 * np.roll(np.eye(3), 1, axis=1)
    store = measure(h, np.eye(3), estimator=estimator)
    found = store["advantage"][0]
    assert_close(found[[0, 1, 2], [1, 2, 0]], np.full(3, GAMMA**2 / 2 * 4))
    assert cost(found, store["order"][0]) == pytest.approx(found[0, 1], rel=0.01)  # one edge broken
