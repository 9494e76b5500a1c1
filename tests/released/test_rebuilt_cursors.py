"""Cursors that are rebuilt from a ledger alone, against those that the planner had."""

import numpy as np
import pytest

from d3ds import rows
from d3ds.config.run import RunConfig
from d3ds.job.cursors import state_at
from d3ds.job.job import Job
from d3ds.job.migrations import state_from_ledger, state_from_parents_ledger
from tests.support.orders import batches
from tests.support.paper_runs import train_on_paper
from tests.support.runs import GPT2, samples_of, write_text

SORTED = {"method": "sort", "score": "compression"}


@pytest.fixture
def values(tmp_path, monkeypatch):
    """Each of the sources a, b and c has 20 samples."""
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        write_text(tmp_path / f"{name}.jsonl", f"{name}xyz", 20)
    np.save("kept.npy", np.arange(20) < 6)
    train = {"steps": 6, "batch_size": 4, "checkpoint_every": 1}
    data, schedule = {"train": "a.jsonl", "seq_len": 16}, {"policy": "shuffle"}
    return {"model": GPT2, "data": data, "train": train, "schedule": schedule, "output": "run"}


def job_of(values):
    return Job(RunConfig.parse(values), ranks=1)


@pytest.mark.parametrize(
    "order", [{"subset": "kept.npy"}, SORTED | {"method": "easy_to_hard", "pacing_share": 1}]
)
def test_no_sample_sits_out_after_a_stage_that_repeated_it(values, order, tmp_path):
    values["stages"] = [{"name": "first", "order": order}, {"name": "all", "train": {"steps": 11}}]
    train_on_paper(values, until=7)
    stages = job_of(values).listed
    state = state_from_ledger(tmp_path / "run", 7, stages)
    drawn = batches(stages[-1].order, 11, start=1, state=state)
    assert set(rows.samples_of(drawn).flat) == set(range(20))


def test_a_source_that_is_cut_anew_keeps_its_share_of_the_replay(values, tmp_path):
    values["stages"] = [
        {"name": "a"},
        {"name": "b", "data": {"train": "b.jsonl", "seq_len": 8}},
        {"name": "c", "data": {"train": "c.jsonl", "seq_len": 8}, "replay": 0.5},
    ]
    train_on_paper(values, until=14)
    job = job_of(values)
    states = state_from_ledger(tmp_path / "run", 14, job.listed), state_at(job, 14, job.listed)
    for state in states:
        drawn = batches(job.listed[-1].order, 6, start=2, state=state)
        assert np.bincount(drawn.ravel() // 40).tolist() == [8, 4, 4]


def test_a_static_order_goes_on_from_a_parent_whose_sources_are_out_of_step(values, tmp_path):
    values["data"]["train"] = ["a.jsonl", "b.jsonl"]
    mix, train = {"weights": {"a": 7, "b": 1}}, values["train"] | {"steps": 14}
    train_on_paper(values | {"mix": mix, "train": train})
    stages = job_of(values | {"order": SORTED, "output": "new", "train": train}).listed
    state = state_from_parents_ledger(tmp_path / "run", 14, stages).for_another_run()
    drawn = [samples_of(tmp_path / "run"), batches(stages[0].order, 14, state=state)]
    turns = np.bincount(np.ravel(drawn), minlength=40)
    assert np.ptp(turns[:20]) <= 1 and np.ptp(turns[20:]) <= 1
