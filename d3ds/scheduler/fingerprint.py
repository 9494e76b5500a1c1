"""Telling whether a user's data is what it was, without reading all of it."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from d3ds.scheduler.randomness import seeded

_FINGERPRINT_SAMPLES = 32


def fingerprint(dataset: Any) -> str:
    """The dataset's own `fingerprint`, or else a hash of evenly spaced samples."""
    if isinstance(getattr(dataset, "fingerprint", None), str):
        return str(dataset.fingerprint)
    digest = hashlib.blake2b(digest_size=16)
    with seeded(0):  # so that random augmentation is no change of data
        for index in np.linspace(0, len(dataset) - 1, _FINGERPRINT_SAMPLES).astype(int):
            sample = dataset[int(index)]
            for leaf in tree_leaves(dict(sample) if isinstance(sample, Mapping) else sample):
                digest.update(_content(leaf))
    return digest.hexdigest()


def _content(leaf: Any) -> bytes:
    if isinstance(leaf, torch.Tensor):
        return leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype != object:
        return leaf.tobytes()
    is_plain = isinstance(leaf, str | bytes | int | float)
    return repr(leaf if is_plain else type(leaf).__name__).encode()
