"""A compressed file is read whole or refused, and what only looks like data is refused."""

import bz2
import gzip
import io
import json
import lzma
import random
import tarfile
import zipfile
from pathlib import Path

import pytest
from backports import zstd

from d3ds.data.readers import Reader
from d3ds.data.readers.records import ReadOptions
from d3ds.errors import D3dsError

COMPRESSIONS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lambda content: lzma.compress(content, preset=0),
    "zst": lambda content: zstd.compress(
        content, options={zstd.CompressionParameter.checksum_flag: 1}
    ),
}
RECORDS = [{"text": f"record {number}"} for number in range(4)]
LINES = [json.dumps(record).encode() + b"\n" for record in RECORDS]


def read(suffix, content):
    reader = Reader(Path(f"a.jsonl.{suffix}"), io.BytesIO(content), ReadOptions())
    return [record for _, record in reader]


@pytest.mark.parametrize("suffix", COMPRESSIONS)
def test_a_flipped_bit_in_any_byte_is_refused_or_harmless(suffix):
    whole, generator = b"".join(map(COMPRESSIONS[suffix], LINES)), random.Random(0)
    refused = 0
    for place in range(len(whole)):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << generator.randrange(8)
        try:
            assert read(suffix, damaged) == RECORDS, place
        except D3dsError:
            refused += 1
    assert refused > len(whole) / 2


@pytest.mark.parametrize("suffix", COMPRESSIONS)
def test_a_cut_inside_a_stream_and_trailing_junk_are_refused(suffix):
    first, second = map(COMPRESSIONS[suffix], LINES[:2])
    for rest in [*(second[:length] for length in range(1, len(second))), b"<html>", b"\0x"]:
        with pytest.raises(D3dsError, match="damaged or cut short"):
            read(suffix, first + rest)


@pytest.mark.parametrize("block", [1, 7, 2**16])
@pytest.mark.parametrize("suffix", COMPRESSIONS)
def test_all_streams_are_read_through_any_buffer(suffix, block, monkeypatch):
    monkeypatch.setattr("_compression.BUFFER_SIZE", block)
    pieces = [b"", LINES[0][:3], LINES[0][3:], b"", *LINES[1:]]
    assert read(suffix, b"".join(map(COMPRESSIONS[suffix], pieces))) == RECORDS


@pytest.mark.parametrize("suffix", COMPRESSIONS)
def test_streams_of_any_length_and_ratio_are_read_whole(suffix):
    generator = random.Random(0)
    texts = [generator.randbytes(2**size).hex() * 2 ** (17 - size) for size in range(0, 18, 2)]
    texts += [generator.randbytes(generator.randrange(1, 9000)).hex() for _ in range(40)]
    records = [{"text": text} for text in texts]
    streams = (COMPRESSIONS[suffix](json.dumps(record).encode() + b"\n") for record in records)
    assert read(suffix, b"".join(streams)) == records


@pytest.mark.parametrize("suffix", COMPRESSIONS)
def test_a_stream_turned_to_zeros_is_refused(suffix):
    first, second, third, _ = map(COMPRESSIONS[suffix], LINES)
    for rest in (b"", third):
        with pytest.raises(D3dsError, match="damaged or cut short"):
            read(suffix, first + bytes(len(second)) + rest)


def packed(kind):
    content = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(content, "w") as archive:
            archive.writestr("a.jsonl", b"".join(LINES))
    else:
        with tarfile.open(fileobj=content, mode="w:gz") as archive:
            member = tarfile.TarInfo("a.jsonl")
            member.size = sum(map(len, LINES))
            archive.addfile(member, io.BytesIO(b"".join(LINES)))
    return content.getvalue()


POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        *((name, POINTER, "git lfs pull") for name in ("a.zst", "a.txt", "a.jsonl", "a.parquet")),
        ("a.txt", "/annex/objects/MD5E-s9--0123.txt\n", "git annex get"),
        ("a.zip", packed("zip"), "Unpack it"),
        ("a.tar.gz", packed("tar"), "Unpack it"),
        ("a.jsonl.gz", gzip.compress(gzip.compress(LINES[0])), "compressed twice"),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_what_is_not_data_is_refused_even_with_skip_broken(write, texts, name, content, message):
    good = write("good.txt", "some good text")
    with pytest.raises(D3dsError, match=f"{name}: .*{message}"):
        texts(good, write(name, content), skip_broken=True)


def test_an_error_page_under_an_archive_s_name_is_refused(write, texts):
    with pytest.raises(D3dsError, match=r"a\.zst: it is not compressed"):
        texts(write("a.zst", "<h1>404 Not Found</h1>"))
