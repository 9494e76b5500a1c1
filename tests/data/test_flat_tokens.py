"""Token files of OLMo, nanoGPT and llm.c, written here as those tools write them."""

import gzip
import io
import pickle
import struct
from itertools import pairwise

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st

from d3ds.data.samples.origins import Origin, Origins
from d3ds.data.tokens import flat
from d3ds.data.tokens.token_file import open_token_file
from d3ds.errors import D3dsError
from tests.support.runs import cli

IDS = [*b"one", 256, *b"a second", 256, 256, *b"3.", 256, *b"end"]


def bare(ids, dtype):
    return np.array(ids, dtype).tobytes()


def llmc(ids, magic=20240520, version=1, dtype="<u2"):
    return bare([magic, version, len(ids), *[0] * 253], "<i4") + bare(ids, dtype)


def saved(array):
    np.save(content := io.BytesIO(), array)
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("nanogpt.bin", bare(IDS, "<u2")),
        *(("olmo.npy", bare(IDS, dtype)) for dtype in ("<u2", "<u4", "<u8")),
        ("llmc.bin", llmc(IDS)),
        ("llmc.bin", llmc(IDS, 20240801, 7, "<u4")),
        ("numpy.npy", saved(np.array(IDS, "<u2"))),
        ("rows.npy", saved(np.array(IDS, ">i8").reshape(4, 5))),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_each_layout_gives_its_ids(write, parts, tmp_path, name, content):
    path = write(f"set/{name}", content)
    if name == "olmo.npy":
        write("set/olmo.csv.gz", gzip.compress(b"0,4,id,source,1\n"))
    for source in (path, path.parent):
        [part] = parts(source)
        assert [token for n in range(len(part)) for token in part[n].input_ids] == IDS
    cli("prepare", path, "--output", tmp_path / "out", "--tokenizer", "bytes")
    merged = open_token_file(tmp_path / "out")
    assert (merged.tokens[:].tolist(), merged.index.lengths[:].tolist()) == (IDS, [4, 9, 1, 3, 3])


@pytest.mark.parametrize(("dtype", "vocabulary"), [("<u2", 4), ("<u2", 50257), ("<u4", 100278)])
def test_the_width_is_told_from_the_ids(write, parts, dtype, vocabulary):
    ids = np.random.default_rng(0).integers(vocabulary, size=64)
    [part] = parts(write("a.npy", bare(ids, dtype)), vocab_size=vocabulary, seq_len=64)
    assert part[0].input_ids.tolist() == ids.tolist()


def test_dtype_overrides_it(write, parts):
    [part] = parts({"path": write("a.bin", b"some text, as bytes " * 4), "dtype": "uint8"})
    assert part[0].input_ids.tolist() == [*b"some"]
    for path, message in [
        (write("b.bin", llmc(IDS)), "header says"),
        (write("c", "text"), "is for"),
    ]:
        with pytest.raises(D3dsError, match=message):
            parts({"path": path, "dtype": "uint32"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (llmc(IDS)[:-2], "do not hold the 20 ids of its header"),
        (llmc(IDS)[:100], "cut short"),
        (llmc(IDS, magic=20240326, version=3), "not one of training tokens"),
        (bare(IDS, "<u4")[:-2], "whole number of ids, as uint32"),
        (bare([1, 70000, 3, 4], "<u4"), "token id 70000 is beyond"),
        (saved(np.zeros(8)), "holds float64"),
        (saved(np.arange(8))[:40], "header is damaged"),
        (gzip.compress(bare(IDS, "<u2")), "an archive"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:1234\n", "LFS pointer"),
        (bare([0, 0, 0, 1, 1, 1, 1, 0], bool), "labels or a mask"),
        (saved(np.array([1, 1, 1, 0])), "labels or a mask"),
        (saved(np.array([-100, -100, 7, 8])), "labels or a mask"),
        (b"", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_whole_tokens_is_refused(write, parts, content, message):
    with pytest.raises(D3dsError, match=rf"a\.npy.*{message}"):
        parts(write("a.npy", content))


def torch_saved(**options):
    torch.save(torch.tensor(IDS), content := io.BytesIO(), **options)
    return content.getvalue()


def chunk(items):
    """As LitData and MDS lay out items: their count, their offsets, and then themselves."""
    offsets = 4 * (len(items) + 2) + np.cumsum([0, *map(len, items)])
    return bare([len(items), *offsets], "<u4") + b"".join(items)


@pytest.mark.parametrize("dtype", [None, "uint16"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"LITPKDS" + struct.pack("<QBQ", 1, 8, len(IDS)) + bare(IDS, "<u2"), "LitGPT"),
        *((chunk([bare(IDS, "<u2")] * count), "LitData") for count in (1, 3, 20000)),
        (torch_saved(), "torch.save"),
        (torch_saved(_use_new_zipfile_serialization=False), "a pickle"),
        *((pickle.dumps(ids, n), "a pickle") for ids in (IDS, np.array(IDS)) for n in (2, 3, 4, 5)),
        (safetensors.numpy.save({"ids": np.array(IDS)}), "safetensors"),
        (b"MMIDIDX\0\0" + bytes(25), "an index"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_tool_s_header_is_never_read_as_ids(write, parts, content, message, dtype):
    with pytest.raises(D3dsError, match=rf"a\.bin: this is .*{message}"):
        parts({"path": write("a.bin", content), "dtype": dtype}, vocab_size=2**32)


@pytest.mark.parametrize("dtype", ["<u2", "<u4"])
def test_no_first_id_makes_bare_ids_look_like_a_header(dtype):
    rest = np.random.default_rng(0).integers(50257, size=15).tolist()
    for first in range(50257):
        content = bare([first, *rest], dtype)
        assert flat._bare("a.bin", content, len(content), np.dtype(dtype)).offset == 0


@pytest.mark.parametrize(
    ("ids", "mask"),
    [("token_ids_part_0000.npy", "labels_mask_part_0000.npy"), ("input_ids.npy", "label_mask.npy")],
)
def test_olmo_s_label_masks_are_neither_read_nor_ignored(write, parts, ids, mask):
    tokens = write(f"set/{ids}", bare(IDS, "<u4"))
    masks = write(f"set/{mask}", bare(np.arange(len(IDS)) > 5, bool))
    write("set/dataset_statistics.json", "{}")
    for source in (tokens.parent, tokens, masks):
        with pytest.raises(D3dsError, match=f"{mask} is a label mask"):
            parts(source)
    masks.unlink()
    assert parts(tokens)[0].stats.tokens == len(IDS)


def test_documents_end_at_each_eos(write, parts):
    path = write("a.bin", bare(IDS, "<u2"))
    [part] = parts(path, seq_len=10, separate_documents=True)
    assert part[0].position_ids.tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 4, 5]
    origins = Origins(part)
    assert [piece.origin.line for piece in origins.in_sample(1)] == [5, 14, 15, 18]
    assert [p[:3] for p in origins.of_document(Origin(str(path), 5))] == [(0, 4, 10), (1, 0, 3)]
    assert origins.of_document(Origin(str(path), 6)) is None


@given(st.lists(st.sampled_from([0, 1, 1, 1, 1, 1]), min_size=1, max_size=50))
def test_the_search_finds_every_tokens_document(ids):
    index = flat.FlatIndex(None, None, None, None, np.array(ids), eos=0)
    ends = [n + 1 for n, token in enumerate(ids) if token == 0]
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(flat, "LONGEST_DOCUMENT", 16)
        patched.setattr(flat, "_SEARCH_TOKENS", 4)
        for start, end in pairwise(sorted({*range(0, len(ids), 16), *ends, len(ids)})):
            for token in range(start, end):
                assert (index.document_start(token), index.document_end(token)) == (start, end)
