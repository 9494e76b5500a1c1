"""Checks on the shards of all ranks together."""

import numpy as np
import torch

from d3ds.backends.base import Backend
from d3ds.backends.ranks import sum_over_ranks
from d3ds.errors import D3dsError
from d3ds_kernels.hashing import key_of


def check_one_owner(backend: Backend) -> None:
    """Refuse unless every trainable element is in exactly one rank's shards.

    Ranges tile a parameter just when every start meets a stop, but for 0 and its size. So a hash
    of the stops less a hash of the starts telescopes, and one small all-reduce checks it.
    """
    rows = {name: row for row, name in enumerate(backend.sizes)}
    tallies = np.zeros((len(rows), 2), dtype=np.int64)
    for shard in backend.shards:
        tallies[rows[shard.name]] += (len(shard), _mark(shard.stop) - _mark(shard.start))
    totals = sum_over_ranks(tallies, backend.device)
    for (name, size), (owned, marks) in zip(backend.sizes.items(), totals, strict=True):
        if (owned, marks) != (size, _mark(size) - _mark(0)):
            raise D3dsError(
                f"d3ds cannot sketch {name}: its {size} elements should have one owner each, "
                f"but the ranks' shards hold {owned}, with gaps or overlaps"
            )


def _mark(index: int) -> int:
    return key_of(index) >> 24  # short enough to sum over any number of ranks


def weights_checksum(backend: Backend) -> int:
    """The sum of the trainable weights' bit patterns: exact, so the same for any sharding."""
    total = 0
    for weights in backend.weights():
        bits = weights.view(torch.int32 if weights.element_size() == 4 else torch.int16)
        total += int(bits.sum(dtype=torch.int64))
    return int(sum_over_ranks(total % 2**40, backend.device)) % 2**40
