"""Sketches of this rank's shards. Summed over the ranks, they are the whole vector's sketch."""

from collections.abc import Iterable

import numpy as np
import torch

from d3ds.backends.base import Shard
from d3ds_kernels.hashing import key_of
from d3ds_kernels.sketch import add_sketch, random_signs

_PIECE = 1 << 24  # bounds the copy of a shard that is in fp16 or not in host memory


class Sketcher:
    def __init__(self, shards: list[Shard], dim: int, seed: int) -> None:
        self.dim = dim
        self._shards = shards
        self._keys = [key_of("sketch", seed, shard.name) for shard in shards]

    def sketch(self, vector: Iterable[torch.Tensor]) -> np.ndarray:
        linear = np.zeros(self.dim)
        self._add(vector, linear, None)
        return linear

    def sketch_with_square(self, vector: Iterable[torch.Tensor]) -> tuple[np.ndarray, np.ndarray]:
        linear, square = np.zeros(self.dim), np.zeros(self.dim)
        self._add(vector, linear, square)
        return linear, square

    def signs(self, seed: int, devices: Iterable[torch.device]) -> list[torch.Tensor]:
        """This rank's part of one vector of random signs, which no sharding changes."""
        return [
            torch.from_numpy(random_signs(key_of(seed, s.name), s.start, len(s))).to(device)
            for s, device in zip(self._shards, devices, strict=True)
        ]

    def _add(
        self, vector: Iterable[torch.Tensor], linear: np.ndarray, square: np.ndarray | None
    ) -> None:
        for shard, key, values in zip(self._shards, self._keys, vector, strict=True):
            assert len(values) == len(shard), f"the backend misplaced {shard.name}"
            for at in range(0, len(values), _PIECE):
                add_sketch(_host(values[at : at + _PIECE]), key, shard.start + at, linear, square)


def _host(values: torch.Tensor) -> np.ndarray:
    values = values.detach().cpu()
    return (values.view(torch.uint16) if values.dtype == torch.bfloat16 else values.float()).numpy()
