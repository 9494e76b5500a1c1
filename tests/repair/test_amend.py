"""`d3ds train --amend` on real ranks, and what reads an amended run."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
import yaml

from d3ds import open_run
from d3ds.config.loading import load_config
from d3ds.errors import D3dsError
from d3ds.job.job import Job
from d3ds.run.timeline import read_timeline
from d3ds.store.contents import ledger
from d3ds.store.watched import WatchLog
from tests.released.cases import FIRST, unpack
from tests.released.test_stored_runs import assert_none_lost_or_repeated
from tests.repair.conftest import write_plain_config
from tests.support.runs import (
    assert_equal_to_rounding,
    cli,
    samples_of,
    snapshot,
    train_in,
    train_on_rank,
    write_records,
    write_text,
)


def shown(run, step):
    return [json.loads(line) for line in cli("show", run, "--step", step).splitlines()]


def amend_everything(config):
    """Digits go, and symbols come; three letters' documents are excluded; step 7 is skipped."""
    data, values = config.parent / "data", yaml.safe_load(config.read_text())
    letters = str(data / "letters.train.jsonl")
    symbols = write_text(data / "symbols.jsonl", "#$%", 30)
    lines = [{"file": letters, "line": line} for line in range(1, 9)]
    values["data"]["train"] = [{"path": symbols, "weight": 2}, {"path": letters, "weight": 1}]
    values["data"]["exclude"] = write_records(data / "exclude.jsonl", lines)
    values["train"] |= {"batch_size": 6, "skip_steps": 7, "micro_batch_size": 1}
    config.write_text(yaml.safe_dump(values))


@pytest.fixture(scope="module")
def amended(ranks, finished_run, tmp_path_factory):
    """After step 4, which is the first of its window."""
    folder = tmp_path_factory.mktemp("amended")
    shutil.copytree(finished_run, folder / "run")
    cli("rewind", folder / "run", "--step", 4)
    config = write_plain_config(folder)
    amend_everything(config)
    log = ranks[1].first(train_on_rank, config, amend=True)
    assert "from step 5 on" in log and "finished 12" in log
    return folder / "run"


def test_the_ledger_and_show_follow_the_amendment(amended, finished_run):
    assert samples_of(amended)[:4] == samples_of(finished_run)[:4]
    assert [entry["step"] for entry in ledger(amended) if entry.get("skipped")] == [7]
    early, late = (
        [s for step in steps for s in shown(amended, step)]
        for steps in ([1, 2, 3, 4], range(5, 13))
    )
    assert {sample["source"] for sample in early} == {"letters", "digits"}
    assert all(len(sample["documents"]) == 1 for sample in early)
    assert Counter(sample["source"] for sample in late) == {"symbols": 32, "letters": 16}
    letters = Counter(sample["sample"] for sample in early + late if sample["source"] == "letters")
    assert letters.keys() >= set(range(8, 17))
    assert np.ptp([letters[sample] for sample in range(8, 17)]) <= 1
    assert all(sample["sample"] >= 8 and sample["text"] and sample["loss"] for sample in late)
    run = open_run(amended)
    assert run.ledger.shape == (12, 6) and run.sources == ["letters", "digits", "symbols"]
    assert run.windows()[:3] == [range(3), range(3, 4), range(4, 7)]
    assert (amended / "report.html").exists()


def test_it_resumes_on_other_ranks_with_or_without_the_flag(ranks, config, amended):
    run = config.parent / "run"
    cli("rewind", run, "--step", 4)
    amend_everything(config)
    assert "Interrupted" in ranks[2].first(train_on_rank, config, amend=True, crash_at=5)
    assert "stopped after step 7" in ranks[2].first(train_on_rank, config, stop_at=8)
    assert "finished" in ranks[1].first(train_on_rank, config, amend=True)
    assert_equal_to_rounding(run, amended)
    assert len(json.loads((run / "run.json").read_text())["amendments"]) == 1


def test_a_removed_source_may_stay_in_the_list_of_exclusions(config):
    data = config.parent / "data"
    entry = {"file": str(data / "digits.train.jsonl"), "line": 1}
    listed = write_records(data / "exclude.jsonl", [entry])
    settings = [f"data.train={data / 'letters.train.jsonl'}", f"data.exclude={listed}"]
    assert Job(load_config(config, settings), ranks=1).listed[0].history[-1].masks.excluded == {}
    with pytest.raises(D3dsError, match="this excludes nothing"):
        Job(load_config(config, [*settings, f"output={config.parent / 'new'}"]), ranks=1)


def test_a_replay_follows_it_through_a_stop(ranks, amended, tmp_path):
    config = write_plain_config(tmp_path)
    replay = f"schedule={{policy: replay, replay_from: {amended}}}"
    assert "stopped after step 4" in ranks[1].first(train_on_rank, config, replay, stop_at=4)
    assert "finished" in ranks[1].first(train_on_rank, config, replay)
    assert list(ledger(tmp_path / "run")) == list(ledger(amended))
    assert_equal_to_rounding(tmp_path / "run", amended)


def test_export_writes_what_was_trained(amended, tmp_path):
    cli("export", amended, "--index", tmp_path / "ids.npy", "--tokens", tmp_path / "tokens")
    steps = [step for step in range(1, 13) if step != 7]
    samples = [sample for step in steps for sample in shown(amended, step)]
    assert np.load(tmp_path / "ids.npy").tolist() == [sample["sample"] for sample in samples]
    tokens = np.fromfile(tmp_path / "tokens.bin", np.uint16).reshape(-1, 16)
    texts = [bytes(row[row < 256].tolist()).decode() for row in tokens]
    assert texts == [sample["text"].replace("<|endoftext|>", "") for sample in samples]
    with pytest.raises(D3dsError, match="export that run, not its config"):
        cli("export", amended.parent / "config.yaml", "--index", tmp_path / "planned.npy")


def test_a_damaged_checkpoint_under_an_amendment_needs_the_flag_again(ranks, config):
    run = config.parent / "run"
    cli("rewind", run, "--step", 4)
    change = "train.batch_size=2"
    assert "Interrupted" in ranks[1].first(train_on_rank, config, change, amend=True, crash_at=2)
    next((run / "checkpoints" / "step-00000004").glob("*.pt")).write_bytes(b"PK")
    assert "Add --amend" in ranks[1].first(train_on_rank, config, change)
    assert "from step 3 on" in ranks[1].first(train_on_rank, config, change, amend=True)
    assert list(map(len, samples_of(run))) == [4] * 2 + [2] * 10
    assert len({index for step in samples_of(run) for index in step}) == 28


def test_watch_follows_a_new_source_a_skipped_step_and_a_rewind(ranks, tmp_path):
    config, run = write_plain_config(tmp_path), tmp_path / "run"
    watch = ["schedule.watch=true", "schedule.watch_dim=1024", "train.steps=8"]

    def watched():
        log = WatchLog.find(run / "sketches.zarr")
        return log.norms.mapped()["step"].tolist(), next(log.periods(8))["samples"].tolist()

    assert "finished" in ranks[1].first(train_on_rank, config, *watch)
    original, plain = watched(), config.read_text()
    cli("rewind", run, "--step", 4)
    amend_everything(config)
    assert "finished" in ranks[1].first(train_on_rank, config, *watch, amend=True)
    sources = np.delete(open_run(run).ledger_sources, 6, axis=0)
    assert watched() == ([0, 1, 2, 3, 4, 5, 7], np.bincount(sources[sources >= 0]).tolist())
    assert len(WatchLog.find(run / "rewound/1/sketches.zarr").norms.mapped()) == 8
    cli("rewind", run, "--step", 4)
    config.write_text(plain)
    assert "finished" in ranks[1].first(train_on_rank, config, *watch)
    assert watched() == original


def assert_refused(config, message, *arguments):
    before = snapshot(config.parent / "run")
    with pytest.raises(D3dsError, match=message):
        cli("train", config, *arguments)
    assert snapshot(config.parent / "run") == before


def test_without_the_flag_the_refusal_names_each_change_and_the_flag(config):
    cli("rewind", config.parent / "run", "--step", 4)
    amend_everything(config)
    named = ["data.train has", r"batch_size has changed \(from 4 to 6", "exclude has", "steps has"]
    assert_refused(config, ".*".join([*named, "Add --amend to take that from step 5 on"]))
    before = snapshot(config.parent / "run")
    assert "amendment: data.train, " in cli("check", config, "--amend")
    assert snapshot(config.parent / "run") == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("train.seed=1", "train.seed has changed.*Only sources"),
        ("train.skip_steps=3-5", "step 3 is already trained.*rewind .* --step 2"),
    ],
)
def test_what_the_flag_cannot_take(config, change, message):
    assert_refused(config, message, "--amend", "--set", change)


def test_a_finished_run_is_not_amended(ranks, config):
    before = snapshot(config.parent / "run")
    log = ranks[1].first(train_on_rank, config, "train.batch_size=2", amend=True)
    assert "no step is left for the amendment" in log
    assert snapshot(config.parent / "run") == before


@pytest.mark.parametrize("flags", [[], ["--amend"]])
def test_an_edited_file_is_refused_with_a_pointer_to_exclude(config, flags):
    path = config.parent / "data" / "digits.train.jsonl"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[1:]))
    assert_refused(config, "--amend cannot.*'digits' has been edited.*data.exclude", *flags)


def test_a_new_run_from_its_checkpoint_trains_the_rest_of_the_epoch_first(ranks, config):
    run, new = config.parent / "run", config.parent / "new"
    start = f"model.checkpoint={run}/checkpoints/step-00000006", f"output={new}"
    sizes = "train.steps=5", "train.batch_size=2"
    assert "finished 5" in ranks[1].first(train_on_rank, config, *start, *sizes)
    assert sorted(np.concatenate(samples_of(run)[:6] + samples_of(new))) == list(range(34))


@pytest.mark.parametrize(("name", "step"), [("zero3-d3", 4), ("staged-conversations", 5)])
def test_a_run_of_the_first_release_can_be_amended(ranks, tmp_path, name, step):
    run, expected = tmp_path / "run", unpack(FIRST, name, tmp_path)
    changes = ["train.batch_size=2", "train.keep_checkpoints=99"]
    log = ranks[1].first(train_in, tmp_path, *changes, amend=True)
    assert "finished" in log
    entries = list(ledger(run))
    assert entries[:step] == expected[:step]
    assert {len(entry["samples"]) for entry in entries[step:]} == {2}
    stage = entries[step].get("stage")
    counts = Counter(
        i for entry in entries if entry.get("stage") == stage for i in entry["samples"]
    )
    _, size = read_timeline(run).stages[stage or ""]["sources"][0]
    assert np.ptp([counts[index] for index in range(size)]) <= 1
    assert all(sample["documents"] for sample in shown(run, 1) + shown(run, step + 1))
    cli("rewind", run, "--step", step)
    assert "finished" in ranks[1].first(train_in, tmp_path)
    assert_none_lost_or_repeated(run, expected)
