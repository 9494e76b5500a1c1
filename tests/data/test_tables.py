"""Tables are read right, or a message names the line."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from d3ds.data.readers import Reader
from d3ds.data.readers.matrix import read_matrix
from d3ds.data.readers.records import ReadOptions
from d3ds.errors import D3dsError
from tests.support.runs import cli


def cells(name, content):
    return [r["text"] for _, r in Reader(Path(name), io.BytesIO(content.encode()), ReadOptions())]


@pytest.mark.parametrize(
    "content",
    [
        "Post Id\tBody\tMade (UTC)\n1\tfirst, here\t2020\n2\tsecond\t2021\n",
        "Posts\n\nPost Id\tBody\n1\tfirst, here\n2\tsecond\n",
        'Post Id; Body\n1; "first, here"\n2; second\n',
        'Body\n"first, here"\nsecond\n',
    ],
)
def test_a_txt_file_with_the_named_column_is_a_table(write, texts, content):
    assert texts({"path": write("a.txt", content), "text_field": "Body"}) == [
        "first, here",
        "second",
    ]


@pytest.mark.parametrize("separator", "\t,;|")
@pytest.mark.parametrize("field", [None, "Text"])
def test_a_txt_table_without_the_column_is_refused(write, texts, separator, field):
    path = write("a.txt", "Post Id\tBody\n1\tfirst\n2\tsecond\n".replace("\t", separator))
    with pytest.raises(D3dsError, match=r"no column is called '.ext' .found 'Post Id', 'Body'"):
        texts({"path": path, "text_field": field})


@pytest.mark.parametrize(
    "text",
    ["Ann:\tHello\nBob:\tHi\n", "| a | b |\n|---|---|\n", "Yes, please\nNo, thanks\n", "a,b\n"],
)
def test_prose_with_separators_is_text_and_has_no_fields(write, texts, text):
    assert texts(write("a.txt", text)) == [text]
    with pytest.raises(D3dsError, match="plain text, with no field 'body'"):
        texts({"path": write("a.txt", text), "text_field": "body"})


@pytest.mark.parametrize("separator", "\t|")
@pytest.mark.parametrize(
    "column",
    [
        ['"Open', "middle", 'close"', 'a 5" disk'],
        ['"Never closed', "next"],
        ['"Hello," she said', '"All of it"'],
        ['"All of it"', 'a 5" disk'],
    ],
)
def test_quotes_are_text_in_a_table_that_does_not_quote(column, separator):
    rows = [("id", "text"), *((str(n), text) for n, text in enumerate(column))]
    for ordered in (rows, [row[::-1] for row in rows]):
        assert cells("a.tsv", "".join(separator.join(row) + "\n" for row in ordered)) == column


@given(
    st.lists(st.text('ab ,"\n\t', min_size=1).filter(str.strip), min_size=1, max_size=4),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_separates_with_tabs_reads_back(column, quoting):
    content = io.StringIO()
    rows = [("id", "text", "note"), *((n, text, "x") for n, text in enumerate([*column, 'a "b"']))]
    csv.writer(content, delimiter="\t", quoting=quoting, lineterminator="\n").writerows(rows)
    assert cells("a.tsv", content.getvalue()) == [*column, 'a "b"']


def test_quoted_code_with_tabs_stays_one_cell():
    code = "def f():\n\treturn 1"
    assert cells("a.tsv", f'id\ttext\n1\t"{code}"\n') == [code]


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("a.csv", "id,text,note\n1,Hello, world,\n", 2),
        ("a.csv", "id,text,note\n1,Hello, world,\n2,Bye, now,\n", 2),
        ("a.csv", "id,text,note\n1,Fine,\n2,1,000 words,\n", 3),
        ("a.csv", "id,text,\n1,Fine,\n2,Hello, world\n", 3),
        ("a.tsv", "id\ttext\tnote\n1\tFine\t\n2\tHello\tworld\t\n", 3),
        ("a.csv", "id,text,note\n1,A line\nand the next,x\n", 2),
        ("a.csv", "id,text,note\n1,Whole,x\n2,Cut sho", 3),
        ("a.tsv", 'id\ttext\n1\t"Open\n2\tmiddle\n3\tclose"\n', 2),
        ("a.tsv", 'text\nfine\n"Open\nclose"\n', 3),
        ("a.tsv", 'id\ttext\n1\t"say ""a"""\n2\t"cut sho', 3),
    ],
)
def test_a_row_that_would_be_misread_is_named(write, texts, name, content, line):
    with pytest.raises(D3dsError, match=f"{name}, line {line}: "):
        texts(write(name, content))


@pytest.mark.parametrize(
    "content", ["id,text\n1,first,\n2,second,\n", "id,text,,\n1,first,,\n2,second\n"]
)
def test_spare_separators_are_harmless(write, texts, warned, content):
    assert texts(write("a.csv", content)) == ["first", "second"]
    assert not warned()


def chat(name, **arguments):
    properties = {key: {"type": "string"} for key in arguments}
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {
        "messages": [
            {"role": "user", "content": "When?"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": "At six."},
            {"role": "assistant", "content": "Six."},
        ],
        "tools": [{"name": name, "parameters": {"properties": properties}}],
    }


def test_parquet_gives_the_tokens_of_json_lines(write, parts, tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    from pyarrow import json as arrow_json

    rows = [chat("tide", port="Bergen"), chat("sunrise", day="2024-05-17"), chat("now")]
    rows.append(chat("route", stops=[{"port": "Oslo"}, {"quay": 3}]))
    lines = write("a.jsonl", rows)
    parquet.write_table(arrow_json.read_json(lines), tmp_path / "a.parquet")
    [expected], [found] = (parts(path, seq_len=999) for path in (lines, tmp_path / "a.parquet"))
    assert found.fingerprint == expected.fingerprint


def test_parquet_s_own_types_become_those_of_json(tmp_path):
    pyarrow = pytest.importorskip("pyarrow")
    from pyarrow import parquet

    pairs = pyarrow.map_(pyarrow.string(), pyarrow.list_(pyarrow.int8()))
    table = pyarrow.table({"text": [b"caf\xc3\xa9"], "tools": pyarrow.array([{"a": [1]}], pairs)})
    parquet.write_table(table, tmp_path / "a")
    with (tmp_path / "a").open("rb") as raw:
        [(_, record)] = Reader(tmp_path / "a", raw, ReadOptions())
    assert json.dumps(record) == json.dumps({"text": "café", "tools": {"a": [1]}})


MATRIX = [[0, -1.5, 2], [1.5, 0, 3], [-2, -3, 0]]


@pytest.mark.parametrize(
    "content",
    [
        b"0,-1.5,2\n1.5,0,3\n-2,-3,0",
        b"\xef\xbb\xbf0;-1,5;2\r\n1,5;0;3\r\n\r\n-2;-3;0\r\n;;\r\n",
        "0\t-1.5\t2\n1.5\t0\t3\n-2\t-3\t0\n".encode("utf-16"),
        b"# saved by numpy\n0 -1.5e0 2\n1.5 0 3\n-2 -3 0\n",
        b'Window 3\n,a,b,c\na,"0",-1.5,2\nb,1.5,0,3\nc,-2,-3,0\n',
        b",0,1,2\n0,0,-1.5,2\n1,1.5,0,3\n2,-2,-3,0\n",
        b"0,1,2\n0,-1.5,2\n1.5,0,3\n-2,-3,0\n",
        b"A LOLIB table\n 3\n0 -1.5 2 1.5\n0 3 -2 -3 0\n",
    ],
)
def test_matrices_as_people_save_them(tmp_path, content):
    (tmp_path / "table").write_bytes(content)
    assert read_matrix(tmp_path / "table").tolist() == MATRIX


def test_a_npy_matrix_whatever_its_name(tmp_path):
    np.save(tmp_path / "s.npy", MATRIX)
    renamed = (tmp_path / "s.npy").rename(tmp_path / "s.csv")
    assert json.loads(cli("solve", renamed)) == {"order": [1, 0, 2], "cost": 0}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no numbers"),
        ("0 5\n2\n", "columns changed from 2 to 1 at row 2$"),
        ("0,1\nx,0\n", "could not convert string 'x'"),
        (",1,2\n3,0,4\n5,6,0\n", "could not convert string ''"),
        ("0,nan\n1,0\n", r"entry \[0, 1\] is nan"),
        ("0;1,234\n1;0\n", "'1,234'"),
        ("0,1,7\n2,0,3\n", r"shape \(2, 3\), no square matrix"),
        ("3\n1 2 3\n", r"size 3 into shape \(3, ?3\)"),
    ],
)
def test_a_broken_matrix_is_named(tmp_path, content, message):
    (tmp_path / "table").write_text(content)
    with pytest.raises(D3dsError, match=message):
        read_matrix(tmp_path / "table")
