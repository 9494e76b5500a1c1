import shutil
from pathlib import Path

import numpy as np
import pytest

import d3ds
from tests.support.loops import Loop, numbered
from tests.support.runs import metrics_of, samples_of, train_on_rank, write_config


def test_sketches_are_in_training_order_and_checked(tmp_path):
    settings = {"policy": "gradient_norm", "window": 4, "sketch_dim": 50, "keep_sketches": 2}
    Loop(numbered(48), store=tmp_path, steps=12, **settings).train(until=11)
    run = d3ds.open_run(str(tmp_path))
    assert (run.steps, run.windows(), run.sources) == (
        11,
        [range(4), range(4, 8), range(8, 12)],
        [],
    )
    norms = np.linalg.norm(run.sketches(), axis=1)
    assert np.isnan(norms[:4]).all()
    assert (np.diff(norms[4:8]) > 0).all()
    assert (np.diff(norms[8:]) > 0).all()
    assert (len(norms), run.metrics) == (11, {})
    with pytest.raises(d3ds.D3dsError, match="has no bend"):
        run.sketches("bend")
    (tmp_path / "gradient" / "c.1.0.0").unlink()
    with pytest.raises(d3ds.D3dsError, match=r"window 1: .* is missing"):
        run.sketches()


def test_a_run_with_stages(ranks, tmp_path):
    stages = [{"name": "a"}, {"name": "b", "train": {"batch_size": 2}}]
    config, folder = write_config(tmp_path, train={"steps": 3}, stages=stages), tmp_path / "run"
    ranks[1].run(train_on_rank, config)
    with (folder / "metrics.jsonl").open("a") as file:
        lines = metrics_of(folder)
        file.write('{"step": 7, "lo')
    run = d3ds.open_run(folder)
    assert (run.stages, run.sources) == (["a", "b"], ["letters", "digits"])
    assert [row[row >= 0].tolist() for row in run.ledger] == samples_of(folder)
    assert (run.ledger_sources == np.where(run.ledger < 0, -1, run.ledger >= 17)).all()
    assert run.metrics["step"].tolist() == [1, 2, 3, 4, 5, 6]
    assert run.metrics["loss"].tolist() == [line["loss"] for line in lines]
    assert run.metrics["valid/digits/loss"][-1] == lines[-1]["valid"]["digits"]["loss"]
    assert np.isnan(run.metrics["valid_loss"][0])
    assert run.sketches(stage="b").shape == (3, 200)
    with pytest.raises(d3ds.D3dsError, match="no stage None; the choices are a, b"):
        run.sketches()


def test_a_store_of_version_1_and_a_folder_that_is_no_run(tmp_path):
    store = shutil.copytree(Path(__file__).parents[1] / "store" / "version-1.zarr", tmp_path / "s")
    run = d3ds.open_run(store)
    assert run.ledger[0].tolist() == [17, 19, 10, 5, 0, 2]
    assert run.array("advantage", -1).shape == (3, 3)
    with pytest.raises(d3ds.D3dsError, match="is not a d3ds run"):
        d3ds.open_run(tmp_path)
