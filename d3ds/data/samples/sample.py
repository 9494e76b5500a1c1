"""Defines a training sample, and collates samples into a batch for a causal LM of transformers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from d3ds.rows import samples_of

if TYPE_CHECKING:
    import torch

IGNORED = -100
"""The label of a token that is not trained on."""
ROUTER_MASK = "router_mask"
"""The field of a batch that is 1 for a token and 0 for padding, for an MoE router's loss."""


@dataclass(frozen=True, eq=False)
class Sample:
    """A piece of text, a conversation, or several packed conversations."""

    input_ids: np.ndarray
    labels: np.ndarray
    """The labels are aligned with `input_ids`, and the model shifts them."""
    position_ids: np.ndarray | None = None
    """Only a packed or branched sample has positions. They restart with each document or branch."""
    is_branched: bool = False
    """Whether it is one conversation's branches, end to end. Those may exceed `seq_len` in all."""

    def rows(self) -> list[Sample]:
        """Return the rows that it is trained in: one for each branch, or else itself."""
        if not self.is_branched:
            return [self]
        cuts = np.flatnonzero(self.position_ids == 0)[1:]
        return list(map(Sample, np.split(self.input_ids, cuts), np.split(self.labels, cuts)))


def collate(samples: list[Sample], pad_id: int) -> dict[str, torch.Tensor]:
    """Build the arguments of `model(**batch, use_cache=False)`, padded to the longest sample.

    There is no attention mask. Padding on the right needs none, and transformers only keeps packed
    conversations apart without one.
    """
    import torch

    shape = (len(samples), max(len(sample.input_ids) for sample in samples))
    batch = {
        "input_ids": np.full(shape, pad_id, np.int64),
        "labels": np.full(shape, IGNORED, np.int64),
    }
    if any(sample.position_ids is not None for sample in samples):
        batch["position_ids"] = np.tile(np.arange(shape[1]), (shape[0], 1))
    for row, sample in enumerate(samples):
        length = len(sample.input_ids)
        batch["input_ids"][row, :length] = sample.input_ids
        batch["labels"][row, :length] = sample.labels
        if sample.position_ids is not None:
            batch["position_ids"][row, :length] = sample.position_ids
            batch["position_ids"][row, length:] = np.arange(shape[1] - length)
    return {key: torch.from_numpy(values) for key, values in batch.items()}


def across(
    measures: Sequence[Callable[[np.ndarray], np.ndarray]],
    ends: Sequence[int],
    ids: np.ndarray,
    columns: int = 2,
) -> np.ndarray:
    """Look up some numbers for each id of concatenated datasets, from its dataset's `measures`."""
    which, found = (
        np.searchsorted(ends, samples_of(ids), side="right"),
        np.empty((len(ids), columns), np.int64),
    )
    for number in np.unique(which).tolist():
        rows = which == number
        found[rows] = measures[number](ids[rows] - (ends[number - 1] if number else 0))
    return found


def count_targets(batch: dict[str, torch.Tensor]) -> int:
    """Count the tokens that the model's loss averages over."""
    return int((batch["labels"][:, 1:] != IGNORED).sum())


@dataclass(frozen=True)
class Collate:
    """The trainer's `collate_fn`, which adds the fields of flash attention and MoE routers.

    Neither it nor the trainer's datasets draw random numbers, so a thread may run it ahead.
    """

    pad_id: int
    flash_attention: bool = False
    router_loss: bool = False

    def __call__(self, samples: list[Sample]) -> dict[str, Any]:
        import torch

        batch: dict[str, Any] = collate(samples, self.pad_id)
        if self.flash_attention and "position_ids" in batch:
            # transformers finds these from the positions only in a batch of one row.
            positions = batch["position_ids"].numpy().ravel()
            bounds = np.append(np.flatnonzero(positions == 0), len(positions)).astype(np.int32)
            batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = torch.from_numpy(bounds)
            batch["max_length_q"] = batch["max_length_k"] = int(np.diff(bounds).max())
        if self.router_loss:
            lengths = torch.tensor([[len(sample.input_ids)] for sample in samples])
            batch[ROUTER_MASK] = (torch.arange(batch["input_ids"].shape[1]) < lengths).long()
        return batch
