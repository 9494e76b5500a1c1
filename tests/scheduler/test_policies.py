"""Balancing, composing, the controls and the budget, on real ranks."""

import numpy as np
import pytest
import torch
import zarr

from d3ds.order.shuffle import shuffled_batches
from d3ds.store.contents import ledger
from d3ds.store.reader import Store
from tests.support.engines import Awkward, Setup, scheduled_run, token_dataset

SETTINGS = {"steps": 8, "window": 4, "sketch_dim": 3000, "dropout": False}
SHUFFLED = shuffled_batches(60, 6, 8, seed=0).reshape(2, 4, 6)


@pytest.fixture
def run(ranks, tmp_path):
    def run(size=1, setup=Setup(0, micro=6), **settings):  # noqa: B008
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        ranks[size].run(scheduled_run, setup, folder, **SETTINGS | settings)
        trained = np.array([entry["samples"] for entry in ledger(folder)])
        return trained, zarr.open_group(folder, mode="r")

    return run


def gradient_of(samples):
    model = Awkward().eval()
    model(torch.stack([token_dataset()[i]["tokens"] for i in samples])).backward()
    return torch.cat([p.grad.ravel() for p in model.parameters() if p.requires_grad]).numpy()


@pytest.mark.parametrize(
    "settings",
    [{}, {"features": "gradients"}, {"features": "gradients", "group_size": 1}],
    ids=["tokens", "batches", "sequences"],
)
def test_balance_keeps_each_windows_samples_on_any_ranks(run, settings):
    trained, store = run(policy="balance", **settings)
    assert (trained == run(2, Setup(3), policy="balance", **settings)[0]).all()
    for window, batches in enumerate(trained.reshape(2, 4, 6)):
        assert sorted(batches.ravel()) == sorted(SHUFFLED[window].ravel())
        assert (batches == SHUFFLED[window].ravel()[store["grouping"][window]]).all()
    assert (trained != SHUFFLED.reshape(8, 6)).any()


def test_balanced_gradients_leave_batches_closer_to_the_mean(run):
    trained, store = run(policy="balance", features="gradients", group_size=1, window=8)
    sketches = store["group_gradient"][0].reshape(48, -1)
    lengths = [np.linalg.norm(gradient_of([sample])) for sample in SHUFFLED.ravel()[:6]]
    np.testing.assert_allclose(np.linalg.norm(sketches[:6], axis=1), lengths, rtol=0.15)
    spread = [
        np.var([gradient_of(batch) for batch in batches], axis=0).sum()
        for batches in (trained, SHUFFLED.reshape(8, 6))
    ]
    assert spread[0] < 0.8 * spread[1]


def test_d3_orders_the_batches_that_balance_made(run):
    balanced, _ = run(policy="balance")
    trained, store = run(2, Setup(2), policy=["balance", "d3"])
    assert (trained[:4] == balanced[:4][store["order"][0]]).all()
    lengths = [np.linalg.norm(gradient_of(batch)) for batch in balanced[:4]]
    np.testing.assert_allclose(np.linalg.norm(store["gradient"][0], axis=1), lengths, rtol=0.15)


def test_the_controls(run):
    orders = {
        policy: run(policy=policy, steps=8, window=8)[1]["order"][0].tolist()
        for policy in ("d3", "d3_reversed", "gradient_norm", "reshuffle")
    }
    assert orders["d3_reversed"] == orders["d3"][::-1]
    lengths = [np.linalg.norm(gradient_of(batch)) for batch in SHUFFLED.reshape(8, 6)]
    assert np.corrcoef(np.arange(8), np.array(lengths)[orders["gradient_norm"]])[0, 1] > 0.85
    assert sorted(orders["reshuffle"]) == list(range(8)) != orders["reshuffle"]


@pytest.mark.parametrize(
    ("size", "setup"), [(1, Setup(0, micro=6)), (2, Setup(2, micro=3))], ids=str
)
def test_max_overhead_probes_only_the_windows_that_it_can_afford(run, tmp_path, size, setup):
    """`fisher` costs one more pass, so a budget of 0.4 pays for two windows in five."""
    run(
        size,
        setup,
        policy=["balance", "d3"],
        estimator="fisher",
        max_overhead=0.4,
        window=2,
        steps=10,
    )
    store = Store(tmp_path / "0")
    commits = [store.commit(window) for window in range(5)]
    assert ["gradient" in commit.chunks for commit in commits] == [False, False, True, False, True]
    assert all("grouping" in commit.chunks for commit in commits)  # which is free
