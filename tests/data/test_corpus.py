import json
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from d3ds.data.samples.corpus import Corpus
from d3ds.data.tokens import cache
from d3ds.data.tokens.mapped import MAX_OPEN_FILES
from d3ds.errors import D3dsError

TEXT = [{"text": "one two three"}, {"text": "four five"}]
CHAT = [{"prompt": "Hi", "completion": "Hello"}]


def stream(dataset):
    return [token for index in range(len(dataset)) for token in dataset[index].input_ids.tolist()]


def python(code, *arguments):
    prelude = (
        "import sys; from d3ds.config.data import DataConfig; from d3ds.console import show_logs\n"
        "from d3ds.data.samples.corpus import open_parts\n"
        "from d3ds.data.tokens.tokenizer import load_tokenizer\n"
        "show_logs(); c = DataConfig(train=sys.argv[1], cache=sys.argv[2], seq_len=4)\n"
        "[part] = open_parts(c.train, c, load_tokenizer('bytes'), vocab_size=257)\n"
    )
    command = [sys.executable, "-c", prelude + code, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.fixture
def tokenised(monkeypatch):
    """The shards that had to be tokenised."""
    calls, prepare = [], cache.prepare
    monkeypatch.setattr(cache, "prepare", lambda *a, **k: (calls.extend(a[0]), prepare(*a, **k)))
    return calls


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.lists(st.text(min_size=1), min_size=1, max_size=3), min_size=1, max_size=3),
    st.data(),
)
def test_samples_are_the_documents_of_all_shards_in_a_row(write, parts, shards, data):
    expected = [token for shard in shards for text in shard for token in [*text.encode(), 256]]
    seq_len = data.draw(st.integers(2, len(expected)))
    paths = [write(f"a.{i}.jsonl", [{"text": t} for t in texts]) for i, texts in enumerate(shards)]
    [part] = parts(*paths, seq_len=seq_len)
    assert stream(part) == expected[: len(expected) // seq_len * seq_len]
    assert part[-1].labels.tolist() == part[len(part) - 1].input_ids.tolist()
    assert (part.stats.documents, part.stats.tokens) == (sum(map(len, shards)), len(expected))
    with pytest.raises(IndexError):
        part[len(part)]


def test_real_text_gets_the_ids_of_transformers(shared_data, parts, gpt2, monkeypatch):
    from transformers import AutoTokenizer

    monkeypatch.setattr(
        "d3ds.data.tokens.prepare._BATCH_CHARS", 10000
    )  # many at once, kept in order
    path = shared_data / "pretrain" / "code.valid.jsonl"
    texts = [json.loads(line)["text"] for line in path.read_bytes().splitlines()]
    rows = AutoTokenizer.from_pretrained(gpt2.name)(texts).input_ids
    expected = [token for row in rows for token in [*row, 50256]]
    [part] = parts(path, tokenizer=gpt2, seq_len=512)
    assert stream(part) == expected[: len(expected) // 512 * 512]


def test_parts_are_named_and_weighted(write, parts, tmp_path):
    for name, size in [("b.0", 7), ("b.1", 15), ("a.train", 7), ("x/c", 3), ("x/d", 3)]:
        write(f"{name}.jsonl", [{"text": (name * size)[:size]}])
    found = parts(
        {"path": tmp_path / "*.jsonl", "weight": 8},
        {"path": tmp_path / "x", "name": "rest", "weight": 1},
    )
    assert [(p.name, len(p), p.weight) for p in found] == [("a", 2, 2), ("b", 6, 6), ("rest", 2, 1)]
    with pytest.raises(D3dsError, match="has no weight"):
        parts({"path": tmp_path / "x", "weight": 1}, tmp_path / "b.0.jsonl")


def test_a_domain_field_splits_an_entry(write, parts, tmp_path):
    for name, rows in {"0": [("aaa", "web"), ("bbb", "code")], "1": [("ccc", "web")]}.items():
        write(f"{name}.jsonl", [{"text": text, "meta": {"Set": domain}} for text, domain in rows])
    entry = {"path": tmp_path / "*.jsonl", "domain_field": "meta.set"}
    assert {part.name: stream(part) for part in parts(entry)} == {
        "code": [*b"bbb", 256],
        "web": [*b"aaa", 256, *b"ccc", 256],
    }
    assert [part.name for part in parts(entry | {"name": "pile"})] == ["pile/code", "pile/web"]


def test_a_field_of_ids_is_refused_as_domains(write, parts):
    path = write("a.jsonl", [{"text": "abc", "id": number} for number in range(1002)])
    with pytest.raises(D3dsError, match=r"line 1001: .* too many for domains"):
        parts({"path": path, "domain_field": "id"}, skip_broken=True)


def test_a_folder_of_text_is_one_part(write, parts, tmp_path):
    for name, text in {"b.txt": "bbb", "a/z.md": "aaa", ".git/x": "no", "empty.txt": ""}.items():
        write(f"notes/{name}", text)
    [part] = parts(tmp_path / "notes")
    assert (part.name, stream(part)) == ("notes", [*b"aaa", 256, *b"bbb", 256])


def test_the_readme_of_a_data_set_is_not_data(write, parts, tmp_path):
    write("set/README.md", "About this data set")
    write("set/train.jsonl", TEXT)
    assert [part.name for part in parts(tmp_path / "set")] == ["train"]


def test_a_corpus_mixes_text_and_conversations(write, parts):
    text, chat = parts(write("a.jsonl", TEXT), write("b.jsonl", CHAT), seq_len=24)
    corpus = Corpus([text, chat])
    assert stream(corpus) == stream(text) + stream(chat)
    assert stream(pickle.loads(pickle.dumps(corpus))) == stream(corpus)
    assert corpus[np.int64(1)].labels[0] == -100
    assert corpus.fingerprint != Corpus([chat, text]).fingerprint


def test_bad_sources_are_named(write, parts, tmp_path):
    (tmp_path / "void").mkdir()
    text = write("a.jsonl", TEXT)
    cases = [
        ([tmp_path / "b.jsonl"], {}, r"b\.jsonl: there is no such file"),
        ([tmp_path / "*.csv"], {}, r"\.csv: no file matches"),
        ([tmp_path / "void"], {}, "void: the folder is empty"),
        ([write("e.jsonl", "")], {}, r"e\.jsonl: it is empty"),
        ([text], {"seq_len": 25}, r"a\.jsonl .* 24 tokens are too few"),
        ([text], {"vocab_size": 256}, r"a\.jsonl: token id 256 is beyond the vocabulary of 256"),
        ([write("c.jsonl", CHAT)], {}, r"c\.jsonl .* none of its 1 conversations has an answer"),
        ([text, write("a.chat.jsonl", CHAT)], {}, r"a\.jsonl has plain text and .*a\.chat"),
        ([text], {"cache": text}, "cannot write"),
    ]
    for sources, options, message in cases:
        with pytest.raises(D3dsError, match=message):
            parts(*sources, **options)


def test_skipped_and_empty_records_are_counted_from_the_cache_too(write, parts):
    path = write("a.jsonl", [*TEXT, {"text": ""}, {"text": 1}, []])
    for _ in range(2):
        stats = parts(path, skip_broken=True)[0].stats
        assert (stats.documents, stats.dropped, stats.skipped) == (2, 1, 2)
    with pytest.raises(D3dsError, match="line 4"):
        parts(path)


def test_moved_data_is_recognised_and_changed_data_is_not(write, parts, tokenised, monkeypatch):
    monkeypatch.setattr(cache, "SETTLED_SECONDS", 0)
    path = write("a.jsonl", TEXT)
    [first] = parts(path)
    moved = shutil.copy(path, path.with_name("other.jsonl"))
    assert parts(moved)[0].fingerprint == first.fingerprint
    assert parts(path, seq_len=5)[0].fingerprint != first.fingerprint
    assert len(tokenised) == 1
    assert parts(write("b.json", json.dumps(TEXT)))[0].fingerprint == first.fingerprint
    times = path.stat()
    path.write_text(path.read_text().replace("two", "owt"))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert parts(path)[0].fingerprint != first.fingerprint


def test_untouched_files_are_not_read_again(write, parts, monkeypatch):
    monkeypatch.setattr(cache, "SETTLED_SECONDS", 0)
    path = write("a.jsonl", TEXT)
    [first] = parts(path)
    for reader in ("_digest_of_files", "hash_files", "prepare"):
        monkeypatch.delattr(cache, reader)
    assert stream(parts(path)[0]) == stream(first)


@pytest.mark.parametrize("pattern", ["*.bin", "*.idx", "*.mask", "*.manifest", "*.members"])
def test_a_damaged_cache_is_made_again(write, parts, tmp_path, pattern):
    path = write("a.jsonl", CHAT * 2)
    expected = stream(parts(path, seq_len=64)[0])
    [file] = (tmp_path / ".cache").rglob(pattern)
    file.write_bytes(file.read_bytes()[:-3])
    assert stream(parts(path, seq_len=64)[0]) == expected


def test_one_of_several_ranks_tokenises(write, tmp_path):
    path = write("a.jsonl", TEXT * 10000)
    ranks = [python("print(part.fingerprint, len(part))", path, tmp_path / "c") for _ in range(3)]
    outputs, logs = zip(*(rank.communicate() for rank in ranks), strict=True)
    assert len(set(outputs)) == 1
    assert outputs[0].split()[1] == "60000"
    assert "".join(logs).count("tokenising") == 1


def test_byte_text_imports_no_heavy_library(write, tmp_path):
    code = "part[0]; print({'torch', 'transformers', 'pyarrow'} & set(sys.modules))"
    assert python(code, write("a.jsonl", TEXT), tmp_path / "c").communicate()[0] == "set()\n"


def test_many_shards_hold_few_descriptors(write, parts, tmp_path):
    count = MAX_OPEN_FILES + 10
    for number in range(count):
        write(f"set/a.{number:03}.jsonl", [{"text": f"{number:03}"}])
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    tokens = stream(parts(tmp_path / "set")[0])
    assert tokens == [token for n in range(count) for token in [*f"{n:03}".encode(), 256]]
    assert len(os.listdir("/dev/fd")) - before <= MAX_OPEN_FILES  # noqa: PTH208
