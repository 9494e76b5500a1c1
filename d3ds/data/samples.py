"""One training sample, and how samples become a batch for a causal LM of transformers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import torch

IGNORED = -100
"""The label of a token that is not trained on."""


@dataclass(frozen=True, eq=False)
class Sample:
    input_ids: np.ndarray
    labels: np.ndarray
    """Aligned with `input_ids`; the model shifts them."""
    position_ids: np.ndarray | None = None
    """Only in a packed sample, where they start again from 0 with each conversation."""


def collate(samples: list[Sample], pad_id: int) -> dict[str, torch.Tensor]:
    """The arguments of `model(**batch, use_cache=False)`, padded to the longest sample.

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


def count_targets(batch: dict[str, torch.Tensor]) -> int:
    """The number of terms in the model's mean loss."""
    return int((batch["labels"][:, 1:] != IGNORED).sum())


def keeps_documents_apart(model: torch.nn.Module) -> bool:
    """Whether restarting `position_ids` hides one packed document from the next in this model.

    Runs two forward passes of 2 x 8 tokens in eval mode, so under ZeRO-3 all ranks must call it.
    """
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        packed = _effect_of_first_half(model, [0, 1, 2, 3, 0, 1, 2, 3])
        joined = _effect_of_first_half(model, [0, 1, 2, 3, 4, 5, 6, 7])
    except TypeError:  # it takes no position_ids
        return False
    finally:
        for module, training in modes.items():
            module.training = training
    return packed <= 0.05 * joined  # not zero, to allow for rounding in half precision


def _effect_of_first_half(model: torch.nn.Module, positions: list[int]) -> float:
    """How far the logits of four tokens move when the four before them change."""
    import torch

    device = next(model.parameters()).device
    ids = torch.tensor([[4, 5, 6, 7, 8, 9, 10, 11], [15, 14, 13, 12, 8, 9, 10, 11]], device=device)
    position_ids = torch.tensor([positions, positions], device=device)
    with torch.no_grad():
        logits = model(input_ids=ids, position_ids=position_ids, use_cache=False).logits
    return float((logits[0, 4:] - logits[1, 4:]).abs().max())
