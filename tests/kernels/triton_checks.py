"""Run by test_triton.py, in processes of their own: Triton picks its interpreter on import."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from d3ds_kernels import reference, triton_sketch
from d3ds_kernels.hashing import key_of
from d3ds_kernels.runs import Runs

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
            runs = Runs(keys, starts, lengths, homes, offsets)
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


def interpret_each_alignment():
    """Beside an aligned shard, and between NaNs that a read too far would bring in."""
    keys, starts, lengths = np.array([3, 4], np.uint64), np.array([0, 59]), np.array([4500, 200])
    layout = Runs(keys, starts, lengths, np.arange(2), np.zeros(2, int))
    for dtype in (torch.float32, torch.bfloat16):
        aligned, values = (torch.randn(length).to(dtype) for length in lengths)
        kernel, found = triton_sketch.TritonSketch(layout, 1, CPU), []
        for lead in range(16 // dtype.itemsize):
            memory = torch.full((300,), torch.nan, dtype=dtype)
            found.append(kernel([aligned, memory[lead : lead + 200].copy_(values)], False)[0])
        wanted = reference.sketch(aligned.double(), 3, 0, 1) + reference.sketch(values, 4, 59, 1)
        np.testing.assert_allclose(found[0], wanted, atol=1e-3)
        assert all(torch.equal(sketch, found[0]) for sketch in found)


class CompilingDriver:
    """Stands in for a GPU, so that Triton's own JIT compiles what the host code launches."""

    def __init__(self, capability):
        self.get_current_device = lambda: capability  # the JIT keeps a cache for each device
        self.get_current_stream = lambda device: 0
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)


def registers_and_spills(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())


def compile_for_gpus():
    """One shard is aligned and one is not, as when a size is no multiple of 8."""
    kernels = []

    def compile_only(function, grid):
        return lambda *args, **kwargs: kernels.append(
            (kwargs, function.warmup(*args, grid=grid, **kwargs))
        )

    triton.runtime.KernelInterface.__getitem__ = compile_only
    keys, starts, lengths = np.array([3, 4], np.uint64), np.array([0, 5]), np.array([4096, 999])
    layout = Runs(keys, starts, lengths, np.arange(2), np.zeros(2, int))
    for capability, dtype in [(80, torch.float16), (90, torch.bfloat16), (90, torch.float32)]:
        triton.runtime.driver.set_active(CompilingDriver(capability))
        kernels.clear()
        pieces = [torch.zeros(length, dtype=dtype) for length in lengths]
        triton_sketch.TritonSketch(layout, 70, CPU)(pieces, squares=True)
        triton_sketch.random_signs(1, 5, 100, CPU)
        assert len(kernels) == 3
        for constants, kernel in kernels:
            registers, spilled = registers_and_spills(kernel)
            print(f"sm_{capability} {kernel.name} {constants}: {registers=}, {spilled=}")
            assert spilled == 0
            assert registers <= 168  # three programs fit a multiprocessor
            assert "atom." not in kernel.asm["ptx"]  # whose order would vary
        loads = re.findall(r"ld\.global\.(\S+)", kernels[0][1].asm["ptx"])
        assert loads.count("v2.b64") == 8  # 4 vectors for each thread, and those that follow them
        assert "b16" not in loads


if __name__ == "__main__":
    torch.manual_seed(0)
    checks = {"interpret": [interpret, interpret_each_alignment], "compile": [compile_for_gpus]}
    for check in checks[sys.argv[1]]:
        check()
