"""Greedy herding: take next whichever candidate best cancels the sum of those taken so far.

A sequence's sparse features are a run of columns of `features`: one column for each target token,
with one bucket for each group. Its centred vector is z = counts - targets * mean, and inner
products carry the diagonal `metric`. Those vectors are [groups, buckets], and no z is ever formed.

`traits` are a few more coordinates of each z, as dense rows. Their sum does not decay, and the
longer it stays away from zero, the more it counts.
"""

import numpy as np
from numba import njit

from d3ds_kernels.hashing import below, splitmix

BUCKETS = 1 << 16  # a uint16 per feature, and a residual that stays in the processor's cache
_PRICE_RATE = 1 / 200  # for each sequence taken


@njit(cache=True, nogil=True)
def hash_features(
    tokens: np.ndarray, counted: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Hash each target token and its pair with the previous one. Return buckets and offsets."""
    features, ends = np.empty((2, len(tokens)), np.uint16), np.zeros(len(offsets), np.int64)
    for sequence in range(len(offsets) - 1):
        end = ends[sequence]
        for at in range(offsets[sequence] + 1, offsets[sequence + 1]):
            if counted[at]:
                features[0, end] = tokens[at] % BUCKETS
                pair = splitmix(np.uint64(tokens[at - 1]) << np.uint64(32), tokens[at])
                features[1, end] = pair >> np.uint64(48)
                end += 1
        ends[sequence + 1] = end
    return features[:, : ends[-1]].copy(), ends


@njit(cache=True, nogil=True)
def add_moments(
    features: np.ndarray, offsets: np.ndarray, sums: np.ndarray, squares: np.ndarray
) -> None:
    """Add each sequence's counts to `sums`, and their squares to `squares`."""
    counts = np.zeros(BUCKETS, np.int32)
    for group in range(len(features)):
        totals = np.zeros((BUCKETS, 2), np.int64)  # both in one cache line
        for sequence in range(len(offsets) - 1):
            buckets = features[group, offsets[sequence] : offsets[sequence + 1]]
            for bucket in buckets:
                count = counts[bucket]
                counts[bucket] = count + 1
                totals[bucket, 0] += 1
                totals[bucket, 1] += 2 * count + 1  # (count + 1)^2 - count^2
            for bucket in buckets:
                counts[bucket] = 0
        sums[group] += totals[:, 0]
        squares[group] += totals[:, 1]


@njit(cache=True, nogil=True)
def geometry(
    features: np.ndarray, offsets: np.ndarray, metric: np.ndarray, mean: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return <mean, z> and |z| for each sequence."""
    size = len(offsets) - 1
    with_mean, squares = np.zeros(size), np.zeros(size)
    counts = np.zeros(BUCKETS, np.int32)
    for group in range(len(features)):
        for sequence in range(size):
            buckets = features[group, offsets[sequence] : offsets[sequence + 1]]
            for bucket in buckets:
                counts[bucket] += 1
            product, square = with_mean[sequence], squares[sequence]  # so they stay in registers
            for bucket in buckets:
                weighted = np.float64(metric[group, bucket]) * counts[bucket]
                product += weighted * mean[group, bucket]
                square += weighted * counts[bucket]
                counts[bucket] = 0
            with_mean[sequence], squares[sequence] = product, square
    targets = offsets[1:] - offsets[:-1]
    mean_square = (metric.astype(np.float64) * mean * mean).sum()
    squares += targets * (targets * mean_square - 2 * with_mean)
    return with_mean - targets * mean_square, np.sqrt(np.maximum(squares, 1e-12))


@njit(cache=True, nogil=True)
def _gathered_sum(vector: np.ndarray, features: np.ndarray, start: int, stop: int) -> float:
    """Sum `vector` at these features. Four accumulators let the additions overlap."""
    a = b = c = d = np.float32(0)
    for group in range(len(features)):
        values, buckets = vector[group], features[group, start:stop]
        whole = np.uint64(len(buckets) // 4 * 4)
        for at in range(np.uint64(0), whole, np.uint64(4)):
            a += values[buckets[at]]
            b += values[buckets[at + np.uint64(1)]]
            c += values[buckets[at + np.uint64(2)]]
            d += values[buckets[at + np.uint64(3)]]
        for bucket in buckets[whole:]:
            a += values[bucket]
    return np.float64(a + b + c + d)


@njit(cache=True, nogil=True)
def sums_over(features: np.ndarray, offsets: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the sum of `values` over each sequence's features."""
    sums = np.empty(len(offsets) - 1)
    for sequence in range(len(sums)):
        sums[sequence] = _gathered_sum(values, features, offsets[sequence], offsets[sequence + 1])
    return sums


@njit(cache=True, nogil=True)
def herd_sparse(
    features: np.ndarray,
    offsets: np.ndarray,
    metric: np.ndarray,
    mean: np.ndarray,
    with_mean: np.ndarray,
    inverse_norm: np.ndarray,
    traits: np.ndarray,
    slots: np.ndarray,
    per_step: int,
    candidates: int,
    decay: float,
    key: np.uint64,
) -> np.ndarray:
    """Take one sequence from each row of `slots`, and return them in the order taken.

    The sequences of `candidates` unused rows compete for each position. `with_mean` is each
    sequence's <mean, z>.
    """
    rows, taken_sequences = np.arange(len(slots)), np.empty(len(slots), np.int64)
    # The residual is the metric times the decayed sum of the z taken. Within a step only the sparse
    # counts are added. The dense mean is subtracted once at its end, for the `pending` targets.
    residual, pending = np.zeros_like(metric), 0
    trait_sums, prices = np.zeros(traits.shape[1]), np.zeros(traits.shape[1])
    weighted_mean = (metric * mean).astype(np.float32)
    mean_square, along_mean = (weighted_mean * mean).sum(), 0.0
    for taken in range(len(slots)):
        best_index, best, least = taken, slots[rows[taken], 0], np.inf
        for draw in range(min(candidates, len(rows) - taken)):
            index = _candidate(key, taken, draw, candidates, len(rows))
            for sequence in slots[rows[index]]:
                start, stop = offsets[sequence], offsets[sequence + 1]
                product = _gathered_sum(residual, features, start, stop)
                product -= (stop - start) * along_mean + pending * with_mean[sequence]
                score = (product + _dot(prices, traits[sequence])) * inverse_norm[sequence]
                if score < least:
                    best_index, best, least = index, sequence, score
        rows[best_index], taken_sequences[taken] = rows[taken], best
        start, stop = offsets[best], offsets[best + 1]
        for group in range(len(features)):
            for bucket in features[group, start:stop]:
                residual[group, bucket] += metric[group, bucket]
        trait_sums += traits[best]
        prices += traits[best] + _PRICE_RATE * trait_sums
        along_mean += with_mean[best] + (stop - start) * mean_square
        pending += stop - start
        if (taken + 1) % per_step == 0:
            _end_step(residual.reshape(-1), weighted_mean.reshape(-1), pending, decay)
            along_mean, pending = decay * (along_mean - pending * mean_square), 0
    return taken_sequences


@njit(cache=True, nogil=True)
def _end_step(residual: np.ndarray, weighted_mean: np.ndarray, pending: int, decay: float) -> None:
    for at in range(len(residual)):
        residual[at] = np.float32(decay) * (residual[at] - np.float32(pending) * weighted_mean[at])


@njit(cache=True, nogil=True, inline="always")
def _candidate(key: np.uint64, taken: int, draw: int, candidates: int, size: int) -> int:
    """Pick an index from `taken` on: each in turn if few are left, and else a random one."""
    if size - taken <= candidates:
        return taken + draw
    return taken + int(np.int64(below(splitmix(key, taken * candidates + draw), size - taken)))


@njit(cache=True, nogil=True)
def herd_dense(
    vectors: np.ndarray, per_step: int, candidates: int, decay: float, key: np.uint64
) -> np.ndarray:
    """Return the herding order of the rows of `vectors`, which must be centred."""
    order, residual = np.arange(len(vectors)), np.zeros(vectors.shape[1], vectors.dtype)
    inverse_norm = np.array([1 / np.sqrt(max(_dot(row, row), 1e-30)) for row in vectors])
    for taken in range(len(order)):
        best, least = taken, np.inf
        for draw in range(min(candidates, len(order) - taken)):
            index = _candidate(key, taken, draw, candidates, len(order))
            score = _dot(residual, vectors[order[index]]) * inverse_norm[order[index]]
            if score < least:
                best, least = index, score
        order[taken], order[best] = order[best], order[taken]
        residual += vectors[order[taken]]
        if (taken + 1) % per_step == 0:
            residual *= decay
    return order


@njit(cache=True, nogil=True, fastmath=True)
def _dot(one: np.ndarray, other: np.ndarray) -> float:
    total = one.dtype.type(0)
    for at in range(len(one)):
        total += one[at] * other[at]
    return np.float64(total)
