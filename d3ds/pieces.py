"""Ids for the pieces that a context ramp cuts samples into.

A piece's id is its sample's id, with a code in the high bits. Piece j of k has the code k + j, and
k is a power of two, so the code tells both. A whole sample has the code 0, so its id is unchanged.
All rows of a step are cut alike.
"""

from typing import TypeVar

import numpy as np

Ids = TypeVar("Ids", int, np.ndarray)

_SAMPLE_BITS = 48
MOST_PIECES = 1 << 14


def piece_ids(samples: Ids, codes: Ids) -> Ids:
    return samples + (codes << _SAMPLE_BITS)


def samples_of(ids: Ids) -> Ids:
    return ids - (codes_of(ids) << _SAMPLE_BITS)


def codes_of(ids: Ids) -> Ids:
    return (ids >> _SAMPLE_BITS) * (ids >= 0)  # a pool's absent candidate stays as it is


def piece_of(index: int) -> tuple[int, int]:
    """Return the number of the piece that an id names, from 0, and how many its sample has."""
    code = max(codes_of(int(index)), 1)
    count = 1 << (code.bit_length() - 1)
    return code - count, count


def pieces_in(ids: np.ndarray) -> int:
    """Return how many pieces the samples of this batch or window are cut into."""
    return piece_of(ids.flat[0])[1] if ids.size else 1


def first_pieces(ids: np.ndarray) -> np.ndarray:
    """Return the samples whose first piece is among `ids`, so that each counts once."""
    codes = codes_of(ids)
    return samples_of(ids[codes & (codes - 1) == 0])
