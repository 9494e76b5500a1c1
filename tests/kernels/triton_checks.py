"""Run by test_triton.py, in processes of their own: Triton picks its interpreter on import."""

import sys

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from d3ds_kernels import reference, triton_sketch
from d3ds_kernels.hashing import key_of
from d3ds_kernels.layout import Layout

CPU = torch.device("cpu")
LAYOUTS = [
    [(0, 128), (64, 8), (8, 2048)],  # whole vectors
    [(5, 1), (63, 70), (2**38 + 9, 300), (0, 20_000)],  # ragged, beyond 32 bits, and many rows
]


def interpret():
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for layout, dim in zip(LAYOUTS, (70, 2), strict=True):
            keys = np.array([key_of(n) | n % 2 << 63 for n in range(len(layout))], np.uint64)
            starts, lengths = np.array(layout).T.copy()
            pieces = [torch.randn(length).to(dtype) for length in lengths]
            # The first two runs share a tensor, as the rows of a tensor-parallel weight do.
            tensors = [torch.cat(pieces[:2]), *pieces[2:]]
            homes, offsets = np.arange(len(keys)).clip(1) - 1, np.zeros_like(starts)
            offsets[1] = lengths[0]
            runs = Layout(keys, starts, lengths, homes, offsets)
            kernel = triton_sketch.TritonSketch(runs, dim, CPU)
            found = kernel(tensors, squares=True)
            for power in (1, 2):
                wanted = sum(
                    reference.sketch(piece.double() ** power, int(key), int(start), dim)
                    for piece, key, start in zip(pieces, keys, starts, strict=True)
                )
                np.testing.assert_allclose(found[power - 1], wanted, atol=1e-3)
            assert torch.equal(kernel([tensor.clone() for tensor in tensors], False)[0], found[0])
    for key, start, count in [(2**64 - 3, 0, 1), (2**31, 2**38 + 61, 5000), (1, 64, 64)]:
        wanted = [reference.sign(key, start + at) for at in range(count)]
        assert triton_sketch.random_signs(key, start, count, CPU).tolist() == wanted


def compiled(kernel, types, constants, capability):
    signature = {name: types.get(name, "*i64") for name in kernel.arg_names}
    signature |= dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(kernel, signature, constants)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm


def compile_for_gpus():
    rows = {"ROWS": triton_sketch.ROWS}
    for capability in (80, 90):
        for dtype, aligned in [("fp32", True), ("bf16", True), ("fp16", False)]:
            constants = {"TYPE": triton.language.dtype(dtype), "SQUARES": True, "ALIGNED": aligned}
            asm = compiled(
                triton_sketch.sum_blocks, {"sums": "*fp32"}, constants | rows, capability
            )
            assert asm["cubin"]
            assert "atom." not in asm["ptx"]  # whose order would vary
            assert ("ld.global.v4.b32" in asm["ptx"]) == aligned
        types = {"signs": "*i8"} | dict.fromkeys(["key_high", "key_low", "first_block"], "i64")
        assert compiled(triton_sketch.write_signs, types, rows, capability)["cubin"]


if __name__ == "__main__":
    torch.manual_seed(0)
    {"interpret": interpret, "compile": compile_for_gpus}[sys.argv[1]]()
