"""Batched sketches for `greats`, against one backward pass for each sample."""

import numpy as np
import pytest
import zarr

from d3ds.policies.greats import Greats
from d3ds.window import Window
from tests.watch.test_keeping import Loop, regression


def test_top_k_keeps_copies_that_greats_passes_over():
    gradients = np.array([[[-1, 0], [2, 0], [1.9, 0], [0, 1.5], [0, -1], [0.5, 0.5]]])
    measured = {"candidate_gradient": gradients, "target_gradient": np.array([1.0, 1])}
    window = Window(np.zeros((1, 6)), measured, step_size=0.5, oversample=2)
    assert Greats(top_k=True).plan(window).selection[0, :3].tolist() == [1, 2, 3]
    assert Greats().plan(window).selection[0, :3].tolist() == [1, 3, 5]


@pytest.mark.parametrize("top_k", [False, True])
def test_it_keeps_the_sources_that_agree_with_the_target(tmp_path, top_k):
    sizes = {"steps": 8, "batch_size": 100, "target": regression(400, 1, 9)}
    Loop(tmp_path, policy="greats", batched=True, top_k=top_k, **sizes).train()
    store = zarr.open_group(tmp_path, mode="r")
    kept, left_out = (np.mean(store[name][:2] >= 1200) for name in ("samples", "left_out"))
    assert kept < left_out / 2
