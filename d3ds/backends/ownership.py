"""Checks on the shards of all ranks together."""

from collections.abc import Iterable

import numpy as np
import torch

from d3ds.backends.base import Backend, GradientAccess
from d3ds.backends.ranks import sum_over_ranks
from d3ds.errors import D3dsError

_BITS = {1: torch.int8, 2: torch.int16}


def check_one_owner(backend: GradientAccess) -> None:
    """Refuse unless every trainable element is in exactly one rank's shards.

    Ranges tile a parameter just when every start meets a stop, but for 0 and its size. So a hash
    of the stops less a hash of the starts telescopes, and one small all-reduce checks it.
    """
    rows = {name: row for row, name in enumerate(backend.sizes)}
    tallies = np.zeros((len(rows), 2), dtype=np.int64)
    for shard in backend.shards:
        starts, lengths = shard.runs()
        marks = _marks(starts + lengths).sum() - _marks(starts).sum()
        tallies[rows[shard.name]] += (len(shard), marks)
    totals = sum_over_ranks(tallies, backend.device)
    for (name, size), (owned, marks) in zip(backend.sizes.items(), totals, strict=True):
        if (owned, marks) != (size, np.diff(_marks(np.array([0, size])))[0]):
            raise D3dsError(
                f"d3ds cannot sketch {name}: its {size} elements should have one owner each, "
                f"but the ranks' shards hold {owned}, with gaps or overlaps"
            )


def _marks(indices: np.ndarray) -> np.ndarray:
    """A hash, short enough to sum over any number of runs and ranks."""
    mixed = (indices.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    return (mixed >> np.uint64(28)).astype(np.int64)


def weights_checksum(backend: Backend) -> int:
    """The sum of the trainable weights' bit patterns: exact, so the same for any sharding."""
    total = bit_sum(backend.weights())
    return int(sum_over_ranks(total % 2**40, backend.device)) % 2**40


def bit_sum(tensors: Iterable[torch.Tensor]) -> int:
    """The sum of the tensors' bit patterns. It is added up on the device, and read once."""
    views = (t.view(_BITS.get(t.element_size(), torch.int32)) for t in tensors)
    return int(sum(bits.sum(dtype=torch.int64) for bits in views))
