"""What the releases stored opens, and their runs go on with no sample lost or repeated.

Each run has a checkpoint, inside a window but for the pool's, and a store that is further on. Its
archive also holds the ledger that the release went on to write, which is the reference here.
"""

import json

import numpy as np
import pytest
import torch
import yaml

import d3ds
from d3ds.config.loading import load_config
from d3ds.errors import D3dsError
from d3ds.job.job import Job
from d3ds.run.manifest import checkpoint_step, checkpoints_in
from d3ds.run.timeline import read_timeline
from d3ds.store.reader import MIX_WEIGHTS, Store
from tests.released import cases
from tests.released.cases import FIRST, RELEASES, SECOND, trained_samples, unpack
from tests.support.paper_runs import train_on_paper
from tests.support.runs import cli, metrics_of, snapshot, train_in


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def last_checkpoint(run):
    return checkpoint_step(checkpoints_in(run / "checkpoints")[0])


def turns_by_source(run, entries, stage=""):
    """How often the entries of this stage train each sample."""
    sizes = [size for _, size in read_timeline(run).stages[stage]["sources"]]
    ids = [sample for name, sample in trained_samples(entries) if (name or "") == stage]
    return np.split(np.bincount(ids, minlength=sum(sizes)), np.cumsum(sizes)[:-1])


def assert_none_lost_or_repeated(run, expected):
    """The samples after a checkpoint's window are shuffled anew, so only the turns must agree."""
    entries = cases.ledger(run)
    assert [len(e["samples"]) for e in entries] == [len(e["samples"]) for e in expected]
    earlier = set()
    for stage, listed in read_timeline(run).stages.items():
        turns, old = (turns_by_source(run, each, stage) for each in (entries, expected))
        names = [name for name, _ in listed["sources"]]
        for name, own, before in zip(names, turns, old, strict=True):
            # A source of an earlier stage begins with the rest of its epoch.
            assert np.ptp(own) <= 1 + (name in earlier)
            assert abs(own.sum() - before.sum()) <= 1 or np.ptp(np.concatenate(turns)) <= 1
        if not stage and np.ptp(np.concatenate(old)) <= 1:  # the sources have no weights
            assert np.ptp(np.concatenate(turns)) <= 1
        earlier |= set(names)


def shown(run, step):
    return [json.loads(line) for line in cli("show", run, "--step", step).splitlines()]


@pytest.mark.parametrize("name", cases.LOOPS)
@pytest.mark.parametrize("release", RELEASES)
def test_a_stopped_loop_goes_on(release, name, tmp_path):
    unpack(release, "loops", tmp_path)
    expected = json.loads((tmp_path / name / "ledger.json").read_text())
    store, state = tmp_path / name / "store.zarr", tmp_path / name / "state.pt"
    counted = cases.KILLED_AT - (release == SECOND)  # which counts a step as the next begins
    assert cases.ledger(store) == expected[:counted]
    window = len(torch.load(state)["scheduler"]["position"]["window"]["samples"])

    loop = cases.Loop(name, store).load(state).train()

    ledger = cases.ledger(store)
    assert len(ledger) == 16
    assert ledger[:window] == expected[:window]
    if "high_loss" not in name:  # which leaves samples out
        assert sorted(trained_samples(ledger[:10])) == sorted(trained_samples(expected[:10]))
    cases.command("store", "verify", store)
    alone = cases.Loop(name, None).load(state).train()
    assert alone.losses[: window - cases.SAVED_AT] == loop.losses[: window - cases.SAVED_AT]
    assert len(alone.losses) == 16 - cases.SAVED_AT
    if name == "stream d3":  # it names no policy
        assert d3ds.open_run(store).array("advantage", window=3).shape == (4, 4)


@pytest.mark.parametrize("name", cases.ORDERS)
def test_a_loop_goes_on_in_every_kind_of_order(name, tmp_path):
    unpack(SECOND, "orders", tmp_path)
    recorded, keywords = json.loads((tmp_path / f"{name}.json").read_text()), cases.ORDERS[name]
    # What a selector leaves out has had its turn. What a pool leaves out has not.
    arrays = ["samples", "left_out"] if "selector" in name else ["samples"]
    expected = [[i for array in arrays for i in entry[array]] for entry in recorded["ledger"]]
    is_drawable = keywords.get("order", {}).get("subset", np.ones(42, bool))

    def going_on_from(state):
        def note(step):
            window = loop.scheduler.state_dict()["position"]["window"]
            rows = [window[array][step - 1 - window["first_step"]] for array in arrays]
            steps.append([sample for row in rows for sample in row])

        loop, window = cases.Loop(name, None), state["position"]["window"]
        loop.scheduler.load_state_dict(state)
        planned = window["first_step"] + len(window["samples"])
        steps = expected[:planned]
        loop.train(lambda step: step <= planned or note(step))
        return np.ravel(steps)

    for state in recorded["states"][:-1]:
        drawn = going_on_from(state)
        turns, old = (np.bincount(np.ravel(ids), minlength=42) for ids in (drawn, expected))
        assert turns.sum() == old.sum() and not turns[~is_drawable].any()
        if name == "curriculum":  # which repeats samples
            continue
        sources = (slice(0, 25), slice(25, 42)) if "mix" in keywords else (slice(0, 42),)
        for ids in sources:
            assert np.ptp(turns[ids][is_drawable[ids]]) <= 1
            assert name == "steered" or abs(turns[ids].sum() - old[ids].sum()) <= 1
        if "mix" not in keywords:
            epoch = drawn[: is_drawable.sum() // 8 * 8]
            assert len(set(epoch)) == len(epoch)


RUNS = [
    (FIRST, "zero3-d3", 2),
    (FIRST, "zero3-d3", 1),
    (FIRST, "balanced-mixture", 1),
    (FIRST, "staged-conversations", 1),
    (FIRST, "megatron", 1),
    (SECOND, "megatron", 1),
    (SECOND, "amended-pool", 1),
    (SECOND, "ramp", 1),
]


@pytest.mark.parametrize(("release", "name", "size"), RUNS)
def test_a_killed_run_goes_on(release, name, size, ranks, tmp_path):
    expected, run = unpack(release, name, tmp_path), tmp_path / "run"
    step, metrics = last_checkpoint(run), metrics_of(run)
    assert cases.ledger(run) == expected[: len(metrics)]
    texts = shown(run, step)

    log = ranks[size].first(train_in, tmp_path)

    assert f"after step {step}" in log
    assert "finished" in log
    ledger = cases.ledger(run)
    assert ledger[:step] == expected[:step]
    if name != "amended-pool":
        assert ledger[step] == expected[step]
        assert metrics_of(run)[step]["loss"] == pytest.approx(metrics[step]["loss"], rel=1e-4)
    assert_none_lost_or_repeated(run, expected)
    assert shown(run, step) == texts
    cases.command("store", "verify", run)


def test_a_steered_run_keeps_what_it_has_learnt(ranks, tmp_path):
    expected, run = unpack(SECOND, "steered", tmp_path), tmp_path / "run"
    store = Store(run / "sketches.zarr")
    learnt = store.read(store.commit(2), MIX_WEIGHTS)  # of the window after the checkpoint's

    assert "finished" in ranks[1].first(train_in, tmp_path)

    ledger, weights = cases.ledger(run), d3ds.open_run(run).mix_weights()
    assert ledger[:8] == expected[:8]
    assert [own[8] for own in weights.values()] == pytest.approx(learnt, rel=1e-3)
    assert all(np.ptp(own) <= 1 for own in turns_by_source(run, ledger))


@pytest.mark.parametrize(
    ("release", "name"), [(FIRST, "zero3-d3"), (FIRST, "balanced-mixture"), (SECOND, "ramp")]
)
def test_a_new_run_from_a_released_checkpoint_repeats_no_sample(release, name, tmp_path):
    expected, run = unpack(release, name, tmp_path), tmp_path / "run"
    values = yaml.safe_load((tmp_path / "config.yaml").read_text())
    values["model"]["checkpoint"] = str(checkpoints_in(run / "checkpoints")[0])
    values |= {"output": "new", "mix": {}, "schedule": {"policy": "shuffle"}}
    train_on_paper(values | {"train": {"steps": 12, "batch_size": 4}})
    entries = expected[: last_checkpoint(run)] + cases.ledger("new")
    assert all(np.ptp(own) <= 1 for own in turns_by_source(run, entries))


@pytest.mark.parametrize(
    ("release", "name"),
    [(FIRST, "zero3-d3"), (FIRST, "megatron"), (SECOND, "amended-pool"), (SECOND, "defaults")],
)
def test_every_command_reads_a_released_run(release, name, tmp_path):
    expected, run = unpack(release, name, tmp_path), tmp_path / "run"
    before, steps = snapshot(run), len(metrics_of(run))
    assert d3ds.open_run(run).ledger.tolist() == [entry["samples"] for entry in expected[:steps]]
    assert "output: run" in cli("check", run / "config.yaml", "--ranks=1")
    assert [entry["sample"] for entry in shown(run, 2)] == expected[1]["samples"]
    cli("spikes", run)
    exported = json.loads(cli("export", run, "--tokens", tmp_path / "ordered"))
    assert exported["samples"] == 4 * steps
    assert snapshot(run) == before
    cli("report", run)
    assert "cannot be shown" not in (run / "report.html").read_text()
    cli("rewind", run, "--step", step := last_checkpoint(run))
    assert cases.ledger(run) == expected[:step]


def test_a_run_keeps_the_defaults_that_it_began_with(ranks, tmp_path):
    unpack(SECOND, "defaults", tmp_path)
    assert "finished 5" in ranks[1].first(train_in, tmp_path, "train.steps=5")
    config = yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())
    assert (config["schedule"]["policy"], config["data"]["seq_len"]) == ("d3", 128)
    assert (config["train"]["checkpoint_every"], config["train"]["keep_checkpoints"]) == (500, 2)


def test_the_demo_leaves_another_run_in_its_folder_alone(tmp_path):
    unpack(FIRST, "zero3-d3", tmp_path)
    before = snapshot(tmp_path / "run")
    with pytest.raises(D3dsError, match="Give another --output, or use `d3ds train run/config"):
        cli("demo", "--output=run")
    assert snapshot(tmp_path / "run") == before


def test_a_run_on_a_large_megatron_file_can_be_replayed(ranks, tmp_path):
    expected = unpack(FIRST, "megatron", tmp_path)
    replay = "schedule={policy: replay, replay_from: run}", "output=again", "train.steps=5"
    assert "finished" in ranks[1].first(train_in, tmp_path, *replay)
    assert cases.ledger(tmp_path / "again") == expected[:5]


@pytest.mark.parametrize("release", RELEASES)
def test_an_edit_of_a_released_runs_token_file_is_noticed(release, tmp_path):
    unpack(release, "megatron", tmp_path)
    with (tmp_path / "large.bin").open("r+b") as file:
        file.seek(9 * 2**16 - 100)
        file.write(bytes(2**17))
    for command in (["check", "config.yaml", "--ranks=1"], ["show", "run", "--step=1"]):
        with pytest.raises(D3dsError, match="changed"):
            cli(*command)


@pytest.mark.parametrize(
    ("release", "name", "config", "overrides"),
    [
        (FIRST, "sources", "plain.yaml", []),
        (SECOND, "sources", "plain.yaml", []),
        (FIRST, "megatron", "config.yaml", ["data.seq_len=600", "output=new", "mix={}"]),
    ],
)
def test_scores_and_selections_fit_their_data(release, name, config, overrides, tmp_path):
    unpack(release, name, tmp_path)
    order = "order={method: sort, score: scores.npz, subset: kept.npz}"
    [stage] = Job(load_config(tmp_path / config, [*overrides, order]), 1).listed

    def stored(path):
        with np.load(path) as archive:
            return np.concatenate([archive[key] for key in archive if archive[key].ndim])

    np.testing.assert_array_equal(stage.order.scores(), stored("scores.npz"))
    np.testing.assert_array_equal(stage.order.subset_ids(), np.flatnonzero(stored("kept.npz")))


@pytest.mark.parametrize("release", RELEASES)
def test_token_files_open_unless_they_train_past_an_answer(release, tmp_path):
    for name in ("sources", "conversations"):
        unpack(release, name, tmp_path)

    def corpus(path):
        config = load_config(tmp_path / "plain.yaml", [f"data={{train: {path}, seq_len: 96}}"])
        return Job(config, 1).listed[0].corpus

    for name in ("prose", "chats"):
        assert corpus(f"tokens/{name}").fingerprint == corpus(f"{name}.jsonl").fingerprint
    with pytest.raises(D3dsError, match=r"tokens/forged: an earlier d3ds .* Prepare them again"):
        corpus("tokens/forged")
