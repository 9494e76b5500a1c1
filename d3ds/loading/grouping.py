"""Finds the samples of a step that have a common prefix, from their signatures alone."""

import numpy as np

from d3ds.data.samples.prefixes import LENGTHS
from d3ds_kernels.partition import common_in_bins

_COMMON = np.append(0, LENGTHS)


class SortedPrefixes:
    """A step's samples in an order in which each has its longest common prefix with a neighbour."""

    def __init__(self, signatures: np.ndarray) -> None:
        self._own = signatures[:, 0]
        hashes = np.ascontiguousarray(signatures[:, 1:], np.uint32)
        self.order = hashes.view(f"V{hashes[0].nbytes}").ravel().argsort(kind="stable")
        self._hashes = hashes[self.order]
        self.common = _COMMON[common_in_bins(self._hashes, np.zeros_like(self.order))[1:]]
        """The tokens that each sample of `order`, after the first, shares with the one before."""

    def repeated(self, bins: np.ndarray) -> np.ndarray:
        """Count each sample's tokens that its bin has once already."""
        repeated = self._own.copy()
        repeated[self.order] += _COMMON[common_in_bins(self._hashes, bins[self.order])]
        return repeated
