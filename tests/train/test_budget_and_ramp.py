"""`train.tokens` and `train.batch_ramp`: the steps they give, and all that reads such a run."""

import json
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from d3ds import open_run, rows
from d3ds.config.loading import load_config
from d3ds.errors import D3dsError
from d3ds.job.job import Job
from d3ds.job.warnings import warnings_of
from d3ds.order.segments import Segments
from tests.support.orders import windows
from tests.support.paper_runs import train_on_paper
from tests.support.runs import (
    LLAMA,
    assert_equal_to_rounding,
    assert_identical,
    cli,
    metrics_of,
    samples_of,
    train_on_rank,
    write_chats,
    write_config,
)
from tests.train.test_training import assert_matches_plain_training

RAMP = {"steps": None, "tokens": 68 * 16, "batch_size": 8, "batch_ramp": {"start": 2, "steps": 9}}
SIZES = [2, 2, 2, 4, 4, 4, 6, 6, 6, 8, 8, 8, 8]
"""Two epochs of 34 samples."""


def stage_of(config, *overrides):
    return Job(load_config(config, overrides), ranks=1).listed[-1]


def on_paper(config, *overrides, **keywords):
    values = load_config(config, overrides).model_dump(mode="json", exclude_unset=True)
    return train_on_paper(values | {"schedule": {"policy": "balance", "window": 4}}, **keywords)


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 9)), max_size=4), st.integers(1, 9))
def test_the_arithmetic_is_that_of_a_list(stairs, full):
    firsts = np.cumsum([0, *(steps for steps, _ in stairs)]).tolist()
    segments = Segments(list(zip(firsts, [*(size for _, size in stairs), full], strict=True)))
    listed = [size for steps, size in stairs for _ in range(steps)] + [full] * 3
    steps = range(len(listed))
    assert [segments.at(step).batch_size for step in steps] == listed
    assert [segments.samples(0, step) for step in steps] == [sum(listed[:step]) for step in steps]
    ends = [segments.step_after(0, samples + 1) for samples in range(sum(listed))]
    assert ends == (np.repeat(steps, listed) + 1).tolist()


@pytest.mark.parametrize(
    ("changes", "steps"),
    [
        (["train.tokens=640"], 10),
        (["train.tokens=641"], 11),
        (["train.tokens=1e12"], 10**12 // 64),
        (["train.tokens=1.6T"], 25 * 10**9),
        (["train.tokens=32k", "mix.weights={letters: 1, digits: 3}"], 500),
        (["train.tokens=640", "schedule={policy: high_loss}"], 10),
        (["train.tokens=640", "train.batch_ramp={start: 1, steps: 6}"], 6 + 7),
        (["train.tokens=640", "train.batch_ramp={start: 1, tokens: 288}"], 6 + 3 + 2 + 6),
        (["train.tokens=640", "stages=[{name: a, train: {steps: 3}}, {name: b, replay: 0.5}]"], 10),
        (["train.epochs=1", "train.batch_ramp={start: 2, steps: 5}"], 5 + 6),
    ],
)
def test_the_steps_of_a_budget(tmp_path, changes, steps):
    assert stage_of(write_config(tmp_path), *changes).steps == steps


def test_a_budget_counts_conversations_without_their_padding(tmp_path):
    data = {"train": write_chats(tmp_path / "chats.jsonl", 40), "valid": [], "seq_len": 512}
    config = write_config(tmp_path, data=data)
    corpus = stage_of(config).corpus
    epoch = sum(len(corpus[index].input_ids) for index in range(40))
    assert stage_of(config, f"train.tokens={3 * epoch}").steps == 30


def test_a_budget_holds_through_an_amendment(tmp_path):
    config = write_config(tmp_path, train=RAMP)
    on_paper(config, until=5)
    on_paper(config, "train.batch_size=5", "train.batch_ramp=null", amend=True)
    assert list(map(len, samples_of(tmp_path / "run"))) == [2, 2, 2, 4] + [5] * 12


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("train.tokens=lots", "train.tokens: write a count as 1e12, 300B or 1.5T, not lots"),
        ("train.tokens=0", "train.tokens: should be greater than 0"),
        ("train={steps: 3, tokens: 9}", "give one of train.steps, train.epochs and train.tokens"),
        ("train.batch_ramp={start: 2}", "train.batch_ramp: give the ramp's length"),
        ("train.batch_ramp.increment=3", "step 6 has 5 sequences, which do not divide by 2 ranks"),
        ("schedule={policy: balance, features: gradients, group_size: 4}", "divide a batch of 2"),
    ],
)
def test_mistakes_are_refused_before_training(tmp_path, change, message):
    config = write_config(tmp_path, train=RAMP | {"batch_ramp": {"start": 2, "steps": 10}})
    with pytest.raises(D3dsError, match=message):
        cli("check", config, "--ranks", 2, "--set", change)


@pytest.mark.parametrize(
    ("change", "warning"),
    [("train.batch_ramp.start=8", "has no effect"), ("train.steps=9", "no batch will have")],
)
def test_a_ramp_that_does_not_ramp_is_warned_of(tmp_path, change, warning):
    [found] = warnings_of(Job(load_config(write_config(tmp_path, train=RAMP), [change]), 1))
    assert warning in found


def test_a_mixture_keeps_its_shares_in_every_small_batch(tmp_path):
    config = write_config(tmp_path, train=RAMP | {"batch_ramp": {"start": 4, "steps": 5}})
    stage = stage_of(config, "mix.weights={letters: 3, digits: 1}")
    drawn = [rows.samples_of(ids) for window in windows(stage.order, 8)[0] for ids in window]
    assert [np.bincount(ids // 17).tolist() for ids in drawn] == [[3, 1]] * 5 + [[6, 2]] * 3


def test_unmixed_batches_go_through_the_ramp(tmp_path):
    stage = stage_of(write_config(tmp_path, train=RAMP), "data.unmixed_batches=true")
    drawn = [
        rows.samples_of(ids) for window in windows(stage.order, stage.steps)[0] for ids in window
    ]
    assert list(map(len, drawn)) == SIZES
    assert all(np.ptp(ids // 17) == 0 for ids in drawn)


def test_a_static_order_runs_through_the_ramp(tmp_path):
    scores = np.random.default_rng(0).permutation(34)
    np.save(path := tmp_path / "scores.npy", scores)
    stage = stage_of(write_config(tmp_path, train=RAMP), f"order={{method: sort, score: {path}}}")
    drawn = np.concatenate(windows(stage.order, stage.steps)[0], axis=None)
    assert scores[drawn].tolist() == 2 * list(range(34))


def test_a_config_is_exported_as_it_trains(tmp_path):
    config = write_config(tmp_path, train=RAMP)
    on_paper(config)
    balance = ("--set", "schedule={policy: balance, window: 4}", "--set", "output=unused")
    cli("export", config, *balance, "--index", tmp_path / "planned.npy")
    trained = [index for ids in samples_of(tmp_path / "run") for index in ids]
    assert np.load(tmp_path / "planned.npy").tolist() == trained


@pytest.fixture(scope="module")
def ramped(ranks, tmp_path_factory):
    config = write_config(tmp_path_factory.mktemp("ramped"), model=LLAMA, train=RAMP)
    assert "finished 13 steps" in ranks[2].first(train_on_rank, config)
    return config, config.parent / "run"


def test_it_trains_as_plain_pytorch_would(ramped):
    assert_matches_plain_training(*ramped)


def test_each_window_holds_the_next_samples_of_the_shuffle(ramped):
    run, steps = ramped[1], samples_of(ramped[1])
    drawn = np.concatenate(windows(stage_of(ramped[0]).order, 13)[0], axis=None)
    shuffled = rows.samples_of(drawn).tolist()
    assert sorted(shuffled[:34]) == sorted(shuffled[34:]) == list(range(34))
    assert list(map(len, steps)) == [line["batch_size"] for line in metrics_of(run)] == SIZES
    trained = [index for ids in steps for index in ids]
    ends = [sum(SIZES[: window.stop]) for window in open_run(run).windows()]
    assert ends == [6, 18, 30, 36, 60, 68]  # the batch from 30 to 36 spans two epochs
    for start, stop in pairwise([0, *ends]):
        assert Counter(trained[start:stop]) == Counter(shuffled[start:stop])
    assert trained != shuffled


def test_show_and_export_follow_it(ramped, tmp_path):
    run, steps = ramped[1], samples_of(ramped[1])
    for step in (3, 4, 13):
        shown = map(json.loads, cli("show", run, "--step", step).splitlines())
        assert [sample["sample"] for sample in shown if sample["loss"]] == steps[step - 1]
    cli("export", run, "--index", tmp_path / "ids.npy", "--tokens", tmp_path / "tokens")
    assert np.load(tmp_path / "ids.npy").tolist() == [index for ids in steps for index in ids]
    assert len(np.fromfile(tmp_path / "tokens.bin", np.uint16)) == RAMP["tokens"]


def test_it_resumes_and_rewinds_on_other_ranks(ranks, ramped, tmp_path):
    config = write_config(tmp_path, model=LLAMA, train=RAMP | {"keep_checkpoints": 9})
    with pytest.raises(D3dsError, match="step 1 has 2 sequences"):
        cli("check", config, "--ranks", 8)
    assert "Interrupted" in ranks[1].first(train_on_rank, config, crash_at=30)
    assert "finished" in ranks[2].first(train_on_rank, config)
    assert_equal_to_rounding(tmp_path / "run", ramped[1])
    cli("rewind", tmp_path / "run", "--step", 10)
    assert "No problems" in cli("check", config, "--ranks", 8)
    cli("rewind", tmp_path / "run", "--step", 6)
    assert "finished" in ranks[1].first(train_on_rank, config)
    assert_equal_to_rounding(tmp_path / "run", ramped[1])


def test_a_stop_at_a_change_of_size_leaves_no_trace(ranks, tmp_path):
    """With dropout, and a steered mixture whose state must cross each change."""
    configs = [write_config(tmp_path / name, train=RAMP, deepspeed="zero1") for name in "ab"]
    target = configs[0].parent / "data" / "digits.valid.jsonl"
    steered = ("mix.steer=true", f"data.target={target}", "schedule={policy: shuffle}")
    assert "finished" in ranks[1].first(train_on_rank, configs[0], *steered)
    log = ranks[1].first(train_on_rank, configs[1], *steered, stop_at=4)
    assert "stopped after step 3" in log
    assert "finished" in ranks[1].first(train_on_rank, configs[1], *steered)
    assert_identical(tmp_path / "a" / "run", tmp_path / "b" / "run")
    assert list(map(len, samples_of(tmp_path / "a" / "run"))) == SIZES


def test_a_replay_needs_the_same_ramp(ranks, ramped, tmp_path):
    config = write_config(tmp_path, model=LLAMA, train=RAMP, deepspeed="zero0")
    replay = f"schedule={{policy: replay, replay_from: {ramped[1]}}}"
    with pytest.raises(D3dsError, match="its step 1 had 2 sequences, not 8"):
        cli("check", config, "--set", replay, "--set", "train.batch_ramp=null")
    assert "finished" in ranks[1].first(train_on_rank, config, replay)
    assert_equal_to_rounding(tmp_path / "run", ramped[1])
