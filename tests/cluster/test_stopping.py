"""A request to stop cuts rank 0's long work short, and the run loses nothing by it."""

import time
from unittest import mock

from d3ds.backends import waiting
from d3ds.store.log import CommitLog
from tests.support.runs import assert_identical, train_on_rank, write_config


def train_until_a_commit_hangs(config):
    append, is_hanging = CommitLog.append, []

    def hang_in_the_second(log, commit):
        if commit.window == 1:
            is_hanging.append(True)
            time.sleep(1000)
        append(log, commit)

    with (
        mock.patch.object(CommitLog, "append", hang_in_the_second),
        mock.patch.object(waiting, "GRACE_SECONDS", 0),
        waiting.uninterrupted(),  # it takes the request back, for the tests that share these ranks
    ):
        waiting.interrupt_work_when(lambda: bool(is_hanging))
        return train_on_rank(config)


def test_the_run_saves_and_resumes_exactly(ranks, tmp_path):
    config = write_config(tmp_path, train={"steps": 6, "checkpoint_every": 100})
    ranks[2].run(train_on_rank, config, f"output={tmp_path / 'whole'}")
    for log in ranks[2].run(train_until_a_commit_hangs, config):
        assert "stopped after step 3" in log
    assert "resuming" in ranks[2].first(train_on_rank, config)
    assert_identical(tmp_path / "run", tmp_path / "whole")
