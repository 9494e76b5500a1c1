import bz2
import csv
import gzip
import io
import json
import lzma
import struct
from pathlib import Path

import pytest
from backports import zstd
from hypothesis import given
from hypothesis import strategies as st

from d3ds.data.readers import TEXT_DOCUMENT_CHARS, Reader, json_files
from d3ds.data.readers.records import MAX_DEPTH, MAX_RECORD_CHARS, ReadOptions
from d3ds.data.readers.sources import find_shards
from d3ds.data.tokens.documents import DocumentReader
from d3ds.data.tokens.tokenizer import load_tokenizer
from d3ds.errors import D3dsError

TEXTS = ["Café, s'il vous plaît", 'She said "no";\nthen left.', " a|b\tc \u2028 😀"]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
ARRAY = json.dumps(RECORDS, indent=2)


def table(separator=",", header=("id", "text")):
    text = io.StringIO()
    rows = [header, *enumerate(TEXTS)]
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(rows)
    return text.getvalue()


def read(path, **options):
    reader = DocumentReader(load_tokenizer("bytes"), ReadOptions(**options), lambda count: None)
    return [d.text for shard in find_shards(str(path)) for d in reader.read(shard)], reader


CLEAN = {"a.jsonl": LINES, "a.json": ARRAY, "a.csv": table()}
SAVINGS = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "upper case": lambda text: text.replace("text", "TEXT").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "zstd": lambda text: zstd.compress(text[:9].encode()) + zstd.compress(text[9:].encode()),
    "bz2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", CLEAN)
def test_any_way_of_saving_gives_the_same_texts(write, name, saving):
    assert read(write(name, SAVINGS[saving](CLEAN[name])))[0] == TEXTS


@pytest.mark.parametrize("name", ["b.jsonl", "b.json", "b.csv", "b.txt", "b.parquet", "b.gz", "b"])
@pytest.mark.parametrize("content", CLEAN)
def test_the_content_decides_the_format(write, content, name):
    assert read(write(name, CLEAN[content]))[0] == TEXTS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(("a.csv", table(separator)) for separator in ";\t|"),
        ("a.csv", "sep=;\n" + table(";")),
        ("a.csv", "Export of May\n\n" + table(header=("Id", "Text "))),
        ("a.json", "\n".join(json.dumps(record, indent=1) for record in RECORDS)),
        ("a.json", json.dumps(RECORDS[:1]) + json.dumps(RECORDS[1:])),
        ("a.jsonl", LINES.replace("\n{", "\n\ufeff{")),
        ("a.jsonl", [{"text": t, "x": x} for t, x in zip(TEXTS, [1, "a", {"b": []}], strict=True)]),
    ],
)
def test_other_layouts_give_the_same_texts(write, name, content):
    assert read(write(name, content))[0] == TEXTS


def test_parquet_is_read_with_nested_domains(tmp_path):
    pyarrow = pytest.importorskip("pyarrow")
    from pyarrow import parquet

    rows = [{"Text": text, "meta": {"set": "web"}, "image": b"\xff"} for text in [*TEXTS, None]]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.dat", row_group_size=2)
    assert read(tmp_path / "a.dat", domain_field="meta.set", skip_broken=True)[0] == TEXTS
    with pytest.raises(D3dsError, match=r"a\.dat, row 4: "):
        read(tmp_path / "a.dat")
    (tmp_path / "a.dat").write_bytes((tmp_path / "a.dat").read_bytes()[:-9])
    with pytest.raises(D3dsError, match=r"a\.dat: this Parquet file is damaged"):
        read(tmp_path / "a.dat")


@pytest.mark.parametrize("text", ["text\nmore\n", "[1] A note.\n", "Some, text, here\na, b, c\n"])
def test_prose_is_not_taken_for_records(write, text):
    assert read(write("a.txt", text.replace("\n", "\r\n").encode("utf-16")))[0] == [text]


def test_a_long_text_file_is_cut_at_a_line_end(write):
    text = ("x" * 99 + "\n") * (TEXT_DOCUMENT_CHARS // 100 + 9)
    first, second = read(write("a.txt", text))[0]
    assert first + second == text
    assert first.endswith("\n")


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@given(
    st.lists(st.dictionaries(st.text(), JSON_VALUES, max_size=3), max_size=5),
    st.sampled_from([None, 1]),
    st.integers(1, 40),
)
def test_an_array_streams_alike_through_any_buffer(records, indent, block):
    text = json.dumps(records, indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "_BLOCK_CHARS", block)
        found = list(json_files.read_json_values(io.StringIO(text)))
    assert [record for _, record in found] == records
    starts = [n for n, line in enumerate(text.split("\n"), 1) if line.startswith(" {")]
    assert [line for line, _ in found] == (starts if indent else [1] * len(records))


@given(st.binary(max_size=20), st.integers(0, 120), st.sampled_from(list(CLEAN)))
def test_damage_anywhere_gives_records_or_a_message(junk, place, name):
    content = CLEAN[name].encode()
    raw = io.BytesIO(content[:place] + junk + content[place + 3 :])
    try:
        lines = [line for line, _ in Reader(Path(name), raw, ReadOptions())]
    except D3dsError as error:
        assert str(error).startswith(name)
    else:
        assert lines == sorted(lines)


def nested(depth):
    return b'{"text": "a", "x": ' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"text": "a', "not valid JSON"),
        (b'{"body": "a"}', "no value for 'text' .its fields: 'body'"),
        (b'{"text": null}', "no value for 'text'"),
        (b'{"text": 3}', "'text' is a number"),
        (b'"a"', "not an object"),
        (b'{"text": "caf\xe9"}', "after 'caf' is not valid UTF-8"),
        (rb'{"text": "\ud800"}', "not valid UTF-8"),
        (b'{"text": "a", "x": ' + b"9" * 5000 + b"}", "cannot be read"),
        (nested(MAX_DEPTH + 1), "nested deeper"),
        (nested(10**5), "nested deeper"),
        (b'{"text": "' + b"a" * MAX_RECORD_CHARS + b'"}', "longer than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_line_is_named_or_skipped_and_counted(write, line, problem):
    path = write("a.jsonl", nested(MAX_DEPTH) + b"\n\n" + line + b'\n{"text": "b"}\n')
    with pytest.raises(D3dsError, match=rf"a\.jsonl, line 3: .*{problem}"):
        read(path)
    texts, reader = read(path, skip_broken=True)
    assert (texts, reader.skipped) == (["a", "b"], 1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[\n{"text": "a"},\n{"text": "b" "c"}\n]', "line 3: this is not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n', "line 3: the file ends inside"),
        ("a.json", b'[\n{"text": "' + b"a" * (MAX_RECORD_CHARS + 9), "line 2: .* longer than"),
        ("a.json", "[" * 10**5, "line 1: .* nested deeper"),
        ("a.csv", 'text\n"a\nb"\n"c\nd\n', "line 4: a quote is misplaced"),
        ("a.csv", "text,Text\na,b\n", "line 1: two columns"),
        ("a.csv", "type,body\ntext,a\ncode,b\n", "no column is called 'text'"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12], "damaged or cut short"),
        ("a.jsonl.zst", zstd.compress(LINES.encode())[:-12], "damaged or cut short"),
        ("a.jsonl", " \n", "empty"),
        ("a.csv", "id,text\n", "empty"),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_a_broken_file_is_never_skipped(write, name, content, message):
    with pytest.raises(D3dsError, match=f"{name}.*{message}"):
        read(write(name, content), skip_broken=True)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', "line 4: the row has 3 cells"),
        ("a.txt", b"one\ntwo\ncaf\xe9\n", "line 3: .* not valid UTF-8"),
        ("a.txt", "// exported\n" + LINES, "line 1: this is not valid JSON"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "NUL bytes"),
        ("a.txt", "line\n" * 2**14 + "\0" * 9, "line 16385: it has NUL bytes"),
        ("a.ds", struct.pack("<5I", 40, 1101, 1, 994, 50256), "only from .bin and .npy"),
        ("a.ds", struct.pack("<5H", 40, 1101, 1, 994, 50256), "only from .bin and .npy"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_what_would_be_misread_is_refused(write, name, content, message):
    with pytest.raises(D3dsError, match=f"{name}.*{message}"):
        read(write(name, content))


def test_a_text_field_overrides_the_shape(write):
    path = write("a.jsonl", [{"question": "q", "answer": "a", "doc": {"Body": "b"}}])
    assert read(path, text_field="doc.body")[0] == ["b"]
