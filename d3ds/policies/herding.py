"""Greedy balancing: take next the sequence that best cancels the noise so far.

It serves `features: gradients`, and tokens in runs of version 1.
"""

from typing import TYPE_CHECKING

import numpy as np

from d3ds.policies import token_counts as counts
from d3ds.window import ReadTokens
from d3ds_kernels import balance as kernels
from d3ds_kernels.hashing import key_of

if TYPE_CHECKING:
    from d3ds.policies.balance import Balance

_RESIDENT_TOKENS = 1 << 25  # 4 bytes each; a larger window streams through


def by_gradients(
    sketches: np.ndarray, batch_size: int, settings: "Balance", seed: int
) -> np.ndarray:
    per_step = sketches.shape[1]
    vectors = sketches.reshape(-1, sketches.shape[2])
    centred = (vectors - vectors.mean(axis=0)).astype(np.float32)
    key = np.uint64(key_of("balance", seed))
    # Far more candidates than for tokens: a dot product costs little beside a model pass.
    groups = kernels.herd_dense(centred, per_step, 8 * settings.candidates, settings.decay, key)
    size = batch_size // per_step
    return groups[:, None] * size + np.arange(size)


def by_tokens(samples: np.ndarray, read: ReadTokens, settings: "Balance", seed: int) -> np.ndarray:
    """Two passes: one for the features' moments, one that takes batches from what is in memory."""
    batch_size, ids = samples.shape[1], samples.ravel()
    moments = counts.no_moments()
    kept: list[counts.Features] = []
    targets = 0
    for chunk in counts.read_chunks(ids, read):
        kernels.add_moments(*chunk, *moments)
        if targets < _RESIDENT_TOKENS:
            kept.append(chunk)
        targets += chunk[0].shape[1]
    if not targets:
        return np.arange(len(ids))
    metric, mean = counts.metric_of(moments, len(ids), targets)
    residual = np.zeros_like(metric)
    loaded = counts.sequences_in(kept)
    places, unread = np.arange(loaded), counts.read_chunks(ids[loaded:], read)
    taken: list[np.ndarray] = []
    while len(places) or loaded < len(ids):
        while loaded < len(ids) and (
            len(places) < 2 * batch_size or counts.targets_in(kept) < _RESIDENT_TOKENS
        ):
            kept.append(next(unread))
            places = np.append(places, loaded + np.arange(counts.sequences_in(kept[-1:])))
            loaded += counts.sequences_in(kept[-1:])
        resident, kept = counts.joined(kept), []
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
