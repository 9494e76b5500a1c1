"""Version 1 of the rules gives what release 0.1.0 gave. The figures below are that release's."""

import bz2
import json

import numpy as np
import pytest

from d3ds.data.scores import read_per_sample, write_per_sample
from d3ds.errors import D3dsError
from tests.support.runs import cli

FINGERPRINTS = {
    "a": "e258427b158a666d3c53aa57c2b4f199",
    "b": "e258427b158a666d3c53aa57c2b4f199",
    "c": "2cff15e533a7a22e773bd1b22b80d8ab",
    "d": "6096cf5d2d2181c747712571b188e091",
    "e": "bd87ad4bc58305455180ec964d701a7c",
    "set": "c50e6e9ac5cbcfcaf080d499a2249dbd",
}
CACHE_ENTRIES = {"0839ffdf", "46bd6b30", "48de1ae6", "58834fa8", "821449d8"}


@pytest.fixture
def faulty(write, tmp_path):
    """A folder in which all but `a.jsonl` were misread."""
    write("set/a.jsonl", [{"text": "one two three"}, {"text": "four five"}])
    write("set/a.jsonl~", [{"text": "one two three"}])
    (tmp_path / "set" / "b.jsonl").symlink_to("a.jsonl")
    write("set/c.csv", "id,text,note\n1,Hello, world,\n")
    write("set/d.tsv", 'id\ttext\n1\t"open\n2\tclose"\n')
    write("set/download.log", "saved 2 files\n")
    write("set/README.md", "About\n")
    first, second = (bz2.compress(b'{"text": "%s"}\n' % t) for t in (b"first stream", b"second"))
    write("set/e.jsonl.bz2", first + b"X" + second[1:])
    return tmp_path / "set"


def test_the_old_rules_give_the_released_tokens_under_the_released_names(faulty, parts, tmp_path):
    assert {part.name: part.fingerprint for part in parts(faulty, rules=1)} == FINGERPRINTS
    entries = (tmp_path / ".cache" / "v1" / "tokens").glob("*.idx")
    assert {entry.name[:8] for entry in entries} == CACHE_ENTRIES


def test_old_tokens_in_the_cache_are_not_served_to_a_new_run(faulty, parts, texts):
    parts(faulty, rules=1)
    assert texts(faulty / "d.tsv") == ['"open', 'close"']
    with pytest.raises(D3dsError, match="damaged"):
        parts(faulty / "e.jsonl.bz2")


def test_scores_still_fit_where_the_tokens_are_the_same(faulty, parts, tmp_path):
    old = parts(faulty / "a.jsonl", faulty / "d.tsv", rules=1)
    write_per_sample(tmp_path / "s.npz", "scores", old, np.arange(sum(map(len, old))))
    same, changed = parts(faulty / "a.jsonl", faulty / "d.tsv")
    assert read_per_sample(tmp_path / "s.npz", "scores", [same]).tolist() == [*range(len(same))]
    with pytest.raises(D3dsError, match="by an earlier d3ds"):
        read_per_sample(tmp_path / "s.npz", "scores", [changed])


def test_released_token_files_of_conversations_open_with_a_warning(write, parts, warned, tmp_path):
    def prepare(source, name):
        cli("prepare", source, "--output", tmp_path / name, "--tokenizer", "bytes")
        return tmp_path / name

    prefix = prepare(write("a.jsonl", [{"prompt": "Hi", "completion": "Hello"}]), "old")
    [expected] = parts(prefix, seq_len=64)
    assert not warned()
    manifest = json.loads((tmp_path / "old.manifest").read_text())
    kept = {key: manifest[key] for key in ("tokenizer", "vocabulary", "template", "checksum")}
    write("old.manifest", json.dumps(kept | {"version": 1, "domains": manifest["domains"]}))
    for path in (prefix, prepare(prefix, "merged")):
        assert parts(path, seq_len=64)[0].fingerprint == expected.fingerprint
        assert f"{path.name} holds conversations as an earlier d3ds" in warned()
