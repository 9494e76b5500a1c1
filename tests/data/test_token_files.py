import json
import resource
import shutil
import subprocess
import sys
import tracemalloc
import warnings

import numpy as np
import pytest
from click.testing import CliRunner

from d3ds.bench.prepare import write_sparse_tokens
from d3ds.cli.prepare import prepare
from d3ds.data.tokens.token_file import open_token_file
from d3ds.data.tokens.tokenizer import load_tokenizer
from d3ds.errors import D3dsError
from d3ds.files import lock

TEXT = [{"text": "one two", "set": "b"}, {"text": "three", "set": "a"}, {"text": "é", "set": "b"}]
CHAT = [{"question": "Q?", "answer": "A" * size, "level": size % 2} for size in range(1, 6)]


def run(*inputs, output, tokenizer="bytes", flags=()):
    arguments = [*inputs, "--output", output, "--tokenizer", tokenizer, *flags]
    result = CliRunner().invoke(prepare, list(map(str, arguments)), catch_exceptions=False)
    return json.loads(result.stdout)


def content(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def megatron():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip("megatron.core.datasets.indexed_dataset")


@pytest.fixture(scope="module")
def wide_tokenizer(tmp_path_factory):
    """The byte tokenizer, with ids that do not fit in 16 bits."""
    folder = tmp_path_factory.mktemp("wide")
    load_tokenizer("bytes").save(folder)
    stored = json.loads((folder / "tokenizer.json").read_text())
    stored["model"]["vocab"] |= {f"<{i}>": i for i in range(257, 70000)} | {"on": 70000}
    stored["model"]["merges"] = [["o", "n"]]
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    return folder


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_megatron_reads_what_prepare_writes(write, tmp_path, megatron, wide_tokenizer, dtype):
    tokenizer, start = ("bytes", b"on") if dtype is np.uint16 else (wide_tokenizer, [70000])
    summary = run(write("a.jsonl", TEXT), output=tmp_path / "out.v1", tokenizer=tokenizer)
    dataset = megatron.IndexedDataset(str(tmp_path / "out.v1"))
    expected = [[*start, *b"e two", 256], [*b"three", 256], [*"é".encode(), 256]]
    assert [dataset[i].tolist() for i in range(len(dataset))] == expected
    assert (dataset.index.dtype, dataset.document_indices.tolist()) == (dtype, [0, 1, 2, 3])
    assert (summary["documents"], summary["tokens"]) == (3, sum(map(len, expected)))


def test_prepare_writes_the_same_bytes_as_megatron(shared_data, write, tmp_path, gpt2):
    lines = (shared_data / "pretrain" / "law.valid.jsonl").read_bytes().splitlines(keepends=True)
    run(write("law.jsonl", b"".join(lines[:40])), output=tmp_path / "law", tokenizer=gpt2.name)
    for suffix in (".bin", ".idx"):
        theirs = shared_data / "megatron" / f"law_uint16_text_document{suffix}"
        assert (tmp_path / f"law{suffix}").read_bytes() == theirs.read_bytes()


@pytest.mark.parametrize("kind", ["uint16", "int32", "multiseq_uint16"])
def test_megatron_files_are_read_in_place_and_merged(shared_data, parts, tmp_path, gpt2, kind):
    prefix = shared_data / "megatron" / f"law_{kind}_text_document"
    expected = json.loads(prefix.with_name("expected.json").read_text())[prefix.name]
    [part] = parts(prefix, tokenizer=gpt2, seq_len=expected["total_tokens"])
    documents = np.split(part[0].input_ids, np.cumsum(expected["document_lengths"])[:-1])
    for document, first in zip(documents, expected["first_tokens_per_document"], strict=True):
        assert (document[: len(first)].tolist(), document[-1]) == (first, expected["eod"])
    assert part.stats.documents == 40
    with pytest.raises(D3dsError, match=f"{prefix.name}: token id 50256"):
        parts(prefix)
    run(prefix, f"{prefix}.idx", output=tmp_path / "once", tokenizer=gpt2.name)
    merged = open_token_file(tmp_path / "once")
    assert merged.index.lengths[:].tolist() == expected["document_lengths"]
    assert merged.tokens[:].tolist() == part[0].input_ids.tolist()


@pytest.mark.parametrize(("records", "field", "seq_len"), [(TEXT, "set", 3), (CHAT, "level", 64)])
def test_a_prefix_trains_like_its_input(write, parts, tmp_path, records, field, seq_len):
    def view(found):
        return [
            (p.name, p.fingerprint, [p[i].labels.tolist() for i in range(len(p))]) for p in found
        ]

    path = write("a.jsonl", records)
    run(path, output=tmp_path / "first" / "out", flags=["--domain-field", field])
    run(tmp_path / "first" / "out", output=tmp_path / "copied" / "out")
    moved = shutil.move(tmp_path / "first", tmp_path / "moved")
    expected = view(parts({"path": path, "domain_field": field}, seq_len=seq_len))
    assert len(expected) == 2
    for source in (moved, moved / "out", moved / "out.bin", moved / "*", tmp_path / "copied"):
        assert view(parts(source, seq_len=seq_len)) == expected


def test_a_billion_samples_need_no_table_and_offsets_have_64_bits(parts, tmp_path):
    write_sparse_tokens(tmp_path / "huge", 8 * 10**9)
    with (tmp_path / "huge.bin").open("r+b") as file:
        file.seek(-4, 2)
        file.write(np.array([7, 9], "<u2").tobytes())
        file.seek(2**16)  # between the blocks that opening reads
        file.write(np.array([999], "<u2").tobytes())
    tracemalloc.start()
    [part] = parts(tmp_path / "huge", seq_len=8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(part), part[10**9 - 1].input_ids.tolist()) == (10**9, [0, 0, 0, 0, 0, 0, 7, 9])
    assert peak < 5e6
    with pytest.raises(D3dsError, match="huge: token id 999"):
        part[2**15 // 8]


def replace_at(place, new):
    return lambda old: old[:place] + new + old[place + len(new) :]


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        (".bin", lambda old: old[:-2], r"out\.bin: it has .* bytes, but its index describes"),
        (".bin", replace_at(0, b"x"), "out: its files have changed"),
        (".mask", replace_at(0, b"\1"), "out: its files have changed"),
        (".idx", lambda old: old[:-1], r"out\.idx: the file is cut short"),
        (".idx", replace_at(0, b"x"), r"out\.idx: this is not a Megatron index"),
        (".idx", replace_at(9, b"\2"), r"out\.idx: the index has format version 2"),
        (".idx", replace_at(17, b"\7"), r"out\.idx: the type code 7"),
        (".manifest", lambda old: b'{"version": 99}', r"out\.manifest has format version 99"),
        (".manifest", lambda old: old[:-1], r"out\.manifest: the manifest is damaged"),
        *((suffix, None, f"out{suffix}") for suffix in (".bin", ".idx", ".mask", ".manifest")),
    ],
)
def test_a_damaged_prefix_is_refused(write, parts, tmp_path, suffix, damage, message):
    run(write("a.jsonl", CHAT), output=tmp_path / "out")
    path = tmp_path / f"out{suffix}"
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(D3dsError, match=message):
        parts(tmp_path / "out", seq_len=64)


def test_a_prefix_refuses_another_vocabulary_or_template(write, parts, tmp_path, wide_tokenizer):
    run(write("a.jsonl", CHAT), output=tmp_path / "out")
    with pytest.raises(D3dsError, match="tokenizer bytes, whose vocabulary"):
        parts(tmp_path / "out", tokenizer=load_tokenizer(str(wide_tokenizer)))
    other = load_tokenizer("bytes")
    other.chat_template += "."
    with pytest.raises(D3dsError, match="tokenizer bytes, whose chat template"):
        parts(tmp_path / "out", tokenizer=other)


def test_a_prefix_that_is_replaced_in_use_is_not_misread(write, parts, tmp_path):
    run(write("a.jsonl", TEXT), output=tmp_path / "out")
    [part] = parts(tmp_path / "out")
    run(write("a.jsonl", TEXT * 2), output=tmp_path / "out")
    with pytest.raises(D3dsError, match="changed while it was in use"):
        part[0]


def test_a_prefix_named_like_a_folder_must_be_spelt_out(write, parts, tmp_path):
    run(write("set/a.jsonl", TEXT).parent, output=tmp_path / "set")
    with pytest.raises(D3dsError, match="both a folder and a token file"):
        parts(tmp_path / "set")
    assert [parts(f"{tmp_path}/set{end}")[0].name for end in ("/", ".bin")] == ["a", "set"]


def test_a_failure_leaves_the_old_output_and_nothing_else(write, tmp_path):
    output, text = tmp_path / "out" / "tokens", write("a.jsonl", TEXT)
    run(write("chat.jsonl", CHAT), output=output)
    before = content(output.parent)
    for last, message in [([*TEXT, 1], "line 4"), (CHAT, "has conversations")]:
        with pytest.raises(D3dsError, match=message):
            run(text, write("b.jsonl", last), output=output)
        assert content(output.parent) == before
    assert run(write("b.jsonl", [*TEXT, 1]), output=output, flags=["--skip-broken"])["skipped"] == 1
    assert sorted(content(output.parent)) == ["tokens.bin", "tokens.idx", "tokens.manifest"]


def test_a_failed_write_gives_one_message_and_leaves_nothing(write, tmp_path):
    path, output = write("a.jsonl", TEXT * 1000), tmp_path / "out" / "tokens"
    result = subprocess.run(
        [sys.executable, "-Bm", "d3ds", "prepare", path, "--output", output, "--tokenizer=bytes"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.splitlines()[-1].startswith(f"error: cannot write {output}")
    assert content(output.parent) == {}


def test_a_second_writer_is_refused_and_a_dead_one_is_cleared(write, tmp_path):
    path = write("a.jsonl", TEXT)
    write("out.partial/files/0.bin", "left by a killed process")
    holder = lock(tmp_path / "out.partial" / "lock", wait=False)
    with holder, pytest.raises(D3dsError, match="another process is writing"):
        run(path, output=tmp_path / "out")
    assert run(path, output=tmp_path / "out")["tokens"] == 17
    assert not (tmp_path / "out.partial").exists()
