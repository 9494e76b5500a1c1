"""Today's code gives the orders that release 0.1.0 gave. record.py says how they were recorded.

A new run has version 2 of `balance` and of D3's default, so those that are begun here ask for 1.
Samplers, and the stored runs of test_stored_runs.py, ask for nothing.
"""

import shutil
from functools import partial

import pytest

import d3ds
from tests.released import cases
from tests.released.recording import FOLDER, recorded


@pytest.mark.parametrize("name", cases.LOOPS)
def test_a_policy_trains_in_the_released_order(name, tmp_path, monkeypatch):
    monkeypatch.setattr(d3ds, "attach", partial(d3ds.attach, version=1))
    expected = recorded("loops")[name]
    loop = cases.Loop(name, tmp_path / "store.zarr", expected["seed"]).train()
    assert cases.ledger(loop.store) == expected["ledger"]
    assert loop.losses == pytest.approx(expected["losses"], rel=1e-4)
    assert cases.bases(loop.store) == expected["bases"]


@pytest.mark.parametrize("name", cases.SAMPLERS)
def test_a_sampler_yields_the_released_batches(name):
    assert cases.SAMPLERS[name]() == recorded("samplers")[name]


@pytest.fixture
def released_files(tmp_path, monkeypatch):
    """Text and configs, and the scores, selection and token file that the release made of them."""
    shutil.unpack_archive(FOLDER / "sources.zip", tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", cases.SOURCES)
def test_a_config_draws_the_released_samples(name, released_files):
    overrides = cases.SOURCES[name]
    if any("balance" in override for override in overrides):
        overrides = [*overrides, "schedule.version=1"]
    batches = cases.exported("plain.yaml", overrides, "index.npy")
    assert batches == recorded("sources")[name]


@pytest.mark.parametrize("stage", cases.STAGES)
def test_a_stage_draws_and_replays_the_released_samples(stage, released_files):
    batches = cases.exported("staged.yaml", ["schedule.version=1"], "index.npy", stage)
    assert batches == recorded("sources")[f"stage {stage}"]
