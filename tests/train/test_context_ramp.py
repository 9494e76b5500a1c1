"""`train.context_ramp` on real ranks, and the commands that read such a run."""

import json
import shutil

import numpy as np
import pytest

from d3ds import open_run
from d3ds.errors import D3dsError
from d3ds.store.contents import ledger
from tests.support.runs import (
    LLAMA,
    assert_equal_to_rounding,
    assert_identical,
    cli,
    metrics_of,
    train_on_rank,
    write_chats,
    write_config,
    write_records,
)


def config_in(folder):
    train = {"steps": 8, "context_ramp": {"start": 4, "steps": 6}, "keep_checkpoints": 9}
    schedule = {"policy": ["balance", "d3"], "watch": True, "watch_dim": 1024}
    train |= {"micro_batch_size": 1, "eval_every": 2}
    return write_config(folder, model=LLAMA, train=train, schedule=schedule, deepspeed="zero2")


def shown(run, step):
    return [json.loads(line) for line in cli("show", run, "--step", step).splitlines()]


@pytest.fixture(scope="module")
def run(ranks, tmp_path_factory):
    config = config_in(tmp_path_factory.mktemp("ramped"))
    assert "finished 8" in ranks[1].first(train_on_rank, config)
    return config.parent / "run"


def test_show_and_export_give_each_piece_as_the_files_have_it(run, tmp_path):
    files = (run.parent / "data" / f"{name}.train.jsonl" for name in ("letters", "digits"))
    texts = [json.loads(line)["text"] for path in files for line in path.open()]
    assert [line["context"] for line in metrics_of(run)] == [4] * 3 + [8] * 3 + [16] * 2
    cli("export", run, "--tokens", tmp_path / "tokens")
    exported, seen = np.fromfile(tmp_path / "tokens.bin", np.uint16).reshape(8, -1), []
    for step, tokens in enumerate(exported, 1):
        entries = shown(run, step)
        for entry, row in zip(entries, tokens.reshape(len(entries), -1), strict=True):
            first = entry.get("piece", 0) * len(row)
            text = texts[entry["sample"]][first : first + len(row)]
            assert bytes(row[row < 256].tolist()).decode() == text == entry["text"][: len(text)]
            assert entry["documents"][0]["line"] == entry["sample"] % 17 + 1
            seen += [(entry["sample"], first + n) for n in range(len(row))]
        mean = np.mean([entry["loss"] for entry in entries])
        assert mean == pytest.approx(metrics_of(run)[step - 1]["loss"], rel=1e-4)
    assert len(seen) == len(set(seen)) == 8 * 4 * 16
    with pytest.raises(D3dsError, match="--index lists whole samples"):
        cli("export", run, "--index", tmp_path / "ids.npy")


def test_the_other_commands_read_it(run):
    cli("spikes", run)
    cli("store", "verify", run)
    assert "cannot be shown" not in (run / "report.html").read_text()
    query = run.parent / "data" / "digits.valid.jsonl"
    blamed = [json.loads(line) for line in cli("blame", run, "--query", query).splitlines()]
    assert blamed[0]["source"] == "digits"
    assert open_run(run).pieces_per_sample.tolist() == [4] * 3 + [2] * 3 + [1] * 2


def test_validation_is_at_the_full_length(run, ranks, tmp_path):
    plain = ["train.context_ramp=null", "train.steps=1", "schedule={policy: shuffle}"]
    ranks[1].first(train_on_rank, config_in(tmp_path), *plain)
    assert metrics_of(tmp_path / "run")[0]["initial"] == metrics_of(run)[0]["initial"]


@pytest.mark.parametrize(
    ("size", "compare"), [(1, assert_identical), (2, assert_equal_to_rounding)]
)
def test_it_resumes_inside_a_window_of_pieces(run, ranks, tmp_path, size, compare):
    shutil.copytree(run, tmp_path / "run")
    cli("rewind", tmp_path / "run", "--step", 2)
    assert "finished 8" in ranks[size].first(train_on_rank, config_in(tmp_path))
    compare(tmp_path / "run", run)


def test_a_replay_needs_no_ramp_of_its_own(run, ranks, tmp_path):
    replay = f"schedule={{policy: replay, replay_from: {run}}}", "train.context_ramp=null"
    assert "finished 8" in ranks[1].first(train_on_rank, config_in(tmp_path), *replay)
    assert list(ledger(tmp_path / "run")) == list(ledger(run))
    assert_equal_to_rounding(tmp_path / "run", run)


def test_an_amendment_finishes_the_samples_that_were_begun(run, ranks, tmp_path):
    shutil.copytree(run, tmp_path / "run")
    cli("rewind", tmp_path / "run", "--step", 2)
    changes = "train.batch_size=2", "train.steps=null", "train.epochs=1"
    assert "finished 15" in ranks[1].first(train_on_rank, config_in(tmp_path), *changes, amend=True)
    seen = [
        (sample, piece * (16 // count) + n)
        for entry in ledger(tmp_path / "run")
        for count in [entry.get("pieces_per_sample", 1)]
        for sample, piece in zip(entry["samples"], entry.get("pieces", [0] * 2), strict=True)
        for n in range(16 // count)
    ]
    assert sorted(seen) == [(sample, n) for sample in range(34) for n in range(16)]


def test_an_excluded_document_is_blank_in_each_piece(tmp_path):
    path = write_records(tmp_path / "web.jsonl", [{"text": letter * 23} for letter in "abcd"])
    exclude = write_records(tmp_path / "exclude.jsonl", [{"file": path, "line": 2}])
    data = {"train": path, "exclude": exclude, "seq_len": 32}
    train = {"steps": 3, "batch_size": 1, "context_ramp": {"start": 8, "steps": 6}}
    config = write_config(tmp_path, data=data, train=train, schedule={"policy": "shuffle"})
    cli("export", config, "--tokens", tmp_path / "tokens")
    tokens = np.fromfile(tmp_path / "tokens.bin", np.uint16)
    assert bytes(sorted(tokens[tokens < 256].tolist())) == b"a" * 23 + b"c" * 23 + b"d" * 23


def test_check_describes_it_and_says_where_it_does_not_belong(run, tmp_path):
    config = config_in(tmp_path)
    report = cli("check", config)
    assert "context: rows of 4, 8 tokens; the full length from step 7 on" in report
    assert "context_ramp" not in report
    assert "is for fresh weights" in cli("check", config, f"--set=model.checkpoint={run}")
    chats = [
        f"--set=data.train={write_chats(tmp_path / 'chats.jsonl', 9)}",
        "--set=data.seq_len=64",
    ]
    assert "conversations, which are never cut" in cli("check", config, *chats)
    staged = cli("check", config, "--set=stages=[{name: one}, {name: two}]")
    assert staged.count("context: rows") == 1
