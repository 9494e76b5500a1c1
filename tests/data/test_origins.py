import csv
import gzip
import io
import json
import random
import shutil

import numpy as np
import pytest

from d3ds.data.readers.records import ReadOptions
from d3ds.data.readers.sources import find_shards
from d3ds.data.samples.origins import Origin, Origins
from d3ds.data.tokens.megatron import write_index
from d3ds.data.tokens.prepare import prepare
from d3ds.data.tokens.tokenizer import load_tokenizer

BYTES = load_tokenizer("bytes")


def found(*parts):
    """Each document's text, put together from the samples. Checks the way back as well."""
    texts = {}
    for part in parts:
        origins, pieces_of = Origins(part), {}
        for number in range(len(part)):
            ids, pieces = part[number].input_ids, origins.in_sample(number)
            assert [p.start for p in pieces] + [len(ids)] == [0] + [p.stop for p in pieces]
            for piece in pieces:
                text = BYTES.decode(ids[piece.start : piece.stop]).removesuffix(BYTES.EOS)
                texts[piece.origin] = texts.get(piece.origin, "") + text
                pieces_of.setdefault(piece.origin, []).append(piece)
        for origin, pieces in pieces_of.items():
            assert origins.of_document(origin) == pieces
    return texts


def words(seed, count=30):
    """With its EOS each has an even length, so samples of two tokens leave nothing over."""
    rng = random.Random(seed)
    return [f"{n:02}" + "x" * rng.randrange(1, 12, 2) for n in range(count)]


@pytest.mark.parametrize("lost_table", [False, True])
def test_lines_count_what_was_left_out(write, parts, tmp_path, lost_table):
    rng, lines, expected = random.Random(0), [], {}
    for word in words(0):
        lines += rng.choices(["", "{broken", '{"text": "", "kind": "a"}'], k=rng.randrange(3))
        lines.append(json.dumps({"text": word, "kind": rng.choice("cab")}))
        expected[Origin(str(tmp_path / "a.jsonl.gz"), len(lines))] = word
    path = write("a.jsonl.gz", gzip.compress("\r\n".join(lines).encode()))
    opened = parts({"path": path, "domain_field": "kind"}, seq_len=2, skip_broken=True)
    [table] = tmp_path.rglob("*.places")
    written = table.read_bytes()
    if lost_table:
        table.unlink()
        opened = parts({"path": path, "domain_field": "kind"}, seq_len=2, skip_broken=True)
    assert found(*opened) == expected
    assert table.read_bytes() == written
    assert Origins(opened[0]).of_document(Origin(str(path), 999)) is None


def test_arrays_and_tables(write, parts):
    import pyarrow.parquet

    texts = words(1, 5)
    records = [{"text": text} for text in texts]
    flat = write("flat.json", json.dumps([{"text": ""}, *records]))
    assert found(*parts(flat, seq_len=2)) == {
        Origin(str(flat), 1, n + 2): text for n, text in enumerate(texts)
    }
    pretty = write("pretty.json", json.dumps(records, indent=1))
    assert found(*parts(pretty, seq_len=2)) == {
        Origin(str(pretty), 2 + 3 * n): text for n, text in enumerate(texts)
    }
    content = io.StringIO()
    csv.writer(content).writerows([["id", "text"], *enumerate(["a\nb\nc", "d", "e\nf"])])
    table = write("t.csv", content.getvalue())
    assert [origin.line for origin in found(*parts(table, seq_len=2))] == [2, 5, 6]
    rows = table.with_name("t.parquet")
    pyarrow.parquet.write_table(pyarrow.table({"text": ["", *texts]}), rows, row_group_size=2)
    assert found(*parts(rows, seq_len=2)) == {
        Origin(str(rows), n + 2): text for n, text in enumerate(texts)
    }


def test_a_copied_folder_shares_the_cache_and_keeps_its_names(write, parts, tmp_path):
    for name, text in {"c/a.txt": "one", "c/b.txt": "", "c/d/d.txt": "three"}.items():
        write(f"first/{name}", text)
    write("first/f/e.jsonl", '\n{"text": "seven"}')
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    (tmp_path / "link").symlink_to("second")
    for top in (tmp_path / "first", tmp_path / "second"):
        [part] = parts({"path": tmp_path / f"{top.name}*", "name": "all"}, seq_len=2)
        assert found(part) == {
            Origin(str(top / "f/e.jsonl"), 2): "seven",
            Origin(str(top / "c/a.txt"), 1): "one",
            Origin(str(top / "c/d/d.txt"), 1): "three",
        }
    assert len(list(tmp_path.rglob("*.places"))) == 2
    origins = Origins(part)
    assert len(origins.of_document(Origin(str(tmp_path / "link/c/a.txt"), 1))) == 2
    assert origins.of_document(Origin(str(tmp_path / "first/c/a.txt"), 1)) is None


@pytest.mark.parametrize("packing", [False, True])
def test_conversations(write, parts, monkeypatch, packing):
    for module in ("packing", "origins"):
        monkeypatch.setattr(f"d3ds.data.samples.{module}.NEIGHBOURHOOD", 7)
    answers = [word * (n % 5) + word for n, word in enumerate(words(2))]
    records = [
        {"prompt": "q" * (300 if n == 9 else 1), "response": a} for n, a in enumerate(answers)
    ]
    paths = [write("a.jsonl", records[:20]), write("b.jsonl", records[20:])]
    [part] = parts(*({"path": p, "name": "all"} for p in paths), seq_len=200, packing=packing)
    texts = found(part)
    assert len(texts) == 29
    assert len(part) < 29 if packing else len(part) == 29
    for origin, text in texts.items():
        assert answers[origin.line - 1 + (20 if origin.file == str(paths[1]) else 0)] in text
    assert Origins(part).of_document(Origin(str(paths[0]), 10)) == []


def test_token_files_give_document_numbers(write, parts, tmp_path):
    texts, prefix = words(3, 6), tmp_path / "tokens"
    source = write("a.jsonl", [{"text": t, "kind": "ba"[n % 2]} for n, t in enumerate(texts)])
    prepare(find_shards(str(source)), prefix, BYTES, ReadOptions(domain_field="kind"))
    assert found(*parts(prefix, seq_len=2)) == {
        Origin(f"{prefix}.bin", n + 1): text for n, text in enumerate(texts[1::2] + texts[::2])
    }
    # Another tool's file, whose documents have two, no and one sequences.
    write("other.bin", np.array(list(b"abcdefg"), "<u2").tobytes())
    write_index(tmp_path / "other.idx", np.dtype("<u2"), 3, lambda: [np.array([1, 2, 4])])
    index = (tmp_path / "other.idx").read_bytes()[:-32]
    write("other.idx", index + np.array([0, 2, 2, 3], "<i8").tobytes())
    [part] = parts(tmp_path / "other", seq_len=2)
    assert {origin.line: text for origin, text in found(part).items()} == {1: "abc", 3: "def"}
    assert Origins(part).of_document(Origin(str(tmp_path / "other"), 2)) == []
