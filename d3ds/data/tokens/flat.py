"""Reads token files that have no index: all documents' ids in a row, with an EOS after each.

OLMo's `.npy` and nanoGPT's `.bin` are bare ids: despite its name, the first has no NumPy header.
llm.c's `.bin` begins with 256 int32: a magic number, a version and the count of ids. A `.npy` that
`np.save` wrote, as build-nanogpt's shards are, has NumPy's header.
"""

import io
import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from d3ds.data.digest import digest_of
from d3ds.data.readers.records import EmptyShard
from d3ds.data.remote.url import DataPath
from d3ds.data.tokens.hashing import QUICK, Checksum, Hasher, first_block, hash_files
from d3ds.data.tokens.mapped import Array, array_in
from d3ds.data.tokens.megatron import Index
from d3ds.data.tokens.token_file import Domain, TokenFile
from d3ds.errors import D3dsError
from d3ds.files import reading

LONGEST_DOCUMENT = 2**20
"""A document also ends at each multiple of this, so that no search for an EOS is long."""

_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_MAGIC = range(20240101, 20241232)  # all of its formats begin with a date
_TEXT = re.compile(rb"(\xef\xbb\xbf)?[\t-\r -~]{32,}\Z")
_OTHER_FORMATS = {
    "an archive, or a file of torch.save": rb"PK\x03\x04|\x1f\x8b\x08|\x28\xb5\x2f\xfd|BZh\d1AY"
    rb"|\xfd7zXZ|\x04\x22\x4d\x18|.{257}ustar",
    "a pickle": rb"\x80[\x04\x05]\x95.{4}\0{4}"
    rb"|\x80[\x02\x03](\x8a\x0al\xfc|c[\w.]+\n\w+\n|[\]}]q\0)",
    "a safetensors file": rb'.{4}\0{4}\{\s*"',
    "a Parquet, Arrow, HDF5 or GGUF file": rb"PAR1|ARROW1|\xff{4}|\x89HDF|GGUF",
    "a packed file of LitGPT": rb"LITPKDS",
    "an index of Megatron or fairseq": rb"MMIDIDX|TNTIDX",
}
_HIGH_HALVES = 16
"""No vocabulary has 2**20 ids, so the upper half of a 32-bit id is below this."""
_SEARCH_TOKENS = 2**12


class _Header(NamedTuple):
    """The type of a file's ids, and the offset of the first one in bytes."""

    dtype: np.dtype
    offset: int = 0
    expected_count: int | None = None
    """Only some headers state the number of ids."""


@dataclass(frozen=True)
class FlatIndex(Index):
    """An index whose arrays describe one long document. The real ones are found by their EOS."""

    tokens: Array
    eos: int

    def documents_within(self, start: int, stop: int) -> np.ndarray:
        return start + 1 + np.flatnonzero(self.tokens[start:stop][:-1] == self.eos)

    def document_start(self, token: int) -> int:
        """Return the first token of the document that holds `token`."""
        limit = token - token % LONGEST_DOCUMENT
        for page in range(token - token % _SEARCH_TOKENS, limit - 1, -_SEARCH_TOKENS):
            if len(ends := (found := self._ends_in(page))[found <= token]):
                return int(ends[-1])
        return limit

    def document_end(self, token: int) -> int:
        limit = min(token - token % LONGEST_DOCUMENT + LONGEST_DOCUMENT, len(self.tokens))
        for page in range(token - token % _SEARCH_TOKENS, limit, _SEARCH_TOKENS):
            if len(ends := (found := self._ends_in(page))[found > token]):
                return int(ends[0])
        return limit

    def _ends_in(self, page: int) -> np.ndarray:
        return page + 1 + np.flatnonzero(self.tokens[page : page + _SEARCH_TOKENS] == self.eos)


def open_flat(
    path: DataPath, dtype: str | None, eos: int, hasher: Hasher = hash_files
) -> TokenFile:
    """Open a flat file. Without the user's `dtype`, the first 64 KiB decide that of bare ids."""
    with reading(path):
        return _open(path, None if dtype is None else np.dtype(dtype), eos, hasher)


def _open(path: DataPath, given: np.dtype | None, eos: int, hasher: Hasher) -> TokenFile:
    start, size = first_block(path), path.stat().st_size
    dtype, offset, expected_count = _read_header(path, start) or _bare(path, start, size, given)
    if given is not None and given != dtype:
        raise D3dsError(f"{path}: its header says {dtype.name}, not {given.name}. Leave out dtype")
    count, spare = divmod(size - offset, dtype.itemsize)
    if spare or count < 0 or expected_count not in (None, count):
        expected = (
            f"the {expected_count:,} ids of its header"
            if expected_count
            else "a whole number of ids"
        )
        raise D3dsError(
            f"{path}: its {size:,} bytes do not hold {expected}, as {dtype.name}. "
            "Is the file cut short?"
        )
    if not count:
        raise EmptyShard(f"{path}: the file is empty")
    as_bytes = np.dtype("u1")  # a header is no token
    digest = digest_of(hasher([path], as_bytes, QUICK).digest, dtype.str)
    first_ids = np.frombuffer(start[offset:], dtype)
    highest = int(first_ids.max(initial=0))
    is_bare_mask = given is None and not offset and max(start) == 1
    if first_ids.min(initial=0) < 0 or highest == 1 or is_bare_mask:
        raise D3dsError(f"{path}: it holds labels or a mask, not token ids. Leave it out")
    tokens = array_in(path, dtype, count, offset)
    index = FlatIndex(dtype, np.array([count]), np.array([0]), np.array([0, 1]), tokens, eos)
    whole = Domain(documents=1, tokens=count, highest_id=highest, digest=digest)
    return TokenFile(
        str(path), index, tokens, None, [whole], None, Checksum([path], as_bytes, hasher)
    )


def _read_header(path: DataPath, start: bytes) -> _Header | None:
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return _numpy_header(path, io.BytesIO(start))
    magic, version, count = np.frombuffer(start[:12].ljust(12, b"\0"), "<i4").tolist()
    if magic not in _LLMC_MAGIC:
        return None
    if (magic, version) not in _LLMC_DTYPES:
        raise D3dsError(
            f"{path}: this file of llm.c (magic number {magic}, version {version}) is not one of "
            "training tokens"
        )
    return _Header(np.dtype(_LLMC_DTYPES[magic, version]), _LLMC_HEADER_BYTES, count)


def _numpy_header(path: DataPath, file: io.BytesIO) -> _Header:
    formats = np.lib.format
    try:
        is_first = formats.read_magic(file) == (1, 0)
        read = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
        shape, by_columns, dtype = read(file)
    except ValueError:
        raise D3dsError(f"{path}: its NumPy header is damaged or cut short") from None
    if dtype.kind not in "iu" or by_columns:
        order = " in Fortran order" * by_columns
        raise D3dsError(f"{path} holds {dtype}{order}, and not rows of integer token ids")
    return _Header(dtype, file.tell(), int(np.prod(shape)))


def _is_chunk(start: bytes, size: int) -> bool:
    """Whether it begins as LitData and MDS do: a count of items, their offsets, the file's size."""
    words = np.frombuffer(start, "<u4", len(start) // 4).astype(np.int64)
    if len(words) < 3 or not words[0]:
        return False
    offsets = words[1 : words[0] + 2]
    are_ordered = offsets[0] >= 4 * (words[0] + 2) and (np.diff(offsets) >= 0).all()
    is_whole = len(offsets) > words[0]
    return bool(are_ordered and (offsets[-1] == size if is_whole else offsets[-1] < size))


def _bare(path: DataPath, start: bytes, size: int, given: np.dtype | None) -> _Header:
    """Find the type of bare ids. Read at half their width, every second one would be tiny."""
    kinds = [kind for kind, magic in _OTHER_FORMATS.items() if re.match(magic, start, re.DOTALL)]
    if kinds or _is_chunk(start, size):
        raise D3dsError(
            f"{path}: this is {kinds[0] if kinds else 'a chunk of LitData or MDS'}, not bare token "
            "ids. Load it with the tool that wrote it, and save the ids with np.save"
        )
    if given is not None:
        return _Header(given)
    if _TEXT.match(start):
        raise D3dsError(
            f"{path}: this looks like text or a Git LFS pointer, and not like token ids. "
            "If it does hold them, name their type with dtype"
        )
    for width in (2, 4):
        pairs = np.frombuffer(start, f"<u{width}", len(start) // (2 * width) * 2).reshape(-1, 2)
        low, high = pairs.max(axis=0, initial=0).tolist()
        if not (high == 0 < low or high < _HIGH_HALVES <= low // 16):
            return _Header(np.dtype(f"<u{width}"))
    return _Header(np.dtype("<u8"))
