"""What `open_run` and the report tell of a watched run, against direct computations."""

import re

import numpy as np
import pytest
import torch

import d3ds
from tests.support.runs import cli
from tests.watch.test_keeping import Loop, regression


def exact_gradients(model, rows):
    """Of the one layer's weight, for each row."""
    rows = torch.stack(rows)
    errors = model(rows[:, :-1])[:, 0] - rows[:, -1]
    return (2 * errors[:, None] * rows[:, :-1]).detach().double().numpy()


@pytest.fixture(scope="module")
def standing(tmp_path_factory):
    """A run whose weights never move, and each source's exact gradients."""
    store = tmp_path_factory.mktemp("watched") / "store"
    loop = Loop(store, lr=0.0, batch_size=112, steps=128).train()
    return store, loop.model, [exact_gradients(loop.model, rows) for rows in loop.data.values()]


def test_the_noise_scale_is_the_trace_of_the_covariance_over_the_squared_mean(standing):
    gradients = np.concatenate(standing[2])
    exact = gradients.var(axis=0).sum() / np.square(gradients.mean(axis=0)).sum()
    found = d3ds.open_run(standing[0]).watched().noise_scale
    assert len(found) == 8 and exact > 50
    assert 1 / np.mean(1 / found) == pytest.approx(exact, rel=0.2)


def test_a_mean_gradient_of_zero_has_no_noise_scale(tmp_path):
    loop = Loop(tmp_path, lr=0.0, steps=16, mix={"weights": {"up": 1, "also up": 0, "down": 1}})
    torch.nn.init.zeros_(loop.model[0].weight)
    loop.train()
    assert np.isnan(d3ds.open_run(tmp_path).watched().noise_scale).all()


def test_agreement_is_the_mean_cosine_between_samples(standing):
    store, _, gradients = standing
    units = np.array([own.mean(0) / np.sqrt(np.square(own).sum(1).mean()) for own in gradients])
    found = d3ds.open_run(store).watched().agreement.mean(axis=0)
    np.testing.assert_allclose(found, units @ units.T, atol=0.015)
    assert found[0, 1] > 0.05 and found[0, 2] < -0.05


def test_help_has_the_sign_of_the_exact_product_with_the_target(standing):
    store, model, gradients = standing
    target = exact_gradients(model, regression(20, 1, 9)).mean(0)
    found = d3ds.open_run(store).watched().help.mean(axis=0)
    assert np.sign(found).tolist() == [np.sign(own.mean(0) @ target) for own in gradients]
    assert np.sign(found).tolist() == [1, 1, -1]


def test_the_report_shows_agreement_conflict_and_help(standing, open_page):
    cli("report", standing[0])
    page = open_page(standing[0].with_suffix(".html"), "watch")
    cells = page.locator(".watch td.number").evaluate_all("all => all.map(c => c.className)")
    signs = np.array([{"first": 1, "later": -1, "muted": 0}[kind.split()[1]] for kind in cells])
    assert signs.reshape(3, 4).tolist() == [[1, 1, -1, 1], [1, 1, -1, 1], [-1, -1, 1, -1]]
    assert page.locator(".watch .chart canvas").count() == 2


def test_the_report_names_damage_and_shows_the_rest(tmp_path):
    Loop(tmp_path / "store", steps=2, target=None).train()
    cli("report", tmp_path / "store")
    assert "None has been measured" in (tmp_path / "store.html").read_text()
    [sums] = tmp_path.rglob("sums.bin")
    sums.write_bytes(sums.read_bytes()[:-1] + b"?")
    cli("report", tmp_path / "store")
    assert re.search(r"sums\.bin is damaged", (tmp_path / "store.html").read_text())


def test_a_run_that_was_not_watched_says_so(tmp_path):
    Loop(tmp_path, steps=1, watch=False).train()
    with pytest.raises(d3ds.D3dsError, match=r"train with schedule\.watch: true"):
        d3ds.open_run(tmp_path).watched()
