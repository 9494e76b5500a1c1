"""Sketches of this rank's shards. Summed over the ranks, they are the whole vector's sketch."""

from collections.abc import Callable, Iterable, Sequence
from importlib.util import find_spec

import numpy as np
import torch

from d3ds.backends.shards import Shard
from d3ds.scheduler.stopwatch import Stopwatch
from d3ds_kernels import sketch as cpu_kernels
from d3ds_kernels.hashing import key_of
from d3ds_kernels.layout import Layout

Kernel = Callable[[Sequence[torch.Tensor], bool], torch.Tensor]


class Sketcher:
    """A sketch stays on its vector's device, so taking one never waits for a GPU."""

    def __init__(
        self, shards: list[Shard], dim: int, seed: int, stopwatch: Stopwatch | None = None
    ) -> None:
        self.dim = dim
        self.stopwatch = stopwatch or Stopwatch()
        self._shards = shards
        self._seed = seed
        self._kernels: dict[torch.device, Kernel] = {}

    def sketch(self, vector: Sequence[torch.Tensor]) -> torch.Tensor:
        return self._sketch(vector, squares=False)[0]

    def sketch_with_square(self, vector: Sequence[torch.Tensor]) -> torch.Tensor:
        return self._sketch(vector, squares=True)

    def signs(self, seed: int, devices: Iterable[torch.device]) -> list[torch.Tensor]:
        """This rank's part of one vector of random signs, which no sharding changes."""
        return [
            _signs_of(shard, key_of(seed, shard.name), device)
            for shard, device in zip(self._shards, devices, strict=True)
        ]

    def _sketch(self, vector: Sequence[torch.Tensor], squares: bool) -> torch.Tensor:
        # The kernels read by address, so a wrong length must never reach them.
        if [piece.shape for piece in vector] != [(len(shard),) for shard in self._shards]:
            raise RuntimeError("the backend's tensors do not match its shards")
        if not vector:
            return torch.zeros(1 + squares, self.dim, dtype=torch.float64)
        with self.stopwatch("sketch"):
            device = vector[0].device if _has_triton(vector[0].device) else torch.device("cpu")
            dtypes = {piece.dtype for piece in vector}
            dtype = dtypes.pop() if len(dtypes) == 1 and vector[0].itemsize == 2 else torch.float32
            pieces = [piece.to(device, dtype).contiguous() for piece in vector]
            return self._kernel(device)(pieces, squares)

    def _kernel(self, device: torch.device) -> Kernel:
        if device not in self._kernels:
            layout = (_layout_of(self._shards, self._seed), self.dim)
            if _has_triton(device):
                from d3ds_kernels.triton_sketch import TritonSketch

                self._kernels[device] = TritonSketch(*layout, device)
            else:
                self._kernels[device] = cpu_kernels.CpuSketch(*layout)
        return self._kernels[device]


def _layout_of(shards: list[Shard], seed: int) -> Layout:
    starts, lengths = zip(*(shard.runs() for shard in shards), strict=True)
    tensors = np.repeat(np.arange(len(shards)), list(map(len, starts)))
    keys = np.array([key_of("sketch", seed, shard.name) for shard in shards], np.uint64)
    offsets = np.concatenate([np.cumsum(own) - own for own in lengths])
    return Layout(keys[tensors], np.concatenate(starts), np.concatenate(lengths), tensors, offsets)


def _signs_of(shard: Shard, key: int, device: torch.device) -> torch.Tensor:
    if shard.cut is None:
        return _random_signs(key, shard.start, len(shard), device)
    whole = _random_signs(key, 0, shard.cut.rows * shard.cut.width, device)
    return shard.of(shard.cut.of(whole)).clone()


def _has_triton(device: torch.device) -> bool:
    return device.type == "cuda" and find_spec("triton") is not None


def _random_signs(key: int, start: int, count: int, device: torch.device) -> torch.Tensor:
    if _has_triton(device):
        from d3ds_kernels.triton_sketch import random_signs

        return random_signs(key, start, count, device)
    return cpu_kernels.random_signs(key, start, count).to(device)
