"""`mix.steer` in a user's loop and in the trainer."""

import json
import shutil

import numpy as np
import pytest
import yaml

import d3ds
from d3ds.config.loading import load_config
from d3ds.errors import D3dsError
from d3ds.job.job import Job
from tests.support.runs import (
    LLAMA,
    assert_equal_to_rounding,
    assert_identical,
    cli,
    samples_of,
    train_on_rank,
    write_config,
    write_text,
)


def write_steered(folder, **sections):
    """Toward digits, beside letters and signs, for 20 steps of 8."""
    data = folder / "data"
    alphabets = {"words": "abcdefgh ", "sums": "0123+=", "signs": "#$%&"}
    train = [write_text(data / f"{name}.jsonl", text, 200) for name, text in alphabets.items()]
    return write_config(
        folder,
        model=LLAMA,
        data={"train": train, "target": write_text(data / "target.jsonl", "0123+=", 20)},
        train={"steps": 20, "batch_size": 8, "checkpoint_every": 10, "keep_checkpoints": 3},
        schedule={"policy": "balance", "window": 60, "sketch_dim": 3500},
        deepspeed="zero2",
        **{"mix": {"steer": True}} | sections,
    )


@pytest.fixture(scope="module")
def steered(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("steered")
    log = ranks[1].first(train_on_rank, write_steered(folder))
    assert "finished 20" in log and "no effect" not in log
    return folder / "run"


def test_it_finds_the_targets_source_and_its_weights_can_be_used_again(steered, tmp_path):
    run = d3ds.open_run(steered)
    weights = run.mix_weights()
    assert weights["sums"][0] == pytest.approx(1 / 3) and weights["sums"][-1] > 0.8
    for number, name in enumerate(run.sources):
        assert (run.ledger_sources == number).sum() == pytest.approx(8 * weights[name].sum(), abs=2)
    assert len(np.unique(run.ledger)) == run.ledger.size
    assert run.array("grouping", 1).shape == (4, 8)

    file = tmp_path / "weights.json"
    assert json.loads(cli("mix", "steered", steered, "--output", file))["weights"] == {
        name: values[-1] for name, values in weights.items()
    }
    fixed = Job(load_config(write_steered(tmp_path, mix={"weights": str(file)})), 1).listed[0]
    assert fixed.draws()[1] == pytest.approx(160 * weights["sums"][-1], abs=1)


@pytest.mark.parametrize("size", [1, 2])
def test_a_resume_in_mid_window_gives_the_same_run(ranks, steered, tmp_path, size):
    shutil.copytree(steered, tmp_path / "run")
    cli("rewind", tmp_path / "run", "--step", 10)
    assert "finished 20" in ranks[size].first(train_on_rank, write_steered(tmp_path))
    (assert_identical if size == 1 else assert_equal_to_rounding)(tmp_path / "run", steered)


def test_an_amendment_adds_a_source_and_another_ends_the_steering(ranks, steered, tmp_path):
    run = shutil.copytree(steered, tmp_path / "run")
    cli("rewind", run, "--step", 10)
    config = write_steered(tmp_path)
    values = yaml.safe_load(config.read_text())
    values["data"]["train"].append(write_text(tmp_path / "data" / "more.jsonl", "xyz", 200))
    config.write_text(yaml.safe_dump(values))
    assert "finished 20" in ranks[1].first(train_on_rank, config, amend=True)
    later = ["mix.steer=false", "train.steps=24"]
    assert "finished 24" in ranks[1].first(train_on_rank, config, *later, amend=True)

    assert samples_of(run)[:10] == samples_of(steered)[:10]
    assert len(np.unique(samples_of(run))) == 24 * 8
    weights = d3ds.open_run(run).mix_weights()
    added = weights["more"]
    assert not added[:10].any() and added[19] < added[10] < 0.25 < 2 * added[10]
    assert weights["sums"][10] / weights["words"][10] > weights["sums"][9] / weights["words"][9] > 1
    assert np.isnan(added[20:]).all()


def test_what_cannot_be_steered_is_refused_before_training(tmp_path):
    config = write_steered(tmp_path)
    assert "steering will move them" in cli("check", config, "--ranks", 1)
    with pytest.raises(D3dsError, match=r"steer needs data\.target"):
        cli("check", config, "--ranks", 1, "--set", "data.target=[]")
    with pytest.raises(D3dsError, match="steer cannot be planned without a run"):
        cli("export", config, "--index", tmp_path / "order.npy")
    assert "No problems" in cli("check", config, "--ranks=1", "--set=stages=[{name: a}, {name: b}]")
    with pytest.raises(D3dsError, match="steer needs the model"):
        d3ds.BalancedBatchSampler({"a": [[1]], "b": [[2]]}, 1, mix={"steer": True})
