"""A run keeps the rules for reading that it began under, unless it has saved nothing."""

import json
import shutil
from unittest import mock

import pytest

from d3ds.config.loading import load_config
from d3ds.errors import D3dsError
from d3ds.train.job import Job
from tests.support.runs import (
    assert_identical,
    cli,
    metrics_of,
    samples_of,
    snapshot,
    train_on_rank,
    write_config,
    write_text,
)

WARNING = "data.train: this run keeps the files and tokens that an earlier d3ds gave it"


def cluttered_config(folder):
    write_text(folder / "set" / "a.jsonl", "abc ", 12)
    write_text(folder / "set" / "a.jsonl~", "xyz ", 12)
    return write_config(
        folder,
        data={"train": str(folder / "set"), "cache": str(folder / "cache")},
        train={"steps": 6},
        schedule={"policy": "shuffle"},
        deepspeed="zero0",
    )


def train_as_released(config, *overrides, **when):
    with mock.patch("d3ds.train.job.rules_for", return_value=1):
        train_on_rank(config, *overrides, **when)
    path = load_config(config, overrides).output / "run.json"
    record = {"format_version": 1, "identity": json.loads(path.read_text())["identity"]}
    path.write_text(json.dumps(record))


def test_a_released_run_keeps_its_files_through_restarts_and_commands(ranks, tmp_path):
    config, run = cluttered_config(tmp_path), tmp_path / "run"
    ranks[1].run(train_as_released, config, f"output={tmp_path / 'whole'}")
    ranks[1].run(train_as_released, config, stop_at=2)
    assert max(map(max, samples_of(tmp_path / "whole"))) >= 12  # samples of the backup
    assert WARNING in cli("check", config)

    backup = (tmp_path / "set" / "a.jsonl~").rename(tmp_path / "aside")
    with pytest.raises(D3dsError, match="An earlier d3ds began this run"):
        cli("check", config)
    backup.rename(tmp_path / "set" / "a.jsonl~")

    assert WARNING in ranks[1].first(train_on_rank, config, stop_at=2)
    assert len(metrics_of(run)) == 4
    shutil.rmtree(tmp_path / "cache")
    assert WARNING in ranks[1].first(train_on_rank, config)
    assert_identical(run, tmp_path / "whole")

    exported = json.loads(cli("export", run, "--tokens", tmp_path / "ordered"))
    assert exported["samples"] == 24

    def samples(*overrides):
        return len(Job(load_config(config, overrides), 1).listed[0].corpus)

    new = f"output={tmp_path / 'new'}"
    assert samples(new) == 12
    assert samples(new, "schedule.policy=replay", f"schedule.replay_from={run}") == 24
    assert samples(f"output={run / 'mix' / 'proxy'}") == 24


@pytest.mark.parametrize("crash_at", [1, 2], ids=["in its first step", "before a checkpoint"])
def test_a_run_that_saved_nothing_accepts_any_config(ranks, tmp_path, crash_at):
    config, run = cluttered_config(tmp_path), tmp_path / "run"
    ranks[1].run(train_as_released, config, crash_at=crash_at)
    assert len(metrics_of(run)) == crash_at - 1
    changes = ["schedule.window=2", "data.seq_len=8", "model.settings.n_embd=8", "train.seed=1"]
    before, store = snapshot(run), sorted(snapshot(run / "sketches.zarr").values())
    assert WARNING not in cli("check", config, *(f"--set={change}" for change in changes))
    assert snapshot(run) == before

    assert "starts anew" in ranks[1].first(train_on_rank, config, *changes)
    ranks[1].run(train_on_rank, config, *changes, f"output={tmp_path / 'fresh'}")
    assert_identical(run, tmp_path / "fresh")
    aside = run / "abandoned" / "1"
    assert sorted(snapshot(aside / "sketches.zarr").values()) == store
    assert len(metrics_of(aside)) == crash_at - 1

    shutil.rmtree(run / "checkpoints")  # its model is still worth keeping
    with pytest.raises(D3dsError, match="has changed"):
        cli("check", config)
