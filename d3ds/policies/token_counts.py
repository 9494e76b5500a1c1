"""Token counts as a stand-in for gradients: reading them, and the inner product between them."""

from collections.abc import Iterator

import numpy as np

from d3ds.window import ReadTokens
from d3ds_kernels import balance as kernels

Features = tuple[np.ndarray, np.ndarray]
"""The buckets of all target tokens, [2, tokens], and each sequence's offset in them."""

_GROUP_WEIGHTS = np.array([[1.0], [4.0]])  # of tokens, and of pairs
_DAMPING = 1.5e-4  # per target: a feature rarer than this gets no more weight
_SAMPLES_PER_READ = 512


def read_chunks(ids: np.ndarray, read: ReadTokens) -> Iterator[Features]:
    for start in range(0, len(ids), _SAMPLES_PER_READ):
        yield kernels.hash_features(*read(ids[start : start + _SAMPLES_PER_READ]))


def no_moments() -> np.ndarray:
    """For `add_moments`: the sums of the counts, and of their squares."""
    return np.zeros((2, len(_GROUP_WEIGHTS), kernels.BUCKETS))


def metric_of(moments: np.ndarray, sequences: int, targets: int) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's weight in an inner product, and its mean count per target.

    Like Adam, it divides by the root of the mean square. Then each group gets its share.
    """
    sums, squares = moments
    mean_square = squares / sequences
    metric = 1 / np.sqrt(mean_square + _DAMPING * targets / sequences)
    variance = (metric * (mean_square - (sums / sequences) ** 2)).sum(axis=1, keepdims=True)
    metric *= _GROUP_WEIGHTS / np.maximum(variance, 1e-9)
    return metric.astype(np.float32), sums / targets


def sequences_in(chunks: list[Features]) -> int:
    return sum(len(offsets) - 1 for _, offsets in chunks)


def targets_in(chunks: list[Features]) -> int:
    return sum(features.shape[1] for features, _ in chunks)


def joined(chunks: list[Features]) -> Features:
    lengths = np.concatenate([[0], *(np.diff(offsets) for _, offsets in chunks)])
    return np.concatenate([features for features, _ in chunks], axis=1), np.cumsum(lengths)
