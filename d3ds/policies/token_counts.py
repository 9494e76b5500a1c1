"""Hashed counts of tokens and token pairs, which serve as a cheap proxy for gradients."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from d3ds.window import ReadTokens
from d3ds_kernels import balance as kernels

Features = tuple[np.ndarray, np.ndarray]
"""The hash buckets of all target tokens, [2, tokens], and each sequence's offset in them."""

_GROUP_WEIGHTS = np.array([[1.0], [4.0]])  # of tokens, and of pairs
_DAMPING = 1.5e-4  # per target: a feature rarer than this gets no more weight
_SAMPLES_PER_READ = 512


@dataclass(frozen=True)
class Space:
    """The geometry of the sequences' centred counts, z = counts - targets * mean."""

    metric: np.ndarray
    """The weight of each feature in an inner product."""
    mean: np.ndarray
    """The mean count of each feature per target token."""
    with_mean: np.ndarray
    """The product <mean, z> of each sequence."""
    norms: np.ndarray
    """The norm |z| of each sequence."""
    traits: np.ndarray
    """[sequences, 4] The length, the norm, and the rarity of the tokens and of the pairs."""

    @classmethod
    def of(cls, features: Features) -> Self:
        """Fit the metric, which divides by the root mean square count as Adam does."""
        buckets, offsets = features
        sequences, targets = len(offsets) - 1, max(buckets.shape[1], 1)
        sums, squares = np.zeros((2, len(_GROUP_WEIGHTS), kernels.BUCKETS))
        kernels.add_moments(*features, sums, squares)
        mean, mean_square = sums / targets, squares / sequences
        metric = 1 / np.sqrt(mean_square + _DAMPING * targets / sequences)
        variance = (metric * (mean_square - (sums / sequences) ** 2)).sum(axis=1, keepdims=True)
        metric = (metric * _GROUP_WEIGHTS / np.maximum(variance, 1e-9)).astype(np.float32)
        with_mean, norms = kernels.geometry(*features, metric, mean)
        rarity = -np.log(np.maximum(sums, 1))
        rarity = (rarity - (rarity * mean).sum(axis=1, keepdims=True)).astype(np.float32)
        groups = (slice(0, 1), slice(1, 2))
        rarities = [kernels.sums_over(buckets[group], offsets, rarity[group]) for group in groups]
        traits = np.column_stack([np.diff(offsets), norms, *rarities])
        return cls(metric, mean, with_mean, norms, traits)


def read_chunks(ids: np.ndarray, read: ReadTokens) -> Iterator[Features]:
    for start in range(0, len(ids), _SAMPLES_PER_READ):
        yield kernels.hash_features(*read(ids[start : start + _SAMPLES_PER_READ]))


def targets_in(chunks: list[Features]) -> int:
    return sum(features.shape[1] for features, _ in chunks)


def joined(chunks: list[Features]) -> Features:
    lengths = np.concatenate([[0], *(np.diff(offsets) for _, offsets in chunks)])
    return np.concatenate([features for features, _ in chunks], axis=1), np.cumsum(lengths)
