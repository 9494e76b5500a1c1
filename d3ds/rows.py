"""The ids of a batch's rows. A row is a sample, which may have been shifted or cut.

A row's id is its sample's id with two codes in the high bits. Both are 0 for a plain sample.

- The *shift* moves the sample along its source's text, so that each epoch has new cuts. Shifted
  epochs take the codes 1 to 15 in turn.
- The *piece* code is k + j for piece j of the k that a context ramp cuts the sample into. k is a
  power of two, so the code tells both. All rows of a step have the same k.

A conversation is neither shifted nor cut. While it is loaded, the piece code 1 + j names its branch
j. Such an id is never planned or stored.
"""

from typing import TypeVar

import numpy as np

Ids = TypeVar("Ids", int, np.ndarray)

_SHIFT_BITS, _PIECE_BITS = 44, 48  # where each code begins
SHIFTS, MOST_PIECES = 16, 1 << 14
_SIXTEENTHS = (0, 8, 4, 12, 2, 10, 6, 14, 1, 9, 5, 13, 3, 11, 7, 15)
"""How far each shift goes. Each halves one of the largest gaps that earlier epochs have left."""


def row_ids(samples: Ids, pieces: Ids | int = 0, shifts: Ids | int = 0) -> Ids:
    return samples + (pieces << _PIECE_BITS) + (shifts << _SHIFT_BITS)


def samples_of(ids: Ids) -> Ids:
    return ids - (ids >> _SHIFT_BITS << _SHIFT_BITS) * (ids >= 0)  # a pool's -1 stays as it is


def codes_of(ids: Ids) -> Ids:
    return (ids >> _PIECE_BITS) * (ids >= 0)


def uncut(ids: Ids) -> Ids:
    """Return the rows that these pieces were cut from."""
    return ids - (codes_of(ids) << _PIECE_BITS)


def shifts_of(ids: Ids) -> Ids:
    return (ids >> _SHIFT_BITS) % SHIFTS * (ids >= 0)


def shift_of_epoch(epoch: int) -> int:
    return (epoch - 1) % (SHIFTS - 1) + 1


def piece_of(row: int) -> tuple[int, int]:
    """Return the number of the piece that a row holds, from 0, and how many its sample has."""
    code = max(codes_of(int(row)), 1)
    count = 1 << (code.bit_length() - 1)
    return code - count, count


def pieces_in(ids: np.ndarray) -> int:
    """Return how many pieces the samples of this batch or window are cut into."""
    return piece_of(ids.flat[0])[1] if ids.size else 1


def first_pieces(ids: np.ndarray) -> np.ndarray:
    """Return the uncut rows whose first piece is among `ids`, so that each sample counts once."""
    codes = codes_of(ids)
    return uncut(ids)[codes & (codes - 1) == 0]


def shifted_by(row: int, seq_len: int) -> int:
    """Return the tokens by which a row's sample is shifted."""
    return _SIXTEENTHS[shifts_of(int(row))] * seq_len // SHIFTS


def spans_of(row: int, index: int, size: int, seq_len: int) -> list[tuple[int, slice]]:
    """Return where a row of text lies: in one or two samples, each with a slice of its tokens.

    The row's sample is number `index` of the `size` in its source. The last one is shifted round
    into the first, so every epoch has the same tokens.
    """
    number, count = piece_of(row)
    start = shifted_by(row, seq_len) + number * (seq_len // count)
    stop = start + seq_len // count
    own, following = (
        slice(start, min(stop, seq_len)),
        slice(max(start - seq_len, 0), stop - seq_len),
    )
    spans = [(index, own), ((index + 1) % size, following)]
    return [(sample, span) for sample, span in spans if span.start < span.stop]
