"""Reading `data.exclude` and `train.skip_steps`, and finding repeats."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from d3ds.config.loading import load_config
from d3ds.data.samples.masking import in_repeats
from d3ds.data.samples.sample import IGNORED
from d3ds.errors import D3dsError
from d3ds.job.job import Job
from tests.support.runs import write_config, write_records


@given(st.lists(st.integers(0, 1), max_size=60), st.integers(2, 5))
def test_repeats_are_those_that_a_search_finds(tokens, copies):
    expected = np.zeros(len(tokens), bool)
    for n in range(1, 14):
        for start in range(len(tokens) - n * copies + 1):
            if tokens[start : start + n * copies] == tokens[start : start + n] * copies:
                expected[start : start + n * copies] = True
    assert in_repeats(np.array(tokens), copies).tolist() == expected.tolist()


def trained_text(folder, exclude, records, **data):
    """The targets of all samples in a row."""
    write_records(folder / "web.jsonl", records)
    (folder / "exclude.jsonl").write_bytes(exclude)
    data |= {"train": "web.jsonl", "exclude": "exclude.jsonl", "valid": []}
    job = Job(load_config(write_config(folder, data=data, train={"batch_size": 1})), 1)
    corpus = job.listed[0].corpus
    labels = np.concatenate([corpus[index].labels for index in range(len(corpus))])
    return bytes(labels[(labels != IGNORED) & (labels < 256)].tolist()).decode()


ENTRY = '{"file": "web.jsonl", "line": 2}'
TEXTS = [{"text": letter * 23} for letter in "abcd"]


@pytest.mark.parametrize(
    "exclude",
    [
        ENTRY.encode(),
        f"\ufeff{ENTRY}\r\n\r\n{ENTRY}\r\n".encode(),
        f"{ENTRY}\n".encode("utf-16"),
        b'{"line": "2", "file": "./web.jsonl"}',
        '{"step": 9, "file": "web.jsonl", "line": 2.0, "text": "x\u2028y"}'.encode(),
    ],
)
def test_a_list_is_read_however_it_was_saved(tmp_path, monkeypatch, exclude):
    monkeypatch.chdir(tmp_path)
    assert trained_text(tmp_path, exclude, TEXTS) == "a" * 23 + "c" * 23 + "d" * 23


def test_an_empty_list_excludes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "b" * 23 in trained_text(tmp_path, b"", TEXTS)


@pytest.mark.parametrize("packing", [False, True])
def test_a_conversation_is_excluded_and_its_neighbours_are_not(tmp_path, monkeypatch, packing):
    monkeypatch.chdir(tmp_path)
    chats = [{"question": "?", "answer": letter * 5} for letter in "XYZ"]
    text = trained_text(tmp_path, ENTRY.encode(), chats, seq_len=128, packing=packing)
    assert (text.count("X"), text.count("Y"), text.count("Z")) == (5, 0, 5)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"file": "web.jsonl", "line": 5}, "no document that is trained on begins at line 5"),
        ({"file": "wbe.jsonl", "line": 2}, "there is no file wbe.jsonl"),
        ({"file": "web.jsonl", "line": 0}, "write one document to a line"),
        ({"file": "web.jsonl"}, "write one document to a line"),
        ([1, 2], "write one document to a line"),
    ],
)
def test_a_bad_entry_is_named_by_its_line(tmp_path, monkeypatch, entry, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(D3dsError, match=f"exclude.jsonl, line 2: {message}"):
        trained_text(tmp_path, f"{ENTRY}\n{json.dumps(entry)}".encode(), TEXTS)


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("old.jsonl", "".join(json.dumps(record) + "\n" for record in TEXTS), 2),
        ("old.jsonl", "".join(json.dumps(record) + "\n\n" for record in TEXTS), 3),
        ("old.csv", "text\n" + "".join(record["text"] + "\n" for record in TEXTS), 3),
    ],
)
def test_an_entry_applies_to_a_copy_of_its_file(tmp_path, monkeypatch, name, content, line):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(content)
    entry = json.dumps({"file": name, "line": line}).encode()
    assert trained_text(tmp_path, entry, TEXTS) == "a" * 23 + "c" * 23 + "d" * 23


def test_an_entry_for_a_file_that_is_not_trained_on_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_records(tmp_path / "other.jsonl", TEXTS[:3])
    with pytest.raises(D3dsError, match=r"line 1: data.train reads neither other\.jsonl nor"):
        trained_text(tmp_path, ENTRY.replace("web", "other").encode(), TEXTS)


@pytest.mark.parametrize(
    ("text", "ranges"),
    [
        ("7", [(7, 7)]),
        ("100-200", [(100, 200)]),
        ("[100 - 200, 7]", [(7, 7), (100, 200)]),
        ("[[100, 200]]", [(100, 200)]),
        ("[100, 200]", "write 100-200 for a range"),
        ("200-100", "write steps from 1"),
        ("0", "write steps from 1"),
    ],
)
def test_steps_to_skip(tmp_path, text, ranges):
    config, override = write_config(tmp_path), f"train.skip_steps={text}"
    if isinstance(ranges, str):
        with pytest.raises(D3dsError, match=f"train.skip_steps: {ranges}"):
            load_config(config, [override])
    else:
        assert load_config(config, [override]).train.skip_steps == ranges
