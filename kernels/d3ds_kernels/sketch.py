"""The block-hashed CountSketch on the CPU. It reads its input once and stores no matrix."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import carray, njit, types
from numba.extending import intrinsic

from d3ds_kernels.hashing import BLOCK, below, splitmix
from d3ds_kernels.runs import Runs

# Sums run in float32, for speed, and move to float64 often enough that rounding stays near 1e-6.
_FLUSH_BLOCKS = 1 << 14
_LANES = 32  # one 32-bit word of signs
_LINE = 64  # bytes
_AHEAD = 8192  # bytes; the stores to random buckets mislead some processors' own prefetching


class CpuSketch:
    """Sketches host tensors whose elements `runs` describes, in one pass on one core."""

    def __init__(self, runs: Runs, dim: int) -> None:
        self._runs, self._dim = runs, dim

    def __call__(self, pieces: Sequence[torch.Tensor], squares: bool) -> torch.Tensor:
        """Return [1 or 2, dim] in float64: the sketch, and with `squares` that of the squares."""
        if pieces[0].dtype == torch.float16:  # not every processor can widen it
            pieces = [piece.float() for piece in pieces]
        like = np.empty(0, np.uint16 if pieces[0].dtype == torch.bfloat16 else np.float32)
        runs, sums = self._runs, np.zeros((1 + squares, self._dim))
        tables = (runs.addresses(pieces), runs.keys, runs.starts, runs.lengths)
        _add_runs(like, *tables, sums[0], sums[1] if squares else None)
        return torch.from_numpy(sums)


def random_signs(key: int, start: int, count: int) -> torch.Tensor:
    """Return the int8 signs of `count` elements from `start` on. No sharding changes them."""
    lead = start % BLOCK
    blocks = -(-(lead + count) // BLOCK)
    return torch.from_numpy(_block_signs(np.uint64(key), start // BLOCK, blocks)[lead:][:count])


@njit(cache=True, nogil=True)
def _block_signs(key: np.uint64, first_block: int, blocks: int) -> np.ndarray:
    signs = np.empty((blocks, BLOCK), np.int8)
    for block in range(blocks):
        bits = splitmix(key, 2 * (first_block + block))
        for lane in range(BLOCK):
            signs[block, lane] = -1 if (bits >> np.uint64(lane)) & np.uint64(1) else 1
    return signs.reshape(-1)


@intrinsic
def _pointer(typing: Any, address: Any) -> tuple[Any, Callable[..., Any]]:
    def generate(context: Any, build: Any, signature: Any, arguments: Any) -> Any:
        return build.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), generate


@njit(cache=True, nogil=True)
def _add_runs(
    like: np.ndarray,
    addresses: np.ndarray,
    keys: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    linear: np.ndarray,
    square: np.ndarray | None,
) -> None:
    """Add runs by their addresses, so that one call serves all tensors. uint16 means bfloat16."""
    dim = len(linear)
    # A block may run past the last bucket. The overhang wraps round when the sums are flushed.
    linear_sums = np.zeros(dim + BLOCK, np.float32)
    square_sums = np.zeros(dim + BLOCK, np.float32)
    edge, unflushed = np.zeros(BLOCK, like.dtype), 0
    for run, address in enumerate(addresses):
        values, key, start = (
            carray(_pointer(address), lengths[run], like.dtype),
            keys[run],
            starts[run],
        )
        first, end = start // BLOCK, (start + len(values) + BLOCK - 1) // BLOCK
        while first < end:
            stop = min(first + _FLUSH_BLOCKS - unflushed, end)
            for block in range(first, stop):
                signs = splitmix(key, 2 * block)
                bucket = below(splitmix(key, 2 * block + 1), dim)
                at = block * BLOCK - start
                if 0 <= at <= len(values) - BLOCK:
                    _add_block(values, at, signs, bucket, linear_sums, square_sums, square)
                else:  # the run begins or ends inside this block: pad it with zeros
                    for lane in range(BLOCK):
                        edge[lane] = values[at + lane] if 0 <= at + lane < len(values) else 0
                    _add_block(edge, 0, signs, bucket, linear_sums, square_sums, square)
            first, unflushed = stop, (unflushed + stop - first) % _FLUSH_BLOCKS
            if not unflushed:
                _flush(linear_sums, linear)
                _flush(square_sums, square)
    _flush(linear_sums, linear)
    _flush(square_sums, square)


@njit(cache=True, nogil=True)
def _flush(sums: np.ndarray, total: np.ndarray | None) -> None:
    if total is None:
        return
    dim = len(total)
    for bucket in range(dim):
        total[bucket] += sums[bucket]
    for bucket in range(dim, len(sums)):
        total[bucket % dim] += sums[bucket]
    sums[:] = 0


@intrinsic
def _add_block(
    typing: Any, values: Any, at: Any, signs: Any, bucket: Any, linear: Any, square: Any, both: Any
) -> tuple[Any, Callable[..., None]]:
    """linear[bucket + j] += ±values[at + j] for j < 64; the same for squares unless `both` is None.

    It is written with LLVM's vector types, which compile to the widest SIMD of any processor.
    The same loop in Python stays scalar, since the compiler cannot rule out overlapping arrays.
    """
    word, number = ir.IntType(32), ir.FloatType()
    words, numbers = ir.VectorType(word, _LANES), ir.VectorType(number, _LANES)
    is_bfloat16 = values.dtype == types.uint16

    def generate(context: Any, build: Any, signature: Any, arguments: Any) -> None:
        def lanes(array: int, offset: int, half: int, vector: Any) -> Any:
            data = context.make_array(signature.args[array])(context, build, arguments[array]).data
            pointer = build.gep(data, [build.add(arguments[offset], ir.IntType(64)(half))])
            return build.bitcast(pointer, vector.as_pointer())

        def add_signed(array: int, half: int, terms: Any, flips: Any) -> None:
            signed = build.bitcast(build.xor(build.bitcast(terms, words), flips), numbers)
            sums = lanes(array, 3, half, numbers)
            build.store(build.fadd(build.load(sums, align=4, typ=numbers), signed), sums, align=4)

        for line in range(0, BLOCK * values.dtype.bitwidth // 8, _LINE):
            _prefetch(build, lanes(0, 1, 0, ir.IntType(8)), _AHEAD + line)
        for half in (0, _LANES):
            if is_bfloat16:
                shorts = ir.VectorType(ir.IntType(16), _LANES)
                bits = build.zext(build.load(lanes(0, 1, half, shorts), align=2, typ=shorts), words)
                terms = build.bitcast(build.shl(bits, words([16] * _LANES)), numbers)
            else:
                terms = build.load(lanes(0, 1, half, numbers), align=4, typ=numbers)
            half_signs = build.trunc(build.lshr(arguments[2], ir.IntType(64)(half)), word)
            first_lane = build.insert_element(words(None), half_signs, word(0))
            all_lanes = build.shuffle_vector(first_lane, words(None), words(None))
            to_sign_bit = build.shl(all_lanes, words([31 - lane for lane in range(_LANES)]))
            flips = build.and_(to_sign_bit, words([-(2**31)] * _LANES))
            add_signed(4, half, terms, flips)
            if both != types.none:
                add_signed(5, half, build.fmul(terms, terms), flips)

    return types.void(values, types.int64, signs, bucket, linear, square, both), generate


def _prefetch(build: Any, pointer: Any, offset: int) -> None:
    """Only a hint, so it may point past the end of the values."""
    word = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, word, word, word])
    hint = build.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind)
    to_read, keep_near, as_data = word(0), word(3), word(1)
    build.call(hint, [build.gep(pointer, [word(offset)]), to_read, keep_near, as_data])
