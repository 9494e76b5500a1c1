"""Sketches of this rank's shards. Summed over the ranks, they are the whole vector's sketch."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from importlib import import_module
from itertools import groupby
from types import ModuleType

import numpy as np
import torch

from d3ds.backends.shards import ParamShard
from d3ds.console import log
from d3ds.stopwatch import Stopwatch
from d3ds_kernels import sketch as cpu_kernels
from d3ds_kernels.hashing import key_of
from d3ds_kernels.runs import Runs

Kernel = Callable[[Sequence[torch.Tensor], bool], torch.Tensor]

_ELEMENTS_PER_COPY = 1 << 26  # bounds the device memory that joining pieces takes


class Sketcher:
    """Takes CountSketches of vectors that are laid out like this rank's shards.

    A sketch stays on its vector's device. On CUDA the Triton kernel takes it, and the host does
    not wait. On other devices, or once Triton has failed, the vector is sketched on the CPU.
    """

    def __init__(
        self, shards: list[ParamShard], dim: int, seed: int, stopwatch: Stopwatch | None = None
    ) -> None:
        self.dim = dim
        self.stopwatch = stopwatch or Stopwatch()
        self._shards = shards
        self._seed = seed
        self._gpu_kernels: dict[torch.device, Kernel] = {}
        self.triton_failure: str | None = None

    def sketch(self, vector: Sequence[torch.Tensor]) -> torch.Tensor:
        return self._sketch(vector, squares=False)[0]

    def sketch_with_square(self, vector: Sequence[torch.Tensor]) -> torch.Tensor:
        return self._sketch(vector, squares=True)

    def signs(self, seed: int, devices: Iterable[torch.device]) -> list[torch.Tensor]:
        """Return this rank's part of one vector of random signs, which no sharding changes."""
        return [
            self._signs_of(shard, key_of(seed, shard.name), device)
            for shard, device in zip(self._shards, devices, strict=True)
        ]

    def _signs_of(self, shard: ParamShard, key: int, device: torch.device) -> torch.Tensor:
        starts, _ = shard.runs()
        cut = shard.cut if len(starts) > 1 else None  # draw them all, then pick the shard's
        start, count = (int(starts[0]), len(shard)) if cut is None else (0, cut.rows * cut.width)
        signs = self._try_triton(device, lambda gpu: gpu.random_signs(key, start, count, device))
        if signs is None:
            signs = cpu_kernels.random_signs(key, start, count).to(device)
        return signs if cut is None else shard.of(cut.of(signs)).clone()

    def _sketch(self, vector: Sequence[torch.Tensor], squares: bool) -> torch.Tensor:
        # The kernels read by address, so a wrong length must never reach them.
        if [piece.shape for piece in vector] != [(len(shard),) for shard in self._shards]:
            raise RuntimeError("the backend's tensors do not match its shards")
        if not vector:
            return torch.zeros(1 + squares, self.dim, dtype=torch.float64)
        with self.stopwatch("sketch"):
            device, dtypes = vector[0].device, {piece.dtype for piece in vector}
            dtype = dtypes.pop() if len(dtypes) == 1 and vector[0].itemsize == 2 else torch.float32
            pieces = [piece.to(device, dtype).contiguous() for piece in vector]

            def on_gpu(gpu: ModuleType) -> torch.Tensor:
                if device not in self._gpu_kernels:
                    self._gpu_kernels[device] = gpu.TritonSketch(self._runs, self.dim, device)
                return self._gpu_kernels[device](pieces, squares)

            sketch = self._try_triton(device, on_gpu)
            if sketch is None:
                sketch = cpu_kernels.CpuSketch(self._runs, self.dim)(_on_host(pieces), squares)
            return sketch.to(device)

    @cached_property
    def _runs(self) -> Runs:
        return _runs_of(self._shards, self._seed)

    def _try_triton(
        self, device: torch.device, work: Callable[[ModuleType], torch.Tensor]
    ) -> torch.Tensor | None:
        """Call `work` with the module of GPU kernels. Return None if they cannot run."""
        if device.type != "cuda" or self.triton_failure is not None:
            return None
        try:
            return work(import_module("d3ds_kernels.triton_sketch"))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton's errors share no narrower class
            self.triton_failure = f"{type(error).__name__}: {error}".splitlines()[0]
            self._gpu_kernels.clear()
            log.warning(
                "Triton cannot run here (%s). Sketches are taken on the CPU, which is slower. "
                "To use the GPU, install triton and a C compiler, or set CC to one.",
                self.triton_failure,
            )
            return None


def _runs_of(shards: list[ParamShard], seed: int) -> Runs:
    starts, lengths = zip(*(shard.runs() for shard in shards), strict=True)
    tensors = np.repeat(np.arange(len(shards)), list(map(len, starts)))
    keys = np.array([key_of("sketch", seed, shard.name) for shard in shards], np.uint64)
    offsets = np.concatenate([np.cumsum(counts) - counts for counts in lengths])
    return Runs(keys[tensors], np.concatenate(starts), np.concatenate(lengths), tensors, offsets)


def _on_host(pieces: list[torch.Tensor]) -> list[torch.Tensor]:
    """Copy the pieces to the host in a few large transfers, since each waits for the device."""
    if pieces[0].device.type == "cpu":
        return pieces
    ends = np.cumsum([len(piece) for piece in pieces])
    copies: list[torch.Tensor] = []
    for _, indices in groupby(range(len(pieces)), key=lambda n: ends[n] // _ELEMENTS_PER_COPY):
        group = [pieces[index] for index in indices]
        copies += torch.cat(group).cpu().split([len(piece) for piece in group])
    return copies
