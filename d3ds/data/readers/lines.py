"""Reorders the lines of a JSONL file, with only scores and offsets in memory."""

import codecs
import io
import math
import os
import tempfile
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np

from d3ds.data.readers.json_files import read_json_lines
from d3ds.data.readers.records import MAX_RECORD_CHARS, TOO_LONG, BrokenRecord, score_of
from d3ds.data.readers.streams import naming_faults, open_text
from d3ds.data.remote.url import DataPath
from d3ds.errors import D3dsError
from d3ds.files import reading, replacing, writing_to

_BUFFER_SIZE = 2**20
_LONGEST_LINE = 4 * MAX_RECORD_CHARS


def reorder_lines(
    source: DataPath, target: Path, field: str | None, arrange: Callable[[np.ndarray], np.ndarray]
) -> int:
    """Write `source`'s lines in the order that `arrange` gives their scores. Return how many."""
    with writing_to(target):
        target.parent.mkdir(parents=True, exist_ok=True)
    with _as_plain_utf8(source, target.parent) as file:
        scores, starts, stops = _index(source, file, field)
        order = arrange(np.frombuffer(scores))
        with writing_to(target), replacing(target) as new, new.open("wb", _BUFFER_SIZE) as out:
            for at in order:
                line = os.pread(file.fileno(), stops[at] - starts[at], starts[at])
                out.write(line if line.endswith(b"\n") else line + b"\n")
    return len(order)


@contextmanager
def _as_plain_utf8(path: DataPath, scratch: Path) -> Iterator[IO[bytes]]:
    """Open the file, or a plain copy if it is remote, compressed or in another encoding."""
    with reading(path):
        raw = path.open("rb", _BUFFER_SIZE)
    with raw:
        with naming_faults(path), open_text(raw) as text:
            text.read(2**16)  # tells it the line ends
            is_utf8 = text.buffer is raw and text.encoding.startswith("utf-8")
            is_plain = is_utf8 and text.newlines != "\r"
        if is_plain and isinstance(path, Path):
            raw.seek(0)
            yield raw
            return
        with writing_to(scratch), tempfile.TemporaryFile(dir=scratch) as plain:
            plain.writelines(_utf8_blocks(path, raw))
            plain.seek(0)
            yield plain


def _utf8_blocks(path: DataPath, raw: IO[bytes]) -> Iterator[bytes]:
    with naming_faults(path), open_text(raw) as text:
        while block := text.read(_BUFFER_SIZE):
            yield block.encode(errors="surrogateescape")


def _index(path: DataPath, file: IO[bytes], field: str | None) -> tuple[array, array, array]:
    """Return each line's score, and the byte offsets at which it starts and stops."""
    only_score: Any = msgspec.defstruct("Scored", [("score", float)], rename={"score": field or ""})
    decode = msgspec.json.Decoder(only_score).decode
    scores, starts, stops = array("d"), array("q"), array("q")
    stop = number = 0
    while line := file.readline(_LONGEST_LINE):
        start, stop, number, score = stop, stop + len(line), number + 1, math.nan
        with suppress(ValueError, RecursionError):
            score = decode(line).score
        if math.isnan(score):  # msgspec takes only a number under the exact name
            try:
                found = _parse_score(line, field)
            except BrokenRecord as error:
                raise D3dsError(f"{path}, line {number}: {error}") from None
            if found is None:
                continue
            start, score = stop - len(line.removeprefix(codecs.BOM_UTF8)), found
        scores.append(score)
        starts.append(start)
        stops.append(stop)
    if not scores:
        raise D3dsError(f"{path}: it is empty")
    return scores, starts, stops


def _parse_score(line: bytes, field: str | None) -> float | None:
    """Read the score as training would. Return None for a blank line."""
    if len(line) == _LONGEST_LINE:
        raise BrokenRecord(TOO_LONG)
    for _, record in read_json_lines(io.StringIO(line.rstrip().decode(errors="replace"))):
        if isinstance(record, BrokenRecord):
            raise record
        return 0.0 if field is None else score_of(record, field)
    return None
