"""Hashes of a sample's prefixes, by which a layout finds what samples share without reading them.

A sample's signature is a row of numbers. The first counts the tokens that its own documents share
with each other. The rest are the hashes of its first document, cut at each of `LENGTHS`, and are 0
beyond its end.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.data.prefix import member
from d3ds.data.tokens.cache import load_json
from d3ds.data.tokens.mapped import MappedArray
from d3ds.files import sync, write_atomically

SHORTEST = 16
LENGTHS = np.geomspace(SHORTEST, 65_536, 63).round().astype(np.int64)
"""Each is 14% above the last, so a common prefix is taken for at most that much too short."""
WIDTH = 1 + len(LENGTHS)
_FACTORS = np.random.PCG64(0).random_raw(LENGTHS[-1]) | 1


def in_tree_order(documents: Sequence[np.ndarray]) -> Iterator[tuple[int, int]]:
    """Yield each document's index, and the length of its common prefix with the one before.

    No earlier document has a longer one. A document comes before those that are prefixes of it.
    """
    last = documents[0][:0]
    for index in sorted(range(len(documents)), key=lambda n: documents[n].tobytes(), reverse=True):
        length = min(len(last), len(documents[index]))
        differs = last[:length] != documents[index][:length]
        yield index, int(differs.argmax()) if differs.any() else length
        last = documents[index]


def signature_of(tokens: Any, positions: Any = None) -> np.ndarray:
    """Return a sample's signature. Its documents begin where `positions` are 0."""
    signature, first = np.zeros(WIDTH, np.uint32), np.asarray(tokens)
    if first.ndim != 1 or first.dtype.kind not in "iu":  # a collator will make the token ids
        return signature
    if positions is not None:
        documents = np.split(first, np.flatnonzero(np.asarray(positions)[1:] == 0) + 1)
        signature[0] = sum(shared for _, shared in in_tree_order(documents) if shared >= SHORTEST)
        first = documents[0]
    first = first[: len(_FACTORS)].astype(np.uint64)
    lengths = LENGTHS[: np.searchsorted(LENGTHS, len(first), side="right")]
    sums = np.cumsum(first * _FACTORS[: len(first)])
    signature[1 : 1 + len(lengths)] = sums[lengths - 1] >> 32 | 1
    return signature


def write_signatures(path: Path, samples: Iterable[Any]) -> None:
    """Write the signatures of all samples. Their number goes to `path` last, to mark them whole."""
    path.unlink(missing_ok=True)
    with member(path, ".hashes").open("wb") as file:
        for sample in samples:
            file.write(signature_of(sample.input_ids, sample.position_ids).astype("<u4").tobytes())
        count = file.tell() // (4 * WIDTH)
    sync(member(path, ".hashes"))
    write_atomically(path, str(count))


def load_signatures(path: Path) -> MappedArray | None:
    samples, file = load_json(path), member(path, ".hashes")
    if samples is None or not file.exists() or file.stat().st_size != 4 * WIDTH * samples:
        return None
    return MappedArray(file, "<u4", WIDTH * samples)
