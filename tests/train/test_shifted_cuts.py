"""`data.shift_cuts`: each epoch has all of a source's tokens once, cut at new places."""

import json
from collections import Counter

import numpy as np
import pytest

from d3ds.store.contents import ledger
from tests.support.engines import logged_messages
from tests.support.paper_runs import train_on_paper
from tests.support.runs import GPT2, cli, write_records

LENGTH, SAMPLES = 16, 6
EOS = "~"
TEXTS = ["".join(map(chr, range(first, first + 23))) for first in (33, 56, 79, 102)]
"""No letter comes twice, so a row's text tells where it lies."""
STREAM = EOS.join(TEXTS) + EOS


def config_in(folder, data=(), train=(), **sections):
    path = write_records(folder / "web.jsonl", [{"text": text} for text in TEXTS])
    return {
        "model": GPT2 | {"settings": GPT2["settings"] | {"n_positions": 128}},
        "data": {"train": str(path), "seq_len": LENGTH, **dict(data)},
        "train": {"epochs": 4, "batch_size": 2, "checkpoint_every": 1, **dict(train)},
        "schedule": {"policy": "balance", "window": 3},
        "output": str(folder / "run"),
    } | sections


def trained(config, **keywords):
    """Train, and return the text of each row that the loop was given."""
    rows = []

    def note(step, stage, scheduler):
        window = scheduler._planner.position.window
        for row in window.samples[scheduler.step - window.first_step].tolist():
            tokens = stage.corpus[row].input_ids
            rows.append("".join(chr(token) if token < 256 else EOS for token in tokens))

    train_on_paper(config, on_step=note, **keywords)
    return rows


def cut_at(offset):
    text = STREAM[offset:] + STREAM[:offset]
    return sorted(text[first : first + LENGTH] for first in range(0, len(text), LENGTH))


def by_epoch(rows):
    return [sorted(rows[first : first + SAMPLES]) for first in range(0, len(rows), SAMPLES)]


@pytest.mark.parametrize("pool", [1, 2])
def test_each_epoch_is_cut_at_another_offset(tmp_path, pool):
    config = config_in(tmp_path, schedule={"policy": "balance", "window": 3, "pool": pool})
    rows = trained(config, until=4) + trained(config)
    assert by_epoch(rows) == [cut_at(offset) for offset in (0, 8, 4, 12)]
    assert [entry.get("shifts") for entry in ledger(tmp_path / "run")][2:4] == [None, [1, 1]]


def test_pieces_of_shifted_samples_hold_each_token_once_an_epoch(tmp_path):
    config = config_in(tmp_path, train={"context_ramp": {"start": 4, "steps": 11}})
    text = "".join(trained(config))
    epochs = [text[first : first + len(STREAM)] for first in range(0, len(text), len(STREAM))]
    assert list(map(Counter, epochs)) == [Counter(STREAM)] * 4


@pytest.mark.parametrize(
    "change",
    [
        {"data": {"shift_cuts": False}},
        {"order": {"method": "sort", "score": "compression"}},
        {"schedule": {"policy": "tests.order.entry_points:EveryOther", "oversample": 2}},
    ],
)
def test_the_cuts_stay_where_that_is_asked_or_something_names_the_samples(tmp_path, change):
    assert set(trained(config_in(tmp_path, **change))) <= set(cut_at(0))


def test_turning_it_off_finishes_the_epoch_first(tmp_path):
    rows = trained(config_in(tmp_path), until=4)
    rows += trained(config_in(tmp_path, data={"shift_cuts": False}), amend=True)
    assert by_epoch(rows) == [cut_at(offset) for offset in (0, 8, 0, 0)]


def test_another_length_ends_a_shifted_epoch_and_says_so(tmp_path):
    train = {"epochs": None, "steps": 10}
    trained(config_in(tmp_path, train=train), until=4)
    with logged_messages() as messages:
        rows = trained(config_in(tmp_path, {"seq_len": 8}, train), amend=True)
    assert Counter("".join(rows)) == Counter(STREAM)
    assert any("'web' begins a new epoch" in message for message in messages)


def test_a_stage_is_not_shifted_before_one_of_another_length(tmp_path):
    stages = [
        {"name": "short"},
        {"name": "shorter", "data": {"seq_len": 8}},
    ]
    rows = trained(config_in(tmp_path, train={"epochs": None, "steps": 4}, stages=stages))
    assert Counter("".join(rows)) == Counter(STREAM * 2)


def test_show_and_export_give_the_shifted_text_less_what_is_excluded(tmp_path):
    exclude = write_records(tmp_path / "out.jsonl", [{"file": f"{tmp_path}/web.jsonl", "line": 3}])
    config = config_in(tmp_path, data={"exclude": str(exclude)}, train={"epochs": None, "steps": 9})
    rows, run = trained(config), tmp_path / "run"
    assert not set("".join(rows)) & set(TEXTS[2])
    shown = [
        json.loads(line)
        for step in range(1, 10)
        for line in cli("show", run, "--step", step).splitlines()
    ]
    assert {entry.get("shift", 0) for entry in shown} == {0, 1, 2, 3}
    for entry, row in zip(shown, rows, strict=True):
        assert entry["text"].replace("<|endoftext|>", "") == row.replace(EOS, "")
        lines = [1 + (ord(part[0]) - 33) // 23 for part in row.split(EOS) if part]
        assert set(lines) <= {document["line"] for document in entry["documents"]} <= {1, 2, 4}
    cli("export", run, "--tokens", tmp_path / "tokens", "--index", tmp_path / "ids.npy")
    tokens = np.fromfile(tmp_path / "tokens.bin", np.uint16)
    assert bytes(tokens[tokens < 256].tolist()).decode() == "".join(rows).replace(EOS, "")
    assert np.load(tmp_path / "ids.npy").tolist() == [entry["samples"] for entry in ledger(run)]
