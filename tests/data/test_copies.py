"""No file's documents are trained on twice, and none that are held out are trained on."""

import csv
import gzip
import io
import json
import os
import random
import shutil

import numpy as np
import pytest

from d3ds.config.loading import load_config
from d3ds.data.samples.exclusions import Exclusions
from d3ds.data.tokens.tokenizer import load_tokenizer
from d3ds.errors import D3dsError
from d3ds.job.job import Job
from tests.support.runs import cli, write_config

BYTES = load_tokenizer("bytes")
A, B = ["first of a", "second of a"], ["first of b", "second of b"]


def lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def table(texts):
    csv.writer(content := io.StringIO()).writerows([("id", "text"), *enumerate(texts)])
    return content.getvalue().encode()


FORMATS = {
    ".jsonl": lines,
    ".jsonl.gz": lambda texts: gzip.compress(lines(texts)),
    ".json": lambda texts: json.dumps([{"text": text} for text in texts], indent=1).encode(),
    ".csv": table,
}


def prepared(*inputs, output):
    cli("prepare", *inputs, "--output", output, "--tokenizer", "bytes")
    return output


def documents(parts):
    ids = [
        file.tokens[domain.first_token : domain.first_token + domain.tokens]
        for part in parts
        for file, domain, *_ in part.extents
    ]
    return BYTES.decode(np.concatenate(ids)).split("<|endoftext|>")[:-1]


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def trained(tmp_path):
    """The documents that each stage of a config trains on."""

    def trained(stages=None, **data):
        data = {"seq_len": 4, "valid": [], "cache": ".cache"} | data
        more = {"stages": stages} if stages else {}
        job = Job(
            load_config(write_config(tmp_path, data=data, train={"batch_size": 1}, **more)), 1
        )
        found = [documents(stage.corpus.parts) for stage in job.listed]
        return found if stages else found[0]

    return trained


@pytest.mark.parametrize("seed", range(8))
def test_a_folder_gives_each_distinct_file_once(write, texts, seed):
    """Files may begin alike, or be the start of another, without being copies."""
    draw, expected = random.Random(seed), {}
    for number in range(8):
        own, suffix = draw.choices(["aaaa", "bbbb"], k=draw.randint(1, 2)), draw.choice([*FORMATS])
        write(f"set/{number}{suffix}", FORMATS[suffix](own))
        expected[tuple(own)] = None
    assert len(expected) < 8
    expected = sorted(text for own in expected for text in own)
    for source in ("set", "set/*", prepared("set", output="out")):
        assert sorted(texts(source)) == expected


def test_a_source_is_the_same_with_copies_beside_it(write, parts):
    original = write("set/web.jsonl", lines(A))
    [alone] = parts("set")
    write("set/Copy of web.csv", table(A))
    write("set/web.jsonl.gz", gzip.compress(lines(A)))
    os.link(original, "set/web (1).jsonl")
    assert [(p.name, p.fingerprint) for p in parts("set")] == [("web", alone.fingerprint)]


def test_a_folder_of_text_gives_each_file_once(write, texts, parts):
    write("notes/a.txt", "some\nnotes")
    write("notes/z.txt", "others")
    [alone] = parts("notes")
    write("notes/a.txt.gz", gzip.compress(b"some\nnotes"))
    write("notes/old/a.txt", "some\r\nnotes".encode("utf-16"))
    assert parts("notes")[0].fingerprint == alone.fingerprint
    write("more/a.txt", "others")
    write("more/b.txt", "the rest")
    assert texts("notes", "more") == ["some\nnotes", "others", "the rest"]
    assert texts(prepared("notes", "more", output="out")) == ["some\nnotes", "others", "the rest"]


@pytest.mark.parametrize("narrow", ["set/sub", "set/sub/b.jsonl"])
def test_the_narrower_entry_gets_a_file_that_two_find(write, parts, narrow):
    write("set/a.jsonl", lines(A))
    write("set/sub/b.jsonl", lines(B))
    found = parts({"path": "set", "weight": 1}, {"path": narrow, "weight": 3})
    assert [(part.name, part.weight, documents([part])) for part in found] == [
        ("a", 1, A),
        ("b", 3, B),
    ]
    with pytest.raises(D3dsError, match=r"an entry has nothing but set/a\.jsonl"):
        parts("set", "set/**")


def test_a_file_that_is_listed_twice_is_read_twice(write, texts):
    assert texts(write("a.jsonl", lines(A)), "a.jsonl") == A + A


def test_prepared_tokens_are_known_by_the_files_that_they_are_of(write, texts):
    for name, own in {"a": A, "b": B, "c": ["one of c"]}.items():
        prepared(write(f"text/{name}.jsonl", lines(own)), output=f"tokens/{name}")
    merged = prepared("tokens/a", "text/b.jsonl", "text/a.jsonl", "tokens/b", output="tokens/ab")
    assert texts(merged) == A + B
    assert sorted(texts("tokens")) == sorted([*A, *B, "one of c"])
    assert texts(merged, "text") == [*A, *B, "one of c"]
    prepared("text/b.jsonl", "text/c.jsonl", output="tokens/bc")
    for read in (texts, lambda path: prepared(path, output="all")):
        with pytest.raises(D3dsError, match="prepared from some of the same documents"):
            read("tokens")


@pytest.mark.parametrize(
    ("key", "how"),
    [("target", "table"), *(("valid", how) for how in ("itself", "link", "archive", "prepared"))],
)
def test_a_held_out_file_in_a_training_folder_is_left_out(write, trained, tmp_path, key, how):
    write("set/a.jsonl", lines(A))
    held = write("set/b.jsonl" if how == "itself" else "held.jsonl", lines(B))
    if how == "link":
        (tmp_path / "set/b.jsonl").symlink_to(held)
    elif how != "itself":
        suffix = ".csv" if how == "table" else ".jsonl.gz"
        write(f"set/b{suffix}", FORMATS[suffix](B))
    held = prepared(held, output="held") if how == "prepared" else held
    for train in ("set", "set/*"):
        assert trained(train=train, **{key: str(held)}) == A


def test_held_out_text_is_taken_out_of_a_folder_of_text(write, trained):
    for name, text in {
        "a": "kept text",
        "valid/b": "held out",
        "c": "held out",
        "d": "last",
    }.items():
        write(f"set/{name}.txt", text)
    assert trained(train="set", valid="set/valid") == ["kept text", "last"]


def test_held_out_token_files_are_left_out(write, trained):
    for name, text in {"train": b"kept", "val": b"held", "val2": b"held"}.items():
        write(f"set/{name}.bin", np.array([*text, 256], "<u2").tobytes())
    assert trained(train="set", valid="set/val.bin") == ["kept"]


def test_the_way_that_a_held_out_file_is_read_does_not_hide_it(write, trained):
    write("set/a.jsonl", lines(A))
    write("set/b.jsonl", [{"text": "held out", "title": "its title"}])
    assert trained(train="set", valid={"path": "set/b.jsonl", "text_field": "title"}) == A


def test_no_stage_trains_on_what_another_holds_out(write, trained):
    write("set/a.jsonl", lines(A))
    write("set/b.jsonl", lines(B))
    write("c.jsonl", lines(["one of c"]))
    stages = [
        {"name": "first", "data": {"train": "set"}},
        {"name": "second", "data": {"train": "c.jsonl", "valid": "set/b.jsonl"}},
    ]
    assert trained(stages) == [A, ["one of c"]]


def test_only_the_very_same_entry_is_both_trained_on_and_held_out(write, trained):
    write("set/a.jsonl", lines(A))
    write("set/b.jsonl", lines(B))
    write("copy.csv", table(A))
    assert trained(train="set/a.jsonl", valid="./set/a.jsonl") == A
    assert trained(train="set", valid="set/") == A + B
    for valid in ("copy.csv", "set"):
        with pytest.raises(D3dsError, match=r"nothing but set/a\.jsonl, .* held out"):
            trained(train="set/a.jsonl", valid=valid)
    with pytest.raises(D3dsError, match=r"all was prepared from set/b\.jsonl too"):
        trained(train=prepared("set", output="all"), valid="set/b.jsonl")


@pytest.mark.parametrize("kind", ["text", "prepared", "flat", "domains"])
def test_an_exclusion_applies_to_the_copy_in_another_source(write, parts, kind):
    extra, name, line = {}, "b.txt", 1
    if kind == "text":
        for file, text in {"a": "aaa", "b": "bbb", "c": "ccc"}.items():
            write(f"old/{file}.txt", text)
    elif kind == "flat":
        name, line = "a.bin", 5
        write("old/a.bin", np.array([*b"aaa", 256, *b"bbb", 256, *b"ccc", 256], "<u2").tobytes())
    else:
        records = [{"text": text, "set": text == "aaa"} for text in ("aaa", "bbb", "ccc")]
        name, line = "a.jsonl", 2
        write("old/a.jsonl" if kind == "domains" else "a.jsonl", records)
        extra = {"domain_field": "set"} if kind == "domains" else {}
        name = f"{prepared('a.jsonl', output='old/a')[4:]}.bin" if kind == "prepared" else name
    shutil.copytree("old", "new")
    listed = write("list.jsonl", [{"file": f"old/{name}", "line": line}])
    exclusions = Exclusions([listed], BYTES, listed.with_name(".cache"))
    for folder in ("new", "old"):
        found = parts({"path": folder} | extra)
        [(fingerprint, [(sample, start, stop)])] = exclusions.spans(found).items()
        [part] = (part for part in found if part.fingerprint == fingerprint)
        assert part[sample].input_ids[start:stop].tolist() == [*b"bbb", 256]
