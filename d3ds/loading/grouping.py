"""Finds the samples of a step that have a common prefix, from their signatures alone."""

import numpy as np

from d3ds.data.samples.prefixes import LENGTHS

_COMMON = np.append(0, LENGTHS)


class SortedPrefixes:
    """A step's samples in an order in which each has its longest common prefix with a neighbour."""

    def __init__(self, signatures: np.ndarray) -> None:
        self._own = signatures[:, 0]
        hashes = np.zeros(signatures.shape, np.uint32)  # a last 0 ends every comparison
        hashes[:, :-1] = signatures[:, 1:]
        hashes = np.ascontiguousarray(hashes[:, : np.count_nonzero(hashes.any(axis=0)) + 1])
        self.order = hashes.view(f"S{hashes[0].nbytes}").ravel().argsort(kind="stable")
        self._hashes = hashes[self.order]
        self.common = _common_lengths(self._hashes)
        """The tokens that each sample of `order`, after the first, shares with the one before."""

    def repeated(self, bins: np.ndarray) -> np.ndarray:
        """Count each sample's tokens that its bin has once already."""
        by_bin = np.argsort(bins[self.order], kind="stable")
        samples, repeated = self.order[by_bin], self._own.copy()
        is_together = np.diff(bins[samples]) == 0
        repeated[samples[1:]] += _common_lengths(self._hashes[by_bin]) * is_together
        return repeated


def _common_lengths(hashes: np.ndarray) -> np.ndarray:
    return _COMMON[((hashes[1:] != hashes[:-1]) | (hashes[1:] == 0)).argmax(axis=1)]
