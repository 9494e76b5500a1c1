"""The block-hashed CountSketch on a GPU, with the hash of `hashing.py`.

Scattering blocks into buckets would need atomic additions, whose order varies from run to run.
So blocks are listed once by their first bucket (8 bytes for 64 elements), and each program gathers
the blocks of one bucket and sums them in registers, always in the same order.

Whole blocks are read in aligned vectors of 16 bytes, whatever their addresses. The partial blocks
at the ends of a run have a list and a launch of their own, so that they slow nothing else.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from numba import njit

from d3ds_kernels.hashing import BLOCK, below, splitmix
from d3ds_kernels.runs import Runs

ROWS = 64  # whole blocks of a 16-bit type that a program reads at a time
_PARTIAL_ROWS = 4  # the same for partial blocks, of which a bucket has few
_PROGRAMS = 8192  # enough to keep every multiprocessor busy to the end
_BLOCK_BITS = 40  # an entry of the list is a run's number, and below it a block's
_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


class TritonSketch:
    """Sketches tensors whose elements `runs` describes, without making the host wait."""

    def __init__(self, runs: Runs, dim: int, device: torch.device) -> None:
        keys, starts, stops = runs.keys, runs.starts, runs.starts + runs.lengths
        self._runs, self._device = runs, device
        self._tables = self._on_device(keys.view(np.int64), starts, stops)
        self._lists = {
            partial: self._on_device(*_blocks_by_bucket(keys, starts, stops, dim, partial))
            for partial in (False, True)
        }
        # Lane j of the blocks that begin at bucket b belongs to bucket b + j.
        buckets, lanes = torch.arange(dim, device=device), torch.arange(BLOCK, device=device)
        self._sources = (buckets[:, None] - lanes) % dim
        self._pointers: list[int] = []

    def __call__(self, pieces: Sequence[torch.Tensor], squares: bool) -> torch.Tensor:
        """Return [1 or 2, dim] in float64: the sketch, and with `squares` that of the squares."""
        dtype, dim = pieces[0].dtype, len(self._sources)
        pointers = [dtype.itemsize, *(piece.data_ptr() for piece in pieces)]
        if pointers != self._pointers:  # flat buffers stay put, so this is rare
            # An origin is the address that element 0 of a run's parameter would have.
            origins = self._runs.addresses(pieces) - self._runs.starts * dtype.itemsize
            unaligned = np.cumsum(np.append(0, origins % 16 != 0))
            self._pointers, self._origins = pointers, self._on_device(origins, unaligned)
        by_lane = torch.zeros((1 + squares, dim, BLOCK), dtype=torch.float64, device=self._device)
        for partial, (entries, bounds) in self._lists.items():
            if len(entries) == 0:
                continue
            rows = _PARTIAL_ROWS if partial else ROWS * 2 // dtype.itemsize
            splits = min(-(-_PROGRAMS // dim), -(-len(entries) // (dim * rows)))
            sums = by_lane.new_empty((1 + squares, splits, dim, BLOCK), dtype=torch.float32)
            with torch.cuda.device_of(sums):  # Triton launches on the current device
                sum_blocks[(dim, splits)](
                    sums,
                    *self._origins,
                    entries,
                    bounds,
                    *self._tables,
                    TYPE=_TYPES[dtype],
                    SQUARES=squares,
                    PARTIAL=partial,
                    ROWS=rows,
                )
            by_lane += sums.sum(dim=1, dtype=torch.float64)
        return by_lane.gather(1, self._sources.expand_as(by_lane)).sum(dim=2)

    def _on_device(self, *tables: np.ndarray) -> list[torch.Tensor]:
        return [torch.from_numpy(table).to(self._device) for table in tables]


def random_signs(key: int, start: int, count: int, device: torch.device) -> torch.Tensor:
    """Return the int8 signs of `count` elements from `start` on, as the CPU kernel does."""
    lead = start % BLOCK
    programs = -(-(lead + count) // (ROWS * BLOCK))
    signs = torch.empty(programs * ROWS * BLOCK, dtype=torch.int8, device=device)
    with torch.cuda.device_of(signs):
        write_signs[(programs,)](signs, key >> 32, key % 2**32, start // BLOCK, ROWS=ROWS)
    return signs[lead : lead + count]


@njit(cache=True, nogil=True)
def _blocks_by_bucket(
    keys: np.ndarray, starts: np.ndarray, stops: np.ndarray, dim: int, partial: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Sort the whole or the partial blocks by their first bucket, with a counting sort.

    Bucket b has the entries from bounds[b] to bounds[b + 1].
    """
    bounds = np.zeros(dim + 1, np.int64)
    for run, key in enumerate(keys):
        for block in _blocks_of(starts[run], stops[run], partial):
            bounds[1 + np.int64(below(splitmix(key, 2 * block + 1), dim))] += 1
    bounds = np.cumsum(bounds)
    entries, free = np.empty(bounds[-1], np.int64), bounds.copy()
    for run, key in enumerate(keys):
        for block in _blocks_of(starts[run], stops[run], partial):
            bucket = below(splitmix(key, 2 * block + 1), dim)
            entries[free[bucket]] = run << _BLOCK_BITS | block
            free[bucket] += 1
    return entries, bounds


@njit(cache=True, nogil=True)
def _blocks_of(start: int, stop: int, partial: bool) -> np.ndarray:
    """Return the blocks that elements `start` to `stop` fill wholly, or with `partial` in part."""
    if not partial:
        return np.arange((start + BLOCK - 1) // BLOCK, stop // BLOCK)
    ends = np.unique(np.array([start, stop - 1]) // BLOCK)
    return ends[(ends * BLOCK < start) | ((ends + 1) * BLOCK > stop)]


@triton.jit
def _is_negative(key: tl.tensor, block: tl.tensor) -> tl.tensor:
    """Return [blocks, 64] sign bits, from output 2 * block of SplitMix64."""
    x = key.to(tl.uint64) + (2 * block + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    x = x ^ (x >> 31)
    lane = tl.arange(0, 64)[None, :]
    half = tl.where(lane < 32, x.to(tl.uint32)[:, None], (x >> 32).to(tl.uint32)[:, None])
    return (half >> (lane % 32).to(tl.uint32)) & 1 != 0


@triton.jit
def _shifted(lower: tl.tensor, upper: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """Return the 64 bits that begin `bits` into `lower`. One shift by 64 would be undefined."""
    return (lower >> bits) | ((upper << 1) << (63 - bits))


@triton.jit
def _load_whole_blocks(
    address: tl.tensor, wanted: tl.tensor, any_unaligned: tl.tensor, TYPE: tl.constexpr
) -> tl.tensor:
    """Load [blocks, 64] elements, one block from each address.

    Each 16 bytes of an unaligned block lie across two aligned vectors, and are shifted together
    in registers. Every vector that is read holds a part of the block, so it is in a mapped page.
    """
    lead = (address & 15).to(tl.uint32)
    aligned = tl.multiple_of((address & -16).to(tl.pointer_type(tl.uint64)), 16)
    vector, half = tl.arange(0, TYPE.primitive_bitwidth // 2), tl.arange(0, 2)
    halves = aligned[:, None, None] + (2 * vector[None, :, None] + half[None, None, :])
    a, b = tl.split(tl.load(halves, wanted[:, None, None], other=0))
    if any_unaligned:
        c, d = tl.split(tl.load(halves + 2, (wanted & (lead > 0))[:, None, None], other=0))
        skips_a, bits = (lead >= 8)[:, None], (lead % 8 * 8).to(tl.uint64)[:, None]
        x, y, z = tl.where(skips_a, b, a), tl.where(skips_a, c, b), tl.where(skips_a, d, c)
        a, b = _shifted(x, y, bits), _shifted(y, z, bits)
    words = tl.join(a, b)
    words = tl.join(words.to(tl.uint32), (words >> 32).to(tl.uint32))
    if TYPE.primitive_bitwidth == 16:
        words = tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))
    return tl.reshape(words, (address.shape[0], 64)).to(TYPE, bitcast=True)


@triton.jit
def sum_blocks(
    sums: tl.tensor,
    origins: tl.tensor,
    unaligned: tl.tensor,
    entries: tl.tensor,
    bounds: tl.tensor,
    keys: tl.tensor,
    starts: tl.tensor,
    stops: tl.tensor,
    TYPE: tl.constexpr,
    SQUARES: tl.constexpr,
    PARTIAL: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Program (b, s) adds up, lane by lane, share s of the blocks that begin at bucket b.

    `unaligned[r]` counts the runs before run r whose blocks are not aligned in memory.
    """
    bucket, split = tl.program_id(0), tl.program_id(1)
    dim, splits = tl.num_programs(0), tl.num_programs(1)
    lane = tl.arange(0, 64)
    linear, square = tl.zeros((ROWS, 64), tl.float32), tl.zeros((ROWS, 64), tl.float32)
    first = tl.load(bounds + bucket)
    at, count = split * ROWS, (tl.load(bounds + bucket + 1) - first).to(tl.int32)
    while at < count:
        row = at + tl.arange(0, ROWS)
        entry = tl.load(entries + first + tl.minimum(row, count - 1))
        run, block = (entry >> 40).to(tl.uint32), entry & 0xFFFFFFFFFF
        address = tl.load(origins + run) + block * (8 * TYPE.primitive_bitwidth)
        if PARTIAL:
            index = 64 * block[:, None] + lane[None, :]
            inside = (row < count)[:, None] & (index >= tl.load(starts + run)[:, None])
            inside &= index < tl.load(stops + run)[:, None]
            pointers = address.to(tl.pointer_type(TYPE))[:, None] + lane[None, :]
            values = tl.load(pointers, inside, other=0).to(tl.float32)
        else:
            # A bucket lists its blocks by run, so the first and the last row bound all their runs.
            first_run = tl.load(entries + first + at) >> 40
            last_run = tl.load(entries + first + tl.minimum(at + ROWS, count) - 1) >> 40
            any_unaligned = tl.load(unaligned + last_run + 1) > tl.load(unaligned + first_run)
            values = _load_whole_blocks(address, row < count, any_unaligned, TYPE).to(tl.float32)
        signed = tl.where(_is_negative(tl.load(keys + run), block), -values, values)
        linear += signed
        if SQUARES:
            square += signed * values
        at += splits * ROWS
    index = (split * dim + bucket).to(tl.int64) * 64 + lane
    tl.store(sums + index, tl.sum(linear, 0))
    if SQUARES:
        tl.store(sums + (splits * dim).to(tl.int64) * 64 + index, tl.sum(square, 0))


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
