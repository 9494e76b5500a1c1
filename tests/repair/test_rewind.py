"""`d3ds rewind`."""

import itertools
import json
import os
import shutil

import numpy as np
import pytest

from d3ds.errors import D3dsError
from d3ds.files import lock
from d3ds.store.watched import WatchLog
from d3ds.store.watched_changes import resize_sums
from tests.support.runs import (
    assert_identical,
    cli,
    metrics_of,
    samples_of,
    snapshot,
    train_on_rank,
)


def contents(run):
    """By relative path. The timeline may have a line twice."""
    files = snapshot(run).items()
    return {p.relative_to(run): hashed for p, hashed in files if p.name != "timeline.jsonl"}


def test_it_sets_aside_what_came_after_and_the_run_goes_on_alike(ranks, config, finished_run):
    run = config.parent / "run"
    before, shown = contents(run), cli("show", run, "--step", 6)

    assert cli("rewind", run, "--step", 5) == ""

    assert samples_of(run) == samples_of(finished_run)[:4]
    assert metrics_of(run) == metrics_of(finished_run)[:4]
    assert sorted(path.name[-1] for path in (run / "checkpoints").iterdir()) == ["2", "4"]
    assert not (run / "model").exists()
    assert set(before.values()) <= set(contents(run).values())
    assert cli("show", run / "rewound" / "1", "--step", 6) == shown
    assert json.loads(shown.splitlines()[0])["loss"] > 0
    cli("store", "verify", run)
    assert "after step 4" in ranks[1].first(train_on_rank, config)
    assert_identical(run, finished_run)


def test_a_rewind_to_the_last_step_changes_nothing(config):
    before = snapshot(config.parent / "run")
    cli("rewind", config.parent / "run", "--step", 99)
    assert snapshot(config.parent / "run") == before


def test_a_kill_at_any_point_loses_nothing(config, finished_run, tmp_path, monkeypatch):
    """Each call that changes the disk fails in turn, and a second rewind finishes the work."""
    cli("rewind", tmp_path / "run", "--step", 8)
    expected, calls = contents(tmp_path / "run"), []

    def doomed(function):
        def call(*arguments, **keywords):
            calls.append(None)
            if len(calls) == fatal:
                raise SystemExit(9)
            return function(*arguments, **keywords)

        return call

    for name in ("rename", "replace", "truncate", "write"):
        monkeypatch.setattr(os, name, doomed(getattr(os, name)))
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for fatal in itertools.count(1):
        run = shutil.copytree(finished_run, tmp_path / str(fatal))
        calls.clear()
        try:
            cli("rewind", run, "--step", 8)
            break
        except AssertionError:
            cli("rewind", run, "--step", 8)
        assert contents(run) == expected, fatal
    assert fatal > 15


def test_a_torn_window_is_dropped(config):
    """As an earlier rewind and a kill inside the next commit leave them."""
    run = config.parent / "run"
    cli("rewind", run, "--step", 6)
    (run / "sketches.zarr" / "samples" / "c.2.0.0").write_bytes(b"torn")
    cli("rewind", run, "--step", 6)
    assert not (run / "sketches.zarr" / "samples" / "c.2.0.0").exists()
    cli("store", "verify", run)


def test_the_next_start_finishes_a_rewind(ranks, config, finished_run):
    run = config.parent / "run"
    (run / "rewound" / "1.step-10.partial").mkdir(parents=True)
    with pytest.raises(D3dsError, match="a rewind was cut short"):
        cli("check", config)
    assert "after step 10" in ranks[1].first(train_on_rank, config)
    assert_identical(run, finished_run)


def test_refusals_change_nothing(config):
    run = config.parent / "run"
    next((run / "checkpoints" / "step-00000004").glob("*.pt")).write_bytes(b"PK")
    before = snapshot(run)
    with pytest.raises(D3dsError, match="no checkpoint up to step 1; the oldest is of step 2"):
        cli("rewind", run, "--step", 1)
    with pytest.raises(D3dsError, match=r"corrupt\. Go back further"):
        cli("rewind", run, "--step", 4)
    with pytest.raises(D3dsError, match="is not a run"):
        cli("rewind", config.parent, "--step", 4)
    with lock(run / ".lock", wait=False), pytest.raises(D3dsError, match="another run is writing"):
        cli("rewind", run, "--step", 2)
    assert snapshot(run) == before


def test_the_sums_of_watch_gain_and_lose_a_source(tmp_path):
    (tmp_path / "log").mkdir()
    log = WatchLog(tmp_path, {"dim": 4, "sources": 2, "layers": ""})
    log.create()
    record = np.zeros(1, log.sums.dtype)
    record["step"], record["samples"] = 3, [5, 7]
    log.sums.append(record)
    for expected in ([5, 7, 0], [5, 7]):
        resize_sums(tmp_path, len(expected))
        [period] = WatchLog.find(tmp_path).periods(4)
        assert (period["step"], period["samples"].tolist()) == (3, expected)
