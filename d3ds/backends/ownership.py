"""Checks and checksums over the shards of all ranks."""

from collections.abc import Iterable

import numpy as np
import torch

from d3ds.backends.base import Backend, GradientAccess
from d3ds.backends.ranks import sum_over_ranks
from d3ds.errors import D3dsError

_BITS = {1: torch.int8, 2: torch.int16}


def check_one_owner(backend: GradientAccess) -> None:
    """Refuse unless every trainable element is in exactly one rank's shards.

    Ranges tile a parameter exactly when every start but 0 meets a stop. The hashes of the stops
    minus those of the starts then telescope to hash(size) - hash(0), which one all-reduce checks.
    """
    rows = {name: row for row, name in enumerate(backend.sizes)}
    sums = np.zeros((len(rows), 2), dtype=np.int64)
    for shard in backend.shards:
        starts, lengths = shard.runs()
        hashes = _hash(starts + lengths).sum() - _hash(starts).sum()
        sums[rows[shard.name]] += (len(shard), hashes)
    totals = sum_over_ranks(sums, backend.device)
    for (name, size), (owned, hashes) in zip(backend.sizes.items(), totals, strict=True):
        if (owned, hashes) != (size, np.diff(_hash(np.array([0, size])))[0]):
            raise D3dsError(
                f"d3ds cannot sketch {name}: its {size} elements should have one owner each, "
                f"but the ranks' shards hold {owned}, with gaps or overlaps"
            )


def _hash(indices: np.ndarray) -> np.ndarray:
    """Hash to 36 bits, so that sums over many runs and ranks do not overflow."""
    mixed = (indices.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    return (mixed >> np.uint64(28)).astype(np.int64)


def weights_checksum(backend: Backend) -> int:
    """Sum the trainable weights' bit patterns. The sum is exact, so no sharding changes it."""
    total = bit_sum(backend.weights())
    return int(sum_over_ranks(total % 2**40, backend.device)) % 2**40


def bit_sum(tensors: Iterable[torch.Tensor]) -> int:
    """Sum the tensors' bit patterns on the device, and read the result once."""
    views = (t.view(_BITS.get(t.element_size(), torch.int32)) for t in tensors)
    return int(sum(bits.sum(dtype=torch.int64) for bits in views))
