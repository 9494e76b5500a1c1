"""Reads the tokens of any dataset's samples, and which of them the loss counts, for policies."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from d3ds.data.samples.prefetch import read_samples
from d3ds.data.samples.sample import IGNORED, Sample
from d3ds.errors import D3dsError

TokensFn = Callable[[Any], Any]


def read_targets(
    dataset: Any, ids: np.ndarray, tokens_fn: TokensFn | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the samples' tokens end to end, whether each is a target, and the samples' offsets."""
    samples = read_samples(dataset, ids.tolist())
    tokens, counted = zip(
        *map(_fields, map(tokens_fn, samples) if tokens_fn else samples), strict=True
    )
    offsets = np.cumsum([0, *map(len, tokens)])
    return np.concatenate(tokens).astype(np.int64, copy=False), np.concatenate(counted), offsets


def has_tokens(sample: Any) -> bool:
    """Whether `read_targets` finds token ids in this sample without a `tokens_fn`."""
    try:
        _fields(sample)
    except (D3dsError, ValueError):  # NumPy's, for a tuple of unlike parts
        return False
    return True


def _fields(sample: Any) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(sample, Sample):
        return sample.input_ids, sample.labels != IGNORED
    fields = sample if isinstance(sample, Mapping) else {"input_ids": sample}
    tokens = _integers(fields.get("input_ids", fields.get("tokens")))
    if tokens is None:
        raise D3dsError(
            f"policy 'balance' finds no tokens in a sample of type {type(sample).__name__}. Give "
            "each sample input_ids, or pass tokens_fn(sample), which returns its token ids."
        )
    counted = np.ones(len(tokens), bool)
    for key, off in (("labels", IGNORED), ("attention_mask", 0)):
        marks = _integers(fields.get(key))
        if marks is not None and len(marks) == len(tokens):
            counted &= marks != off
    return tokens, counted


def _integers(value: Any) -> np.ndarray | None:
    if isinstance(value, Sequence) and len(value) and np.ndim(value[0]):
        return None
    if getattr(value, "ndim", 1) != 1:  # such as Megatron's [1, s, s] mask, which is slow to copy
        return None
    array = np.asarray(value.detach().cpu().long() if _is_integer_tensor(value) else value)
    return array if array.ndim == 1 and (array.dtype.kind in "iub" or not len(array)) else None


def _is_integer_tensor(value: Any) -> bool:
    return hasattr(value, "is_floating_point") and not value.is_floating_point()
