"""Reading the pieces of a user's samples, for a context ramp."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from d3ds.data.samples.targets import read_targets
from d3ds.errors import D3dsError
from d3ds.loading.datasets import Sizes, length_of
from d3ds.randomness import seeded
from d3ds.rows import piece_of, pieces_in, samples_of


class CutDataset:
    """A dataset of equally long token rows that also gives their pieces, by the pieces' ids."""

    def __init__(self, dataset: Any, seq_len: int | None) -> None:
        self._dataset, self._seq_len = dataset, seq_len

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        sample, (number, count) = self._dataset[samples_of(index)], piece_of(index)
        if count == 1:
            return sample
        length = _row_length(sample)
        if self._seq_len not in (None, length):
            raise _unequal(self._seq_len or 0, length)
        size = length // count
        return _cut(sample, slice(number * size, (number + 1) * size), length)


def with_pieces(of_samples: Sizes) -> Sizes:
    """Extend the sizes of whole samples to their pieces."""

    def sizes(ids: np.ndarray) -> np.ndarray:
        count = pieces_in(ids)
        if count == 1:
            return of_samples(ids)
        length = of_samples(samples_of(ids[:1]))[0, 0] // count
        return np.tile([length, length**2], (len(ids), 1))

    return sizes


def row_length(samples: Iterable[Any]) -> int:
    """Return the length that these samples share. Refuse any that must not be cut."""
    with seeded(0):  # a dataset that draws random numbers must not take training's
        samples = list(samples)
        lengths = sorted(set(map(_row_length, samples)))
        if len(lengths) > 1:
            raise _unequal(lengths[0], lengths[-1])
        for sample in samples:
            if isinstance(sample, Mapping) and _is_conversation(sample):
                raise D3dsError(
                    "context_ramp never cuts conversations or padded rows, and this dataset has "
                    "tokens that are not trained on. Leave it out"
                )
    return lengths[0]


def _is_conversation(sample: Mapping[str, Any]) -> bool:
    """Tell whether two tokens in a row are no targets. In packed text, only single ones are."""
    _, is_target, _ = read_targets([sample], np.array([0]))
    for key in {"completion_mask", "assistant_masks"} & sample.keys():
        is_target &= np.asarray(sample[key], bool)
    return bool((~is_target[1:] & ~is_target[:-1]).any())


def _row_length(sample: Any) -> int:
    is_pair = isinstance(sample, tuple) and hasattr(sample[0], "__len__")
    try:
        return length_of(sample[0] if is_pair else sample)
    except D3dsError:
        raise D3dsError(
            "context_ramp cuts rows of tokens, and this dataset's samples have no input_ids. "
            "Leave it out"
        ) from None


def _unequal(one: int, other: int) -> D3dsError:
    return D3dsError(
        f"context_ramp needs token rows of one length, and these have {one} and {other} tokens. "
        "Pack the text into rows of equal length, or leave it out"
    )


def _cut(value: Any, span: slice, length: int) -> Any:
    """Cut each field that has an entry for each token."""
    if isinstance(value, Mapping):
        piece = {key: _cut(field, span, length) for key, field in value.items()}
        if "position_ids" in piece:  # its first document begins again at 0
            piece["position_ids"] = _like(piece["position_ids"], _restarted(piece["position_ids"]))
        if "seq_lengths" in piece:  # TRL's packed rows list their documents' lengths
            ends = np.cumsum(np.asarray(value["seq_lengths"])).clip(span.start, span.stop)
            lengths = np.diff(ends, prepend=span.start)
            piece["seq_lengths"] = _like(value["seq_lengths"], lengths[lengths > 0])
        return piece
    if isinstance(value, tuple) and hasattr(value[0], "__len__"):
        return tuple(_cut(field, span, length) for field in value)
    is_row = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return value[span] if is_row and len(value) == length else value


def _restarted(positions: Any) -> np.ndarray:
    return np.asarray(np.minimum(np.asarray(positions), np.arange(len(positions))))


def _like(example: Any, values: np.ndarray) -> Any:
    if isinstance(example, torch.Tensor):
        return torch.from_numpy(values).to(example.dtype)
    return values if isinstance(example, np.ndarray) else values.tolist()
