"""`d3ds branch`, `model.checkpoint`, and a run whose `seq_len` is amended."""

import itertools
import json
import os
import random
import shutil
from contextlib import closing

import pytest

from d3ds.errors import D3dsError
from d3ds.run.branch import branch
from d3ds.run.folder import RunFolder
from d3ds.store.writer import StoreWriter
from tests.released.cases import FIRST, SECOND, unpack
from tests.repair.conftest import TRAIN
from tests.support.engines import logged_messages
from tests.support.runs import (
    LLAMA,
    assert_identical,
    cli,
    metrics_of,
    samples_of,
    snapshot,
    train_in,
    train_on_rank,
    write_config,
    write_records,
    write_text,
)


def lines(*arguments):
    return [json.loads(line) for line in cli(*arguments).splitlines()]


def flat(steps):
    return [sample for step in steps for sample in step]


def test_a_branch_shares_its_past_and_outlives_its_parent(ranks, config, finished_run, tmp_path):
    parent, child = tmp_path / "run", tmp_path / "child"
    before = snapshot(parent)
    with RunFolder(parent).lock(), closing(StoreWriter(parent / "sketches.zarr", {}, None)):
        [printed] = lines("branch", parent, "--step", 5, "--output", child)  # as it trains

    assert printed == {"output": str(child), "parent": str(parent), "step": 4}
    assert snapshot(parent) == before
    assert samples_of(child) == samples_of(parent)[:4]
    assert metrics_of(child) == metrics_of(parent)[:4]
    shared = [*child.glob("checkpoints/*/*.pt"), *child.glob("sketches.zarr/*/c.*")]
    assert shared
    assert all(path.samefile(parent / path.relative_to(child)) for path in shared)
    assert "after step 4" in ranks[1].first(train_on_rank, child / "config.yaml")
    assert snapshot(parent) == before
    shutil.rmtree(parent)
    assert_identical(child, finished_run)
    cli("store", "verify", child)
    cli("rewind", child, "--step", 7)
    cli("report", child)
    assert len(samples_of(child)) == 6
    with pytest.raises(D3dsError, match="the oldest is of step 4"):
        cli("rewind", child, "--step", 3)


def test_a_branch_of_an_amended_branch_can_undo_the_amendment(ranks, config, tmp_path):
    parent, child, grandchild = (tmp_path / name for name in ("run", "child", "grandchild"))
    cli("branch", parent, "--step", 4, "--output", child)
    halved = "train.batch_size=2", "train.micro_batch_size=2"
    log = ranks[1].first(train_on_rank, child / "config.yaml", *halved, amend=True)
    assert "finished 12" in log
    assert list(map(len, samples_of(child))) == [4] * 4 + [2] * 8
    assert len(set(flat(samples_of(child)))) == 32

    cli("branch", child, "--step", 4, "--output", grandchild)
    assert "finished 12" in ranks[1].first(train_on_rank, grandchild / "config.yaml")
    assert_identical(grandchild, parent)


def test_a_kill_leaves_no_half_branch(config, tmp_path, monkeypatch):
    """Each call that changes the disk fails in turn, and no clean-up follows, as after a kill."""
    parent, child = tmp_path / "run", tmp_path / "child"
    before, calls = snapshot(parent), []

    def doomed(function):
        def call(*arguments, **keywords):
            calls.append(None)
            if len(calls) >= fatal:
                raise KeyboardInterrupt
            return function(*arguments, **keywords)

        return call

    for fatal in itertools.count(1, 7):  # noqa: B007
        calls.clear()
        with monkeypatch.context() as patch:
            for name in ("link", "rename", "replace", "unlink", "rmdir"):
                patch.setattr(os, name, doomed(getattr(os, name)))
            try:
                branch(parent, 6, child)
                break
            except KeyboardInterrupt:
                pass
        if not child.exists():
            branch(parent, 6, child)
        assert samples_of(child) == samples_of(parent)[:6]
        shutil.rmtree(child)
    assert fatal > 10
    assert snapshot(parent) == before


def test_a_branch_needs_a_folder_of_its_own(config, tmp_path):
    for output, message in [("run/inner", "lies in"), ("data", "exists")]:
        with pytest.raises(D3dsError, match=message):
            cli("branch", tmp_path / "run", "--step", 4, "--output", tmp_path / output)


def test_a_branch_of_a_staged_run(ranks, tmp_path):
    stages = [{"name": name, "train": {"steps": 4}} for name in ("first", "second")]
    schedule = {"policy": "balance", "sketch_dim": 3500, "pool": 2}
    sections = {"train": TRAIN, "schedule": schedule, "stages": stages, "deepspeed": "zero2"}
    assert "finished 8" in ranks[1].first(
        train_on_rank, write_config(tmp_path, model=LLAMA, **sections)
    )
    for step in (2, 4, 6):
        child = tmp_path / f"child-{step}"
        cli("branch", tmp_path / "run", "--step", step, "--output", child)
        assert "finished 8" in ranks[1].first(train_on_rank, child / "config.yaml")
        assert_identical(child, tmp_path / "run")
    assert len(set(flat(samples_of(child)))) == 32


def test_a_run_from_a_checkpoint_goes_on_through_the_data(ranks, config, tmp_path):
    start, child = tmp_path / "run" / "checkpoints" / "step-4", tmp_path / "child"
    trained = flat(samples_of(tmp_path / "run")[:4])
    settings = f"model.checkpoint={start}", f"output={child}", "train.seed=5"
    assert "finished 2" in ranks[1].first(train_on_rank, config, *settings, "train.steps=2")
    shutil.rmtree(tmp_path / "run")
    assert "finished 4" in ranks[1].first(train_on_rank, config, *settings, "train.steps=4")
    assert len({*trained, *flat(samples_of(child))}) == 32


def test_every_command_reads_a_run_whose_seq_len_was_amended(ranks, config, tmp_path):
    run = tmp_path / "run"
    cli("rewind", run, "--step", 4)
    settings = "data.seq_len=8", "train.steps=12"
    assert "finished 12" in ranks[1].first(train_on_rank, config, *settings, amend=True)

    shown = [lines("show", run, "--step", step) for step in range(1, 13)]
    texts = [[e["text"].replace("<|endoftext|>", "$") for e in step] for step in shown]
    assert [{len(text) for text in step} for step in texts] == [{16}] * 4 + [{8}] * 8
    halves = [text[at : at + 8] for text in flat(texts) for at in range(0, len(text), 8)]
    assert len(set(halves)) == len(halves) == 64
    cli("spikes", run)
    cli("report", run)
    cli("export", run, "--tokens", tmp_path / "ordered")
    assert (tmp_path / "ordered.bin").stat().st_size == 2 * 8 * len(halves)
    cli("export", run, "--index", tmp_path / "order.npy")


def test_check_tells_of_exclusions_idle_pools_and_new_epochs(tmp_path):
    def check(**sections):
        schedule = {"policy": "balance", "sketch_dim": 3500} | sections.pop("schedule", {})
        with logged_messages() as messages:
            printed = cli("check", write_config(tmp_path, schedule=schedule, **sections))
        return "\n".join([printed, *messages])

    file = write_text(tmp_path / "data" / "letters.train.jsonl", "abcdefgh ", 17)
    exclude = tmp_path / "exclude.jsonl"
    exclude.write_text("".join(json.dumps({"file": file, "line": n}) + "\n" for n in (2, 5, 9)))
    plain = check()
    assert not any(words in plain for words in ("exclude", "too large", "new epoch"))
    counts = "excluded: 3 documents, with 48 tokens; that empties 3 samples"
    assert counts in check(data={"exclude": str(exclude)})
    assert "pool: 8 is too large for the corpus" in check(schedule={"pool": 8})
    stages = [
        {"name": "short", "data": {"seq_len": 8}, "train": {"steps": 12}},
        {"name": "long", "train": {"steps": 8}},
    ]
    assert "stage 'long': the source 'letters" in check(stages=stages)


def test_spikes_blames_only_a_planted_document_inside_a_context_ramp(ranks, tmp_path):
    """Each doubling moves the loss, and is no spike."""
    draw = random.Random(0)
    texts = [
        ", ".join(f"{draw.randint(0, 9)}+{draw.randint(0, 9)}" for _ in range(13))
        for _ in range(400)
    ]
    data = {"train": write_records(tmp_path / "sums.jsonl", [{"text": text} for text in texts])}
    train = {"steps": 80, "lr": 0.02, "context_ramp": {"start": 8, "steps": 66}}
    sections = {
        "data": data | {"seq_len": 64, "valid": []},
        "train": train | {"checkpoint_every": 99},
    }
    config = write_config(tmp_path, schedule={"policy": "shuffle"}, deepspeed="zero0", **sections)
    assert "finished 80" in ranks[1].first(train_on_rank, config)
    with logged_messages() as messages:
        assert lines("spikes", tmp_path / "run") == []
    assert "0 spikes in 80 steps" in messages

    bad = samples_of(tmp_path / "run")[34][0]
    texts[bad] = "".join(draw.choices("QWERTYUIOPZXCVBNM", k=63))
    write_records(tmp_path / "sums.jsonl", [{"text": text} for text in texts])
    assert "finished 80" in ranks[1].first(train_on_rank, config, f"output={tmp_path / 'bad'}")
    [blamed] = lines("spikes", tmp_path / "bad")
    assert (blamed["line"], blamed["pieces_per_sample"]) == (bad + 1, 4)


@pytest.mark.parametrize(
    ("release", "name"), [(FIRST, "balanced-mixture"), (SECOND, "amended-pool")]
)
def test_a_branch_of_a_released_run_goes_on_as_that_would(
    ranks, tmp_path, monkeypatch, release, name
):
    monkeypatch.chdir(tmp_path)
    unpack(release, name, tmp_path)
    before = snapshot(tmp_path / "run")
    cli("branch", "run", "--step", 999, "--output", "child")
    assert "finished" in ranks[1].first(train_in, tmp_path, config="child/config.yaml")
    assert snapshot(tmp_path / "run") == before
    assert "finished" in ranks[1].first(train_in, tmp_path)
    assert_identical(tmp_path / "child", tmp_path / "run")
    assert cli("show", "child", "--step", 2) == cli("show", "run", "--step", 2)
