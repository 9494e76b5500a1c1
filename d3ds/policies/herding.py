"""Herding takes next the sample that best cancels the sampling noise of those taken so far.

Plain herding postpones the samples that cancel little, and those have the highest loss. So this
version also balances a few statistics of the samples (`traits`), such as their tokens' rarity, and
spreads the last few samples over the whole window.
"""

from collections.abc import Iterator

import numpy as np

from d3ds.order.shuffle import permute
from d3ds.policies import token_counts as counts
from d3ds.policies.base import Plan
from d3ds.window import Window
from d3ds_kernels import balance as kernels
from d3ds_kernels.hashing import key_of

_SCORED_TOKENS = 1 << 28  # a window's budget; short samples allow more candidates
_FEWEST_CANDIDATES, _MOST_CANDIDATES = 32, 96
_TRAIT_WEIGHT = 0.006  # of each trait, as a share of a typical sample's squared norm
_LEFTOVER_SHARE = 0.03
_RESIDENT_TOKENS = 1 << 26  # at 4 bytes each; a larger window is planned in parts
_SLOTS_PER_READ = 64


def plan_on_gradients(window: Window, candidates: int, decay: float) -> Plan:
    """Herd groups of samples by the sketches of their gradients."""
    sketches = window["group_gradient"]
    per_step, vectors = sketches.shape[1], sketches.reshape(-1, sketches.shape[2])
    centred = (vectors - vectors.mean(axis=0)).astype(np.float32)
    key = np.uint64(key_of("balance", window.seed))
    groups = _spread_leftovers(kernels.herd_dense(centred, per_step, candidates, decay, key))
    size = window.batch_size // per_step
    return Plan(grouping=(groups[:, None] * size + np.arange(size)).reshape(window.samples.shape))


def plan_on_tokens(window: Window, decay: float) -> Plan:
    """Herd samples by their token counts.

    With a pool, column `k * B + j` of the window is the k-th candidate for slot j.
    """
    size, pool = window.batch_size, window.oversample
    offered = window.samples.reshape(len(window), pool, size).transpose(0, 2, 1)
    members, indices, first = [], [], 0
    for part in _resident_parts(offered, window):
        key = np.uint64(key_of("balance", window.seed, first))
        slots, member = np.divmod(_herd(part, size, pool, decay, key), pool)
        members.append(member[np.argsort(slots)])
        indices.append(first + slots)
        first += len(slots)
    selection = np.concatenate(members).reshape(-1, size) * size + np.arange(size)
    grouping = np.concatenate(indices).reshape(-1, size)
    return Plan(grouping=grouping, selection=selection if pool > 1 else None)


def _resident_parts(offered: np.ndarray, window: Window) -> Iterator[counts.Features]:
    """Yield the window's features in runs of whole steps that fit in memory."""
    steps = -(-_SLOTS_PER_READ // window.batch_size)
    held: list[counts.Features] = []
    targets = 0
    for start in range(0, len(offered), steps):
        chunks = list(counts.read_chunks(offered[start : start + steps].ravel(), window.tokens))
        held, targets = held + chunks, targets + counts.targets_in(chunks)
        if targets >= _RESIDENT_TOKENS or start + steps >= len(offered):
            part, held, targets = counts.joined(held), [], 0
            yield part


def _herd(
    features: counts.Features, batch_size: int, pool: int, decay: float, key: np.uint64
) -> np.ndarray:
    """Choose one of every `pool` consecutive sequences, and return them in training order."""
    space = counts.Space.of(features)
    traits = _whitened(space.traits) * np.sqrt(_TRAIT_WEIGHT * np.mean(space.norms**2))
    inverse_norms = 1 / np.sqrt(space.norms**2 + np.square(traits).sum(axis=1))
    vectors = (*features, space.metric, space.mean, space.with_mean, inverse_norms, traits)
    slots = np.arange(len(traits)).reshape(-1, pool)
    affordable = _SCORED_TOKENS * pool // max(features[0].shape[1], 1)
    candidates = int(np.clip(affordable, _FEWEST_CANDIDATES, _MOST_CANDIDATES))
    if pool > 1:  # with no decay, so that what is kept has the mean of all that was offered
        rows = max(_FEWEST_CANDIDATES // pool, 1)
        slots = kernels.herd_sparse(*vectors, slots, batch_size, rows, 1.0, key)[:, None].copy()
    order = kernels.herd_sparse(*vectors, slots, batch_size, candidates, decay, key)
    return _spread_leftovers(order)


def _spread_leftovers(order: np.ndarray) -> np.ndarray:
    """Move the last entries, which had little competition, to evenly spaced positions."""
    count = int(len(order) * _LEFTOVER_SHARE)
    chosen, leftovers = np.split(order, [len(order) - count])
    indices = (2 * np.arange(count) + 1) * len(chosen) // (2 * count or 1)
    return np.insert(chosen, indices, leftovers[permute(np.arange(count), count or 1, 0)])


def _whitened(columns: np.ndarray) -> np.ndarray:
    """Return uncorrelated columns of mean 0 and variance 1 that span the non-constant ones."""
    scaled = columns / np.maximum(np.linalg.norm(columns, axis=0), 1e-9)
    vectors, scales, _ = np.linalg.svd(scaled - scaled.mean(axis=0), full_matrices=False)
    return np.ascontiguousarray(vectors[:, scales > 1e-4]) * np.sqrt(len(columns))
