"""The block-hashed CountSketch on a GPU, with the hash of `hashing.py`.

Scattering blocks into buckets would need atomic additions, whose order varies from run to run.
So blocks are listed once by their first bucket (8 bytes for 64 elements), and each program gathers
the blocks of one bucket and sums them in registers, always in the same order.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from numba import njit

from d3ds_kernels.hashing import BLOCK, below, splitmix
from d3ds_kernels.layout import Layout

ROWS = 64  # blocks that a program reads at a time
_PROGRAMS = 8192  # enough to keep every multiprocessor busy to the end
_BLOCK_BITS = 40  # an entry of the list is a run's number, and below it a block's
_VECTOR = 8  # elements in one 16-byte load of a 16-bit type
_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


class TritonSketch:
    def __init__(self, layout: Layout, dim: int, device: torch.device) -> None:
        keys, starts, lengths = layout.keys, layout.starts, layout.lengths
        self._layout, self._device = layout, device
        self._whole_vectors = not ((starts | lengths) % _VECTOR).any()
        entries, bounds = _blocks_by_bucket(keys, starts, lengths, dim)
        tables = (entries, bounds, keys.view(np.int64), starts, starts + lengths)
        self._tables = [torch.from_numpy(table).to(device) for table in tables]
        # Lane j of the blocks that begin at bucket b belongs to bucket b + j.
        buckets, lanes = torch.arange(dim, device=device), torch.arange(BLOCK, device=device)
        self._sources = (buckets[:, None] - lanes) % dim
        self._pointers: list[int] = []

    def __call__(self, pieces: Sequence[torch.Tensor], squares: bool) -> torch.Tensor:
        """The sketch, and with `squares` that of the squares: [1 or 2, dim], in float64."""
        dtype, dim = pieces[0].dtype, len(self._sources)
        pointers = [dtype.itemsize, *(piece.data_ptr() for piece in pieces)]
        if pointers != self._pointers:  # flat buffers stay put, so this is rare
            # Where element 0 of each run's parameter would be.
            origins = self._layout.addresses(pieces) - self._layout.starts * dtype.itemsize
            self._pointers, self._origins = pointers, torch.from_numpy(origins).to(self._device)
            self._is_aligned = self._whole_vectors and not (origins % 16).any()
        splits = min(-(-_PROGRAMS // dim), -(-len(self._tables[0]) // (dim * ROWS)))
        sums = torch.empty(
            (1 + squares, splits, dim, BLOCK), dtype=torch.float32, device=self._device
        )
        with torch.cuda.device_of(sums):  # Triton launches on the current device
            sum_blocks[(dim, splits)](
                sums,
                self._origins,
                *self._tables,
                TYPE=_TYPES[dtype],
                SQUARES=squares,
                ALIGNED=self._is_aligned,
                ROWS=ROWS,
            )
        by_lane = sums.sum(dim=1, dtype=torch.float64)
        return by_lane.gather(1, self._sources.expand_as(by_lane)).sum(dim=2)


def random_signs(key: int, start: int, count: int, device: torch.device) -> torch.Tensor:
    """The int8 signs of elements `start` to `start + count`, as the CPU's kernel gives them."""
    lead = start % BLOCK
    programs = -(-(lead + count) // (ROWS * BLOCK))
    signs = torch.empty(programs * ROWS * BLOCK, dtype=torch.int8, device=device)
    with torch.cuda.device_of(signs):
        write_signs[(programs,)](signs, key >> 32, key % 2**32, start // BLOCK, ROWS=ROWS)
    return signs[lead : lead + count]


@njit(cache=True, nogil=True)
def _blocks_by_bucket(
    keys: np.ndarray, starts: np.ndarray, lengths: np.ndarray, dim: int
) -> tuple[np.ndarray, np.ndarray]:
    """A counting sort. Bucket b has the entries from bounds[b] to bounds[b + 1]."""
    firsts, ends = starts // BLOCK, (starts + lengths + BLOCK - 1) // BLOCK
    bounds = np.zeros(dim + 1, np.int64)
    for piece, key in enumerate(keys):
        for block in range(firsts[piece], ends[piece]):
            bounds[1 + np.int64(below(splitmix(key, 2 * block + 1), dim))] += 1
    bounds = np.cumsum(bounds)
    entries, free = np.empty(bounds[-1], np.int64), bounds.copy()
    for piece, key in enumerate(keys):
        for block in range(firsts[piece], ends[piece]):
            bucket = below(splitmix(key, 2 * block + 1), dim)
            entries[free[bucket]] = piece << _BLOCK_BITS | block
            free[bucket] += 1
    return entries, bounds


@triton.jit
def _is_negative(key: tl.tensor, block: tl.tensor) -> tl.tensor:
    """[blocks, 64]: the bits of SplitMix64's output 2 * block."""
    x = key.to(tl.uint64) + (2 * block + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    x = x ^ (x >> 31)
    lane = tl.arange(0, 64)[None, :]
    half = tl.where(lane < 32, x.to(tl.uint32)[:, None], (x >> 32).to(tl.uint32)[:, None])
    return (half >> (lane % 32).to(tl.uint32)) & 1 != 0


@triton.jit
def sum_blocks(
    sums: tl.tensor,
    origins: tl.tensor,
    entries: tl.tensor,
    bounds: tl.tensor,
    keys: tl.tensor,
    starts: tl.tensor,
    stops: tl.tensor,
    TYPE: tl.constexpr,
    SQUARES: tl.constexpr,
    ALIGNED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    bucket, split = tl.program_id(0), tl.program_id(1)
    dim, splits = tl.num_programs(0), tl.num_programs(1)
    lane = tl.arange(0, 64)
    linear, square = tl.zeros((ROWS, 64), tl.float32), tl.zeros((ROWS, 64), tl.float32)
    at, end = tl.load(bounds + bucket) + split * ROWS, tl.load(bounds + bucket + 1)
    while at < end:
        row = at + tl.arange(0, ROWS)
        entry = tl.load(entries + row, row < end, other=0)
        piece, block = entry >> 40, entry & 0xFFFFFFFFFF
        origin = tl.load(origins + piece).to(tl.pointer_type(TYPE))
        start = tl.load(starts + piece) - 64 * block
        stop = tl.load(stops + piece, row < end, other=0) - 64 * block
        first = tl.maximum(start, 0).to(tl.int32)
        last = tl.minimum(tl.maximum(stop, 0), 64).to(tl.int32)
        if ALIGNED:  # lets the compiler use 16-byte loads
            origin = tl.multiple_of(origin, 16)
            first, last = first // 8 * 8, last // 8 * 8
        inside = (lane[None, :] >= first[:, None]) & (lane[None, :] < last[:, None])
        values = tl.load((origin + 64 * block)[:, None] + lane[None, :], inside, other=0)
        values = values.to(tl.float32)
        signed = tl.where(_is_negative(tl.load(keys + piece), block), -values, values)
        linear += signed
        if SQUARES:
            square += signed * values
        at += splits * ROWS
    place = (split * dim + bucket).to(tl.int64) * 64 + lane
    tl.store(sums + place, tl.sum(linear, 0))
    if SQUARES:
        tl.store(sums + (splits * dim).to(tl.int64) * 64 + place, tl.sum(square, 0))


@triton.jit(do_not_specialize=["key_high", "key_low", "first_block"])
def write_signs(
    signs: tl.tensor,
    key_high: tl.int64,
    key_low: tl.int64,
    first_block: tl.int64,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    key = key_high.to(tl.int64) << 32 | key_low.to(tl.int64)
    values = tl.where(_is_negative(key, first_block + row), -1, 1).to(tl.int8)
    tl.store(signs + row[:, None] * 64 + tl.arange(0, 64)[None, :], values)
