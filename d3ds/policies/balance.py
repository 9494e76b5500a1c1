"""Balancing: regroup and order a window so that the sampling noise of nearby steps cancels."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Literal

import numpy as np
from pydantic import Field, PositiveInt

from d3ds.policies.base import Plan, Policy
from d3ds.window import Measurement, ReadTokens, Window
from d3ds_kernels import balance as kernels
from d3ds_kernels.hashing import key_of

Features = tuple[np.ndarray, np.ndarray]
"""The buckets of all target tokens, [2, tokens], and each sequence's offset in them."""

_GROUP_WEIGHTS = np.array([[1.0], [4.0]])  # of tokens, and of pairs
_DAMPING = 1.5e-4  # per target: a feature rarer than this gets no more weight
_RESIDENT_TOKENS = 1 << 25  # 4 bytes each; a larger window streams through
_SAMPLES_PER_READ = 512
_WINDOW_ON_TOKENS = 480


class Balance(Policy):
    """Make new batches by herding: take next the sequence that best cancels the noise so far.

    The loss after a stretch of steps carries the sum of their sampling noise. Herding keeps that
    sum, the residual, near zero. It cannot cancel the noise of the window's own mean, so a longer
    window gains more. Token counts stand in for gradients, at no pass through the model.
    """

    kind = "group"
    plans_ahead = True
    features: Literal["tokens", "gradients"] = Field(
        "tokens", description="What to balance. `tokens` needs no pass through the model."
    )
    group_size: PositiveInt | None = Field(
        None, description="On gradients: samples that are sketched as one. Default: a batch."
    )
    candidates: PositiveInt = Field(
        48, description="Sequences that compete for each place; on gradients, 8 times as many."
    )
    decay: float = Field(
        0.93, ge=0, le=1, description="The share of the residual that a step passes on (rho)."
    )

    @cached_property
    def needs(self) -> Sequence[str | Measurement]:  # type: ignore[override]
        if self.features == "tokens":
            return ["tokens"]
        from d3ds.measure.gradients import GroupGradients

        return [GroupGradients(self.group_size)]

    @property
    def default_window(self) -> int | None:
        return _WINDOW_ON_TOKENS if self.features == "tokens" else None

    def unused_settings(self) -> set[str]:
        return {"group_size"} if self.features == "tokens" else set()

    def plan(self, window: Window) -> Plan:
        if self.features == "tokens":
            places = _by_tokens(window.samples, window.tokens, self, window.seed)
        else:
            places = _by_gradients(window["group_gradient"], window.batch_size, self, window.seed)
        return Plan(grouping=places.reshape(window.samples.shape))


def _by_gradients(
    sketches: np.ndarray, batch_size: int, settings: Balance, seed: int
) -> np.ndarray:
    per_step = sketches.shape[1]
    vectors = sketches.reshape(-1, sketches.shape[2])
    centred = (vectors - vectors.mean(axis=0)).astype(np.float32)
    key = np.uint64(key_of("balance", seed))
    # Far more candidates than for tokens: a dot product costs little beside a model pass.
    groups = kernels.herd_dense(centred, per_step, 8 * settings.candidates, settings.decay, key)
    size = batch_size // per_step
    return groups[:, None] * size + np.arange(size)


def _by_tokens(samples: np.ndarray, read: ReadTokens, settings: Balance, seed: int) -> np.ndarray:
    """Two passes: one for the features' moments, one that takes batches from what is in memory."""
    batch_size, ids = samples.shape[1], samples.ravel()
    moments = np.zeros((2, len(_GROUP_WEIGHTS), kernels.BUCKETS))
    kept: list[Features] = []
    targets = 0
    for chunk in _chunks(ids, read):
        kernels.add_moments(*chunk, *moments)
        if targets < _RESIDENT_TOKENS:
            kept.append(chunk)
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


def _chunks(ids: np.ndarray, read: ReadTokens) -> Iterator[Features]:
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
