"""`d3ds find` as it is used: its files, its output, its mistakes, and `d3ds check`."""

import csv
import gzip
import json
import os
import pty
import shlex
import subprocess
import sys
from contextlib import suppress
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from d3ds.bench.figures import Options
from d3ds.bench.local_s3 import NO_MINIO, client_settings, find_minio, local_s3
from d3ds.bench.suite import run_here
from d3ds.check import overlap
from d3ds.data.tokens import flat
from d3ds.errors import D3dsError
from d3ds.find import blocks, scanning
from d3ds.find.request import FindOptions
from d3ds.find.search import search
from tests.data.conftest import from_hub
from tests.released import cases
from tests.support.engines import logged_messages
from tests.support.finding import config_for, find, pairs
from tests.support.ranks import cpu_environment, deepspeed_command
from tests.support.runs import cli, train_on_rank, write_config, write_records

SHORT = "Which gas do plants take in?"
LONG = "A train leaves Leeds at noon and reaches York, forty km away, half an hour later."
ANSWER = "It is carbon dioxide"
TEXTS = [
    "Nothing of note is in this one, though it is carbon dioxide.",
    f"Quiz: {SHORT.upper()} Tell me.",
    f"{LONG[2:]} So it is slow.",
    "Which gas do plants take?",
]
RECORDS = [{"question": text, "answer": ANSWER} for text in (SHORT, LONG, "Why is the sky blue?")]


@pytest.fixture
def config(tmp_path):
    return config_for(tmp_path, TEXTS)


@pytest.fixture
def query(tmp_path):
    return write_records(tmp_path / "test.jsonl", RECORDS)


def test_the_lines_and_the_summary(config, query, tmp_path):
    with logged_messages() as messages:
        found = find(config, "--query", query)
    place = {"file": str(tmp_path / "web.jsonl"), "source": "web"}
    assert found == [
        place | {"line": 2, "text": TEXTS[1], "query_line": 1, "overlap": 1},
        place | {"line": 3, "text": TEXTS[2], "query_line": 2, "overlap": 0.75},
    ]
    assert messages[-1] == "2 of 3 records (66.7%) overlap 2 documents"


def test_a_very_short_question_counts_only_with_one_of_its_choices(tmp_path):
    choices = {
        "The dog barked twice.": "A cat came.",
        "Roses need": "sun",
        "He sat.": "He was hot.",
    }
    rows = [{"premise": p, "choices": [c, "It rained."], "key": "A"} for p, c in choices.items()]
    texts = ["The dog barked twice. A bird left.", "Roses need sun", "So he sat: he was hot."]
    with logged_messages() as messages:
        found = find(
            config_for(tmp_path, texts), "--query", write_records(tmp_path / "test.jsonl", rows)
        )
    assert pairs(found) == [(3, 3)]
    assert any("1 record cannot be looked for" in message for message in messages)


def as_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["Id", "Problem"], *enumerate(r["question"] for r in rows)])


def as_chats(path, rows):
    turns = ([("system", "You are a tutor who helps"), ("user", r["question"])] for r in rows)
    write_records(path, [{"messages": [{"role": r, "content": c} for r, c in t]} for t in turns])


def as_arc(path, rows):
    choices = [{"text": "Nothing of note is in this one", "label": "A"}]
    write_records(path, [{"question": {"stem": r["question"], "choices": choices}} for r in rows])


WRITERS = {
    "test.csv": as_csv,
    "chats.jsonl": as_chats,
    "arc.jsonl": as_arc,
    "test.txt": lambda path, rows: path.write_text("\n".join(row["question"] for row in rows)),
    "odd.jsonl": lambda path, rows: write_records(path, [{"frage": r["question"]} for r in rows]),
    "test.parquet": lambda path, rows: pa.parquet.write_table(pa.Table.from_pylist(rows), path),
    "test.jsonl.gz": lambda path, rows: path.write_bytes(
        gzip.compress("\n".join(map(json.dumps, rows)).encode())
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_benchmark_in_each_format(config, tmp_path, name):
    WRITERS[name](tmp_path / name, RECORDS)
    first = 2 if name == "test.csv" else 1
    assert pairs(find(config, "--query", tmp_path / name)) == [(2, first), (3, first + 1)]


def test_records_that_share_a_line_or_lie_in_several_files(config, tmp_path):
    (folder := tmp_path / "tests").mkdir()
    (folder / "a.json").write_text(json.dumps(RECORDS[::-1]))
    write_records(folder / "b.jsonl", [{"name": "task", "examples": RECORDS[2::-2]}])
    found = find(config, "--query", folder)
    places = [(e["line"], e["query_file"][-7:], e.get("query_item")) for e in found]
    assert places == [(2, "/a.json", 3), (2, "b.jsonl", 2), (3, "/a.json", 2)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"question": "Why is the sky so blue?"}\n{"question": \n', "test.jsonl, line 2: "),
        ('{"question": "Why?", "answer": 3}\n', "there is nothing to look for"),
        ("", "test.jsonl: it has no records"),
        ("a1,b2\n1,2\n3,4\n", "no column is called 'question' or 'text'"),
    ],
)
def test_a_benchmark_that_cannot_be_used(config, tmp_path, content, message):
    (path := tmp_path / ("test.csv" if content.startswith("a1") else "test.jsonl")).write_text(
        content
    )
    with pytest.raises(D3dsError, match=message):
        find(config, "--query", path)


def test_a_passage_is_taken_as_it_is_typed(tmp_path):
    texts = ["Edit ~/.bashrc now", "See https://example.com/a?b=c#d", "It ends with <|endoftext|>."]
    config = config_for(tmp_path, texts)
    for line, passage in enumerate(
        ["~/.bashrc", "https://example.com/a?b=c", "with <|endoftext|>."], 1
    ):
        assert pairs(find(config, "--text", passage)) == [(line, 1)]
    with pytest.raises(D3dsError, match="nothing to look for"):
        find(config, "--text", " \n")


def test_what_it_prints_excludes_the_documents(query, tmp_path):
    law = [{"text": text} for text in ("The  law is so.", TEXTS[0].lower(), "the law is so.")]
    files = [write_records(tmp_path / "web.jsonl", [{"text": text} for text in TEXTS])]
    config = config_for(tmp_path, [*files, write_records(tmp_path / "law.jsonl", law)])
    copies = [(e["source"], e["line"], e["same_as"]) for e in find(config, "--duplicates")]
    assert copies == [
        ("law", 2, {"file": files[0], "line": 1}),
        ("law", 3, {"file": str(tmp_path / "law.jsonl"), "line": 1}),
    ]
    listed = cli("find", config, "--duplicates") + cli("find", config, "--query", query)
    (tmp_path / "exclude.jsonl").write_text(listed)
    excluding = config, "--set", f"data.exclude={tmp_path}/exclude.jsonl"
    assert "excluded: 4 documents" in cli("check", *excluding)
    assert find(*excluding, "--duplicates") == find(*excluding, "--query", query) == []


def test_a_copy_of_a_whole_file_is_not_listed_since_both_would_be_excluded(tmp_path):
    files = [
        write_records(tmp_path / name, [{"text": t} for t in TEXTS])
        for name in ("a.jsonl", "b.jsonl")
    ]
    with logged_messages() as messages:
        assert find(config_for(tmp_path, files), "--duplicates") == []
    assert any(f"all of {files[1]} repeats {files[0]}" in message for message in messages)


def test_a_file_without_an_index_is_searched_across_its_blocks(tmp_path, query, monkeypatch):
    for module in (flat, blocks):
        monkeypatch.setattr(module, "LONGEST_DOCUMENT", 4096)
    texts = ["x" * 4050, LONG, SHORT, "y" * 4000, SHORT]
    np.save(
        tmp_path / "tokens.npy", np.array([t for s in texts for t in [*s.encode(), 256]], "<u2")
    )
    starts = np.cumsum([1, *(len(text) + 1 for text in texts)])
    config = config_for(tmp_path, str(tmp_path / "tokens.npy"))
    found = find(config, "--query", query)
    assert pairs(found) == [(starts[1], 2), (starts[2], 1), (starts[4], 1)]
    write_records(tmp_path / "out.jsonl", found)
    assert find(config, "--query", query, "--set", f"data.exclude={tmp_path}/out.jsonl") == []


@pytest.mark.variant
def test_megatrons_own_files_give_their_documents(shared_data, tmp_path):
    lines = (shared_data / "pretrain/law.valid.jsonl").read_text().splitlines()
    passage, tokenizer = (
        json.loads(lines[16])["text"][50:400],
        from_hub("openai-community/gpt2").name,
    )
    config = config_for(tmp_path, str(shared_data / "megatron/*.idx"), tokenizer=tokenizer)
    assert pairs(find(config, "--text", passage)) == [(17, 1)] * 3


def test_the_chats_problems_are_in_math_and_gsm8ks_test_set_is_not_in_law(shared_data, tmp_path):
    chats = shared_data / "sft/messages_math_chat.jsonl"
    config = config_for(
        tmp_path, [{"path": f"{shared_data}/pretrain/{n}.*"} for n in ("math", "law")]
    )
    found = find(config, "--query", chats)
    whole = {entry["query_line"] for entry in found if entry["overlap"] > 0.5}
    assert len(whole) == len(chats.read_text().splitlines())
    found += find(config, "--query", shared_data / "eval/gsm8k_test.jsonl")
    assert {entry["source"] for entry in found} == {"math"}


def test_each_real_benchmark_is_read_as_it_is(shared_data, tmp_path):
    keys = ("prompt", "premise", "ctx", "problem", "question_stem", "goal", "question")
    paths = sorted(shared_data.glob("eval/*.jsonl"))
    records = [json.loads(path.read_text().splitlines()[0]) for path in paths]
    texts = [next(record[key] for key in keys if key in record) for record in records]
    found = find(config_for(tmp_path, texts), "--query", shared_data / "eval/*.jsonl")
    firsts = {(e["line"], e["query_file"]) for e in found if e["query_line"] == 1}
    assert firsts >= {(line, str(path)) for line, path in enumerate(paths, 1)} and len(paths) == 8


def test_check_warns_of_validation_data_in_the_training_data(tmp_path, query, monkeypatch):
    config = config_for(tmp_path, TEXTS, valid=[{"path": query, "text_field": "question"}])
    shown = cli("check", config)
    assert "warning: data.valid: 2 of 3 records (66.7%) overlap the training data, 2 of" in shown
    assert "Read the 1 warning" in shown
    [command] = (part for part in shown.split("`") if part.startswith("d3ds find"))
    (tmp_path / "exclude.jsonl").write_text(cli(*shlex.split(command)[1:]))
    shown = cli("check", config, "--set", f"data.exclude={tmp_path}/exclude.jsonl")
    assert "data.valid: 0 of 3 records" in shown and "No problems found" in shown
    monkeypatch.setattr(overlap, "_MOST_TRAINING_TOKENS", 100)
    assert f"has data.valid. To search it, run `{command}`" in cli("check", config)


def test_check_only_mentions_a_shared_sentence(tmp_path):
    (valid := tmp_path / "valid.csv").write_text(
        f'body\n"{LONG} {" ".join(map(str, range(30)))}"\n'
    )
    shown = cli(
        "check", config_for(tmp_path, TEXTS, valid=[{"path": str(valid), "text_field": "body"}])
    )
    assert "data.valid: 1 of 1 record (100.0%) overlap" in shown and "No problems found" in shown


@pytest.mark.skipif(find_minio() is None, reason=NO_MINIO)
def test_token_files_and_a_benchmark_in_a_bucket(config, query, tmp_path):
    cli("prepare", tmp_path / "web.jsonl", "--output", tmp_path / "tokens", "--tokenizer", "bytes")
    with local_s3(tmp_path) as server, client_settings(server.environment()):
        server.uploader().mkdir("data")
        files = [*tmp_path.glob("tokens.*"), tmp_path / "test.jsonl"]
        server.uploader().pipe({f"data/{path.name}": path.read_bytes() for path in files})
        remote = config, "--set", "data.train=s3://data/tokens"
        found = find(*remote, "--query", "s3://data/test.jsonl")
        assert pairs(found) == [(2, 1), (3, 2)] and found[0]["file"] == "s3://data/tokens.bin"
        remote += "--set", f"data.exclude={write_records(tmp_path / 'out.jsonl', found[:1])}"
        assert pairs(find(*remote, "--query", query)) == [(3, 2)]
        valid = write_records(tmp_path / "valid.jsonl", [{"text": LONG}])
        assert "To search it, run" in cli("check", *remote, "--set", f"data.valid={valid}")


def search_on_rank(options):
    """Return the lines, and the number of blocks that this rank has read."""
    with (
        mock.patch.object(blocks, "BLOCK_TOKENS", 16),
        mock.patch.object(scanning, "_BLOCKS_IN_A_ROUND", 4),
        mock.patch.object(
            blocks.Blocks, "read", autospec=True, side_effect=blocks.Blocks.read
        ) as read,
    ):
        return list(search(options, shared=True)), read.call_count


def test_ranks_share_the_files_of_a_real_run_whose_skipped_steps_do_not_count(ranks, tmp_path):
    texts = [f"this is text {number % 12:02}" for number in range(16)]  # each is one sample
    data = {"train": write_records(tmp_path / "web.jsonl", [{"text": text} for text in texts])}
    sections = {"train": {"steps": 4, "skip_steps": [2]}, "schedule": {"policy": "balance"}}
    config = write_config(tmp_path, data=data, deepspeed="zero0", **sections)
    assert "finished 4" in ranks[2].first(train_on_rank, config)
    run = tmp_path / "run"
    alone = find(run, "--text", "is text"), find(run, "--duplicates")
    assert sorted(e["steps"] for e in alone[0]) == sorted([[1], [], [3], [4]] * 4)
    assert len(alone[1]) == 4
    for lines, options in zip(alone, [{"text": "is text"}, {"duplicates": True}], strict=True):
        assert ranks[2].run(search_on_rank, FindOptions(run, **options)) == [(lines, 8), ([], 8)]


@pytest.mark.parametrize(
    ("release", "name"), [(cases.FIRST, "zero3-d3"), (cases.SECOND, "amended-pool")]
)
def test_a_released_run_gives_the_step_that_show_does(release, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cases.unpack(release, name, tmp_path)
    sample = json.loads(cli("show", "run", "--step", 2).splitlines()[0])
    passage, document = sample["text"].partition("<|")[0], sample["documents"][0]
    assert any(e | document == e and 2 in e["steps"] for e in find("run", "--text", passage))


def test_the_store_of_a_users_loop_is_refused_with_what_to_do(tmp_path):
    cases.unpack(cases.SECOND, "loops", tmp_path)
    with pytest.raises(D3dsError, match=r"list them in a config's data\.train"):
        find(tmp_path / "balance" / "store.zarr", "--duplicates")


@pytest.mark.variant
def test_the_launcher_writes_what_the_command_prints(config, query, tmp_path):
    output = tmp_path / "found.jsonl"
    arguments = "--module", "d3ds.find", str(config), "--query", query, "--output", str(output)
    subprocess.run(deepspeed_command(2, *arguments), env=cpu_environment(), check=True)
    assert output.read_text() == cli("find", config, "--query", query) != ""


def test_d3ds_bench_measures_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = Options(quick=True, overrides=("data.tokenizer=bytes",))
    found = {figure["name"]: figure["median"] for figure in run_here("find", options)}
    assert found["100 records: million tokens a second on a core"] > 0
    assert "duplicates: bytes for each document" in found and not list(tmp_path.iterdir())


def test_a_terminal_gets_a_progress_bar_and_text(config):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "d3ds", "find", str(config), "--text", "LEEDS at noon"]
    with subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ):
        os.close(theirs)
        shown = b""
        with suppress(OSError), os.fdopen(ours, "rb", 0) as terminal:  # Linux ends with EIO
            while more := terminal.read(4096):
                shown += more
    assert b"100%" in shown and f"web.jsonl:3\r\n  | {TEXTS[2]}".encode() in shown
    assert shown.endswith(b"the text is in 1 document\r\n")
