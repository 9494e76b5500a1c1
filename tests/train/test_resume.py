"""Resuming: exactly, on other ranks, after damage, and not at all where the run has changed."""

import json
import re
import shutil
import subprocess

import pytest

from d3ds.errors import D3dsError
from d3ds.files import lock
from d3ds.store.reader import Store
from tests.support.runs import (
    LLAMA,
    assert_equal_to_rounding,
    assert_identical,
    cli,
    metrics_of,
    samples_of,
    snapshot,
    summary_of,
    train_on_rank,
    write_chats,
    write_config,
    write_text,
)

IN_STEP_6 = 23  # on 2 ranks, a full window is 9 probe passes and 3 steps; the first is not counted


def commits_of(run):
    store = Store(run / "sketches.zarr")
    return [store.commit(window) for window in range(len(store.log))]


@pytest.fixture(scope="module")
def whole(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    ranks[2].run(train_on_rank, write_config(folder))
    return folder / "run"


@pytest.fixture(scope="module")
def _crashed(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("crashed")
    ranks[2].run(train_on_rank, write_config(folder), crash_at=IN_STEP_6)
    assert len(metrics_of(folder / "run")) == len(samples_of(folder / "run")) == 5
    return folder / "run"


@pytest.fixture
def crashed(_crashed, tmp_path):
    """The config of a run that died in step 6, with checkpoints of steps 2 and 4, moved here."""
    shutil.copytree(_crashed, tmp_path / "run")
    return write_config(tmp_path)


def test_it_resumes_in_a_window_without_probing_it_again(ranks, crashed, whole):
    run = crashed.parent / "run"
    before = commits_of(run)
    harmless = ["train.checkpoint_every=5", "train.log_every=1", "schedule.keep_sketches=2"]
    assert "after step 4" in ranks[2].first(train_on_rank, crashed, *harmless)
    assert_identical(run, whole)
    assert commits_of(run)[:2] == before  # with the seconds that their probes took
    assert sorted(path.name for path in run.glob("checkpoints/*")) == [
        "step-00000010",
        "step-00000012",
    ]
    assert cli("store", "verify", run) == "5 windows verified\n"


def test_a_damaged_checkpoint_falls_back_and_reuses_later_windows(ranks, crashed, whole):
    run = crashed.parent / "run"
    before = commits_of(run)
    victim = next((run / "checkpoints" / "step-00000004").glob("*rank_1*optim*"))
    content = bytearray(victim.read_bytes())
    content[len(content) // 2] ^= 1
    victim.write_bytes(content)
    log = ranks[2].first(train_on_rank, crashed)
    assert "step-00000004 is damaged" in log
    assert "after step 2" in log
    assert_identical(run, whole)
    assert commits_of(run)[:2] == before


def test_with_no_whole_checkpoint_it_does_not_start_over(ranks, crashed):
    run = crashed.parent / "run"
    for manifest in run.glob("checkpoints/*/manifest.json"):
        manifest.write_text("{")
    before = snapshot(run)
    assert "no checkpoint in" in ranks[2].first(train_on_rank, crashed)
    assert snapshot(run) == before


def test_a_window_planned_for_other_weights_is_replaced(ranks, crashed):
    run = crashed.parent / "run"
    shutil.rmtree(run / "checkpoints" / "step-00000004")
    before = commits_of(run)
    log = ranks[2].first(train_on_rank, crashed, "train.lr_schedule=constant", "train.steps=6")
    assert "window 1 was planned for other weights" in log
    assert commits_of(run)[0] == before[0]
    assert commits_of(run)[1].chunks["gradient"] != before[1].chunks["gradient"]


def test_stop_requests_in_a_step_in_a_probe_and_in_the_second_epoch(ranks, tmp_path, whole):
    config = write_config(tmp_path, train={"checkpoint_every": 100})
    # The second request comes in the third window's probe, which is dropped.
    for stop_at, step, windows in [(9, 1, 1), (16, 6, 2), (20, 10, 5)]:
        log = ranks[2].first(train_on_rank, config, stop_at=stop_at)
        assert f"stopped after step {step};" in log
        assert len(samples_of(tmp_path / "run")) == len(metrics_of(tmp_path / "run")) == step
        assert len(commits_of(tmp_path / "run")) == windows
    ranks[2].run(train_on_rank, config)
    assert_identical(tmp_path / "run", whole)


def test_balance_and_a_budget_resume_exactly_with_sft_masks(ranks, tmp_path):
    data = {"train": [write_chats(tmp_path / "chats.jsonl", 40)], "seq_len": 64}
    schedule = {"policy": ["balance", "d3"], "max_overhead": 0.7}
    config = write_config(tmp_path, data=data, schedule=schedule, deepspeed="zero1")
    ranks[2].run(train_on_rank, config, f"output={tmp_path / 'whole'}")
    assert "InterruptedError" in ranks[2].first(train_on_rank, config, crash_at=17)
    assert "after step 6" in ranks[2].first(train_on_rank, config)
    assert_identical(tmp_path / "run", tmp_path / "whole")
    assert sorted(sum(samples_of(tmp_path / "run")[:10], [])) == list(range(40))  # noqa: RUF017


def test_a_finished_run_can_be_extended(ranks, tmp_path):
    level = {"lr_schedule": "constant", "warmup_steps": 0}
    config = write_config(tmp_path, train=level, deepspeed="zero0")
    ranks[1].run(train_on_rank, config, f"output={tmp_path / 'whole'}")
    ranks[1].run(train_on_rank, config, "train.steps=6")
    before = snapshot(tmp_path / "run")
    assert "already finished" in ranks[1].first(train_on_rank, config, "train.steps=6")
    assert snapshot(tmp_path / "run") == before
    ranks[1].run(train_on_rank, config)
    assert summary_of(tmp_path / "run")["steps"] == 12
    assert_equal_to_rounding(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize("stage", range(4))
def test_other_ranks_and_micro_batches(ranks, tmp_path, stage):
    """2, then 1, then 2 ranks, with weight-decay groups and frozen parameters."""
    model = LLAMA | {"freeze": ["*.k_proj.*", "model.norm.*"]}
    train = {"steps": 8, "weight_decay": 1.0}
    config = write_config(tmp_path, model=model, train=train, deepspeed=f"zero{stage}")
    ranks[2].run(train_on_rank, config, f"output={tmp_path / 'whole'}")
    assert "after step 2" in ranks[2].first(train_on_rank, config, stop_at=10)
    assert "stopped" in ranks[1].first(train_on_rank, config, stop_at=11)
    assert "finished" in ranks[2].first(train_on_rank, config, "train.micro_batch_size=1")
    assert_equal_to_rounding(tmp_path / "run", tmp_path / "whole")
    assert not list((tmp_path / "run").rglob("*.partial"))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("train.seed=1", r"train.seed has changed \(from 0 to 1\)"),
        ("train.batch_size=2", "train.batch_size has changed"),
        ("model.settings.n_layer=2", "model has changed"),
        ("data.seq_len=8", "data.seq_len has changed"),
        ("schedule.window=4", "schedule.window has changed"),
        ("deepspeed=zero2", "the ZeRO stage has changed"),
        ("train.steps=3", "it has trained 4 steps"),
    ],
)
def test_a_changed_run_is_refused(crashed, change, named):
    assert_refused(crashed, named, "--set", change)


def assert_refused(config, named, *arguments):
    before = snapshot(config.parent / "run")
    with pytest.raises(D3dsError, match=named):
        cli("train", config, *arguments)
    assert snapshot(config.parent / "run") == before


def test_changed_data_is_refused(crashed):
    write_text(crashed.parent / "data" / "digits.train.jsonl", "01234+=", 17)
    assert_refused(crashed, "data.train has changed")


def test_a_changed_tokenizer_is_refused(crashed, whole, tmp_path):
    tokenizer = shutil.copytree(whole / "model", tmp_path / "tokenizer")
    rules = json.loads((tokenizer / "tokenizer.json").read_text())
    vocabulary = rules["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (tokenizer / "tokenizer.json").write_text(json.dumps(rules))
    assert_refused(crashed, "data.tokenizer has changed", "--set", f"data.tokenizer={tokenizer}")


def test_a_second_writer_is_refused(crashed):
    with lock(crashed.parent / "run" / ".lock", wait=False):
        assert_refused(crashed, "another run is writing")


@pytest.mark.parametrize(
    "file", ["run.json", "sketches.zarr/zarr.json", "checkpoints/step-00000004/manifest.json"]
)
def test_a_newer_format_is_refused(crashed, file):
    path = crashed.parent / "run" / file
    path.write_text(re.sub(r'"format_version": \d+', '"format_version": 99', path.read_text()))
    assert_refused(crashed, "format version 99")


def test_a_missing_store_is_refused(crashed):
    shutil.rmtree(crashed.parent / "run" / "sketches.zarr")
    assert_refused(crashed, "sketches.zarr is missing")


def test_a_folder_that_holds_something_else_is_refused(tmp_path):
    write_text(tmp_path / "run" / "thesis.txt", "abc", 1)
    assert_refused(write_config(tmp_path), "something other than a d3ds run .thesis.txt")


@pytest.fixture
def small_disk(tmp_path):
    """A real file system, and a function that sets its size in KiB."""
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "tmpfs", str(disk), "-o"]
    if subprocess.run([*mount, "size=4k"], capture_output=True).returncode:
        pytest.skip("mounting a small tmpfs needs root")
    yield disk, lambda size: subprocess.run([*mount, f"remount,size={size}k"], check=True)
    subprocess.run(["umount", "--lazy", str(disk)], check=True)


def test_a_full_disk_stops_all_ranks_and_the_run_resumes(ranks, tmp_path, small_disk, whole):
    disk, resize = small_disk
    config = write_config(tmp_path, output=str(disk / "run"))
    places = set()
    for size in (4, 60, 250, 600):
        resize(size)
        logs = ranks[2].run(train_on_rank, config)
        assert all("the disk is full" in log for log in logs), logs
        places.add(logs[0].splitlines()[-1].split(": ")[1])
    assert places == {str(disk / "run" / name) for name in ("", "sketches.zarr", "checkpoints")}
    resize(20_000)
    assert "resuming" in ranks[2].first(train_on_rank, config)
    assert_identical(disk / "run", whole)
