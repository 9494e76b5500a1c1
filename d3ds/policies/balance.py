"""Balancing: regroup and order a window so that the sampling noise of nearby steps cancels."""

from collections.abc import Iterator

import numpy as np

from d3ds.config.schedule import ScheduleConfig
from d3ds.policies.base import Measurement, Plan, ReadTargets, Window
from d3ds_kernels import balance as kernels
from d3ds_kernels.hashing import key_of

Features = tuple[np.ndarray, np.ndarray]
"""The buckets of all target tokens, [2, tokens], and each sequence's offset in them."""

_GROUP_WEIGHTS = np.array([[1.0], [4.0]])  # of tokens, and of pairs
_DAMPING = 1.5e-4  # per target: a feature rarer than this gets no more weight
_RESIDENT_TOKENS = 1 << 25  # 4 bytes each; a larger window streams through
_SAMPLES_PER_READ = 512


def needs(settings: ScheduleConfig) -> set[Measurement]:
    return {"tokens" if settings.features == "tokens" else "group_gradient"}


def plan(window: Window, settings: ScheduleConfig) -> Plan:
    shape = window.samples.shape
    if settings.features == "tokens":
        assert window.read is not None
        places = _by_tokens(window.samples, window.read, settings, window.seed)
    else:
        places = _by_gradients(window.measured["group_gradient"], shape[1], settings, window.seed)
    return Plan(np.arange(shape[0]), grouping=places.reshape(shape), memory=window.memory)


def _by_gradients(
    sketches: np.ndarray, batch_size: int, settings: ScheduleConfig, seed: int
) -> np.ndarray:
    per_step = sketches.shape[1]
    vectors = sketches.reshape(-1, sketches.shape[2])
    centred = (vectors - vectors.mean(axis=0)).astype(np.float32)
    key = np.uint64(key_of("balance", seed))
    # Far more candidates than for tokens: a dot product costs little beside a model pass.
    groups = kernels.herd_dense(centred, per_step, 8 * settings.candidates, settings.decay, key)
    size = batch_size // per_step
    return groups[:, None] * size + np.arange(size)


def _by_tokens(
    samples: np.ndarray, read: ReadTargets, settings: ScheduleConfig, seed: int
) -> np.ndarray:
    """Two passes: one for the features' moments, one that takes batches from what is in memory."""
    batch_size, ids = samples.shape[1], samples.ravel()
    moments = np.zeros((2, len(_GROUP_WEIGHTS), kernels.BUCKETS))
    kept: list[Features] = []
    targets = 0
    for chunk in _chunks(ids, read):
        kernels.add_moments(*chunk, *moments)
        kept += [chunk] * (targets < _RESIDENT_TOKENS)
        targets += chunk[0].shape[1]
    if not targets:
        return np.arange(len(ids))
    metric, mean = _metric(moments[0], moments[1], len(ids), targets)
    residual = np.zeros_like(metric)
    loaded = _count(kept)
    places, unread = np.arange(loaded), _chunks(ids[loaded:], read)
    taken: list[np.ndarray] = []
    while len(places) or loaded < len(ids):
        while loaded < len(ids) and (
            len(places) < 2 * batch_size or _size(kept) < _RESIDENT_TOKENS
        ):
            kept.append(next(unread))
            places = np.append(places, loaded + np.arange(_count(kept[-1:])))
            loaded += _count(kept[-1:])
        resident, kept = _join(kept), []
        # Half stay behind, so that the last batches taken have a choice too.
        steps = len(places) // batch_size // (2 if loaded < len(ids) else 1)
        key = np.uint64(key_of("balance", seed, len(taken)))
        order = kernels.herd_sparse(
            *resident,
            metric,
            mean,
            residual,
            steps,
            batch_size,
            settings.candidates,
            settings.decay,
            key,
        )
        chosen, rest = np.split(order, [steps * batch_size])
        taken.append(places[chosen])
        kept, places = [kernels.select(*resident, rest)], places[rest]
        del resident
    return np.concatenate(taken)


def _chunks(ids: np.ndarray, read: ReadTargets) -> Iterator[Features]:
    for start in range(0, len(ids), _SAMPLES_PER_READ):
        yield kernels.hash_features(*read(ids[start : start + _SAMPLES_PER_READ]))


def _metric(
    sums: np.ndarray, squares: np.ndarray, sequences: int, targets: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's weight in an inner product, and its mean count per target.

    Like Adam, it divides by the root of the mean square. Then each group gets its share.
    """
    mean_square = squares / sequences
    metric = 1 / np.sqrt(mean_square + _DAMPING * targets / sequences)
    variance = (metric * (mean_square - (sums / sequences) ** 2)).sum(axis=1, keepdims=True)
    metric *= _GROUP_WEIGHTS / np.maximum(variance, 1e-9)
    return metric.astype(np.float32), sums / targets


def _count(chunks: list[Features]) -> int:
    return sum(len(offsets) - 1 for _, offsets in chunks)


def _size(chunks: list[Features]) -> int:
    return sum(features.shape[1] for features, _ in chunks)


def _join(chunks: list[Features]) -> Features:
    lengths = np.concatenate([[0], *(np.diff(offsets) for _, offsets in chunks)])
    return np.concatenate([features for features, _ in chunks], axis=1), np.cumsum(lengths)
