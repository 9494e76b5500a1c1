"""Folders and globs: nothing is trained by accident."""

import glob
import gzip
import json
import os

import pytest

from d3ds.data.readers.sources import find_shards
from d3ds.errors import D3dsError
from tests.support.runs import cli

GOOD = [{"text": "good text"}]
PATTERNS = ["set", "set/*", "set/**", "set/**/*"]


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("data", ["a.jsonl", "a.txt"])
def test_backups_and_logs_are_left_out_by_name(write, texts, warned, tmp_path, data, pattern):
    write(f"set/{data}", GOOD if data == "a.jsonl" else "good text")
    leftovers = [f"{data}~", f"{data}.bak", f"#{data}#", "b.jsonl.part", "b.bak.jsonl"]
    for name in [*leftovers, "download.log", "MD5SUMS", "README.md"]:
        path = write(f"set/{name}", [{"text": "stray"}])
        assert texts(tmp_path / pattern) == ["good text"]
        assert (f"set/{name}" in warned()) == (name in leftovers or data == "a.txt")
        assert texts(path) == ["stray"]
        path.unlink()


def test_logs_and_scripts_are_data_where_there_is_nothing_else(write, texts, warned, tmp_path):
    write("logs/a.log", "first log")
    write("code/a.py", "print(1)")
    write("code/b.txt", "notes")
    assert texts(tmp_path / "logs", tmp_path / "code") == ["first log", "print(1)", "notes"]
    assert not warned()
    write("set/download.py", "print(1)")
    assert texts(write("set/c.jsonl", GOOD).parent) == ["good text"]


@pytest.mark.parametrize("name", ["README.md", "a.txt.part"])
def test_a_failed_download_is_no_data(write, texts, tmp_path, name):
    path = write(f"set/{name}", "some text")
    for pattern in PATTERNS:
        with pytest.raises(D3dsError, match=f"has no data, only .*{name}"):
            texts(tmp_path / pattern)
    assert texts(tmp_path / f"set/*{path.suffix}") == ["some text"]


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("other", ["NOTES.txt", "a.jsonl.1", "a.bin"])
def test_a_folder_holds_one_kind_of_file(write, texts, tmp_path, pattern, other):
    write("set/a.jsonl", GOOD)
    write(f"set/{other}", "some text.")
    with pytest.raises(D3dsError, match=rf"mixes .*set/{other}\)"):
        texts(tmp_path / pattern)
    assert texts(tmp_path / "set/*.jsonl") == ["good text"]


def test_text_in_a_folder_of_its_own_is_read_with_records(write, texts, tmp_path):
    write("set/web/a.jsonl", GOOD)
    write("set/books/a.txt", "a book")
    assert texts(tmp_path / "set") == ["good text", "a book"]
    write("set/NOTES.txt", "some notes")
    with pytest.raises(D3dsError, match=r"mixes .*set/NOTES\.txt"):
        texts(tmp_path / "set")


@pytest.mark.parametrize("pattern", ["set", "set/**/*.jsonl", "set/*/*.jsonl"])
def test_a_folder_that_cannot_be_listed_is_refused(write, tmp_path, monkeypatch, pattern):
    write("set/open/a.jsonl", GOOD)
    write("set/shut/b.jsonl", GOOD)
    tmp_path.chmod(0o755)
    (tmp_path / "set/shut").chmod(0)
    monkeypatch.chdir(tmp_path)
    user = os.geteuid()
    os.seteuid(user or 65534)  # root may list any folder
    try:
        with pytest.raises(D3dsError, match="cannot read set/shut: Permission denied"):
            find_shards(pattern)
    finally:
        os.seteuid(user)
        (tmp_path / "set/shut").chmod(0o755)


@pytest.mark.parametrize("pattern", [*PATTERNS, "set/**/*.jsonl"])
def test_links_lead_neither_round_nor_out_nor_to_a_file_twice(write, texts, tmp_path, pattern):
    write("valid.jsonl", [{"text": "held out"}])
    write("set/inner/web.jsonl", GOOD)
    write("elsewhere/more.jsonl", [{"text": "more text"}])
    links = {"up": "..", "up2": "..", "inner/up": "..", "inner/top": "../..", "again": "inner"}
    links |= {"alias.jsonl": "inner/web.jsonl", "more": "../elsewhere", "more2": "../elsewhere"}
    for name, target in links.items():
        (tmp_path / "set" / name).symlink_to(target)
    (tmp_path / "elsewhere" / "back").symlink_to("../set")
    assert sorted(texts(tmp_path / pattern)) == ["good text", "more text"]
    assert "set/inner/web.jsonl" in str([s.files for s in find_shards(str(tmp_path / pattern))])


@pytest.mark.parametrize(
    "pattern", ["**/*.jsonl", "*/**/a.*", "**/b/**/*.jsonl", "b/**", "[*]*/**"]
)
def test_a_recursive_glob_matches_as_python_s_does(write, tmp_path, monkeypatch, pattern):
    for name in ["a", "b/a", "b/b/a", "b/c/d/e", "*[1]/a", ".git/a", "b/.a"]:
        write(f"{name}.jsonl", GOOD)
    monkeypatch.chdir(tmp_path)
    expected = set(filter(os.path.isfile, glob.glob(pattern, recursive=True)))  # noqa: PTH207
    assert sorted(str(shard.origin) for shard in find_shards(pattern)) == sorted(expected)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("b.jsonl", ""),
        ("b.jsonl.gz", gzip.compress(b"\n")),
        ("b.json", "[]"),
        ("b.csv", "id,text\n"),
        ("b.parquet", ""),
        ("b.jsonl", [{"text": ""}]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_empty_shard_among_good_ones_is_a_warning(write, texts, warned, tmp_path, name, content):
    good, empty = write("set/a.jsonl", GOOD), write(f"set/{name}", content)
    for sources in ([tmp_path / "set"], [empty, good]):
        assert texts(*sources) == ["good text"]
        assert f"set/{name}: it is empty" in warned()
    counts = cli("prepare", empty, good, "--output", tmp_path / "out", "--tokenizer", "bytes")
    assert json.loads(counts)["documents"] == 1
    for sources in ([empty], [{"path": good, "weight": 1}, {"path": empty, "weight": 1}]):
        with pytest.raises(D3dsError, match=f"{name}: it is empty"):
            texts(*sources)


def test_an_unknown_home_is_a_missing_file():
    with pytest.raises(D3dsError, match="no such file"):
        find_shards("~nobody-of-that-name/a.jsonl")


def test_a_wildcard_passes_through_no_link_above_and_no_backup(write, texts, warned, tmp_path):
    write("valid.jsonl", [{"text": "held out"}])
    write("set/web/a.jsonl", GOOD)
    write("set/web.bak/a.jsonl", [{"text": "an old text"}])
    (tmp_path / "set" / "up").symlink_to("..")
    assert texts(tmp_path / "set/*/*.jsonl") == ["good text"]
    assert "set/web.bak" in warned()
    assert texts(tmp_path / "set/web.bak/*") == ["an old text"]


def test_a_link_into_a_hidden_folder_is_followed(write, texts, tmp_path):
    write("set/.versions/3/a.jsonl", GOOD)
    (tmp_path / "set" / "current").symlink_to(".versions/3")
    assert texts(tmp_path / "set") == ["good text"]
