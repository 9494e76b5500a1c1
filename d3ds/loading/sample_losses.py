"""Recovers each sample's loss from the training pass itself."""

from typing import Any

import numpy as np
import torch

from d3ds.loading.batches import MicroBatch
from d3ds.store.losses import SAMPLE, SLICES, pack_slices

_MOST_OPERATIONS = 16  # between a loss and its cross-entropy


def token_losses_behind(loss: torch.Tensor) -> torch.Tensor | None:
    """Return the flat terms of the cross-entropy behind `loss`, with NaN for ignored labels.

    Autograd holds the log-probabilities until the backward pass, so this is one gather, and the
    pass stays as it was. A tiled loss keeps its terms. The result is None for another fused or a
    compiled loss, and for offloaded tensors.
    """
    node = _nearest_cross_entropy(loss)
    if hasattr(node, "token_losses"):
        known = nan_as_infinite(node.token_losses[node.trained])
        return torch.full_like(node.token_losses, torch.nan).index_put_((node.trained,), known)
    if node is None or getattr(node._raw_saved_self, "unpack_hook", None):
        return None
    log_probabilities, targets = node._saved_self.detach(), node._saved_target
    if log_probabilities.ndim < 2:
        return None
    ignored = node._saved_ignore_index - 2**64 * (node._saved_ignore_index >= 2**63)
    is_ignored = targets == ignored
    picked = log_probabilities.gather(1, targets.masked_fill(is_ignored, 0)[:, None]).squeeze(1)
    return nan_as_infinite(-picked).masked_fill(is_ignored, torch.nan).ravel()


def nan_as_infinite(losses: torch.Tensor) -> torch.Tensor:
    """In the records, NaN stands for a loss that is not known, so a broken one is infinite."""
    return losses.detach().float().nan_to_num(torch.inf, torch.inf, torch.inf)


def _nearest_cross_entropy(loss: torch.Tensor) -> Any:
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    for _ in range(_MOST_OPERATIONS):
        for node in nodes:
            if node.name() in ("NllLossBackward0", "NllLoss2DBackward0", "_TiledLossesBackward"):
                return node
        earlier = (
            parent for node in nodes for parent, _ in node.next_functions if parent is not None
        )
        nodes = list(dict.fromkeys(earlier))
    return None


class StepLosses:
    """Collects one step's losses on this rank's device, so that no micro-batch waits for one.

    With `seq_len`, each sample's loss is also added up over `SLICES` equal parts of that length.
    """

    def __init__(self, batch_size: int, seq_len: int | None = None) -> None:
        self._batch_size, self._seq_len = batch_size, seq_len
        self._slices = SLICES if seq_len else 1
        self._parts: list[MicroBatch] = []
        self._values: list[torch.Tensor] = []  # each pass's loss, and then its terms

    def __len__(self) -> int:
        return len(self._parts)

    def add(self, part: MicroBatch, loss: torch.Tensor, terms: torch.Tensor | None) -> None:
        """Add a micro-batch's weighted loss, and its terms for each token or each sample."""
        loss = loss.detach().float().reshape(1)
        self._parts.append(part)
        self._values.append(loss if terms is None else torch.cat([loss, terms.detach().ravel()]))

    def sums(self) -> tuple[float, np.ndarray]:
        """Return this rank's loss, and the sum and count of its terms: [samples, slices, 2]."""
        sums, loss = np.zeros((self._batch_size, self._slices, 2)), 0.0
        ends = np.cumsum([len(values) for values in self._values])
        on_host = np.split(torch.cat(self._values).cpu().numpy(), ends[:-1])
        for part, values in zip(self._parts, on_host, strict=True):
            loss, terms = loss + float(values[0]), values[1:]
            if (starts := _starts(part, len(terms))) is None:
                continue
            counted = np.flatnonzero(~np.isnan(terms))
            samples = np.searchsorted(starts, counted, side="right") - 1
            cells = samples * self._slices
            if self._seq_len:  # term i is the loss of token i + 1
                slices = (counted - starts[samples] + 1) * SLICES // self._seq_len
                cells += np.minimum(slices, SLICES - 1)
            for column, weights in enumerate([terms[counted], None]):
                added = np.bincount(cells, weights, len(starts) * self._slices)
                np.add.at(sums[..., column], part.places, added.reshape(-1, self._slices))
        return loss, sums


def sample_records(sums: np.ndarray) -> np.ndarray:
    """Turn the `sums` of all ranks into the store's records. An unknown loss is NaN."""
    records, (totals, targets) = np.zeros(len(sums), SAMPLE), sums.sum(axis=1).T
    with np.errstate(invalid="ignore"):
        records["loss"], records["targets"] = totals / targets, targets
        records["slices"] = pack_slices(sums[..., 0] / sums[..., 1])
    return records


def _starts(part: MicroBatch, terms: int) -> np.ndarray | None:
    """Return the offset of each sample's terms in its micro-batch, or None if it is unknown."""
    samples = len(part.places)
    if not samples or not terms:
        return None
    if part.lengths is not None and terms != samples:  # in one row, and each may be packed
        fits = sum(part.lengths) - terms in (0, 1)
        return np.cumsum([0, *part.lengths[: samples - 1]]) if fits else None
    rows, length = part.shape if len(part.shape) == 2 else (samples, terms // samples)
    if terms == samples or (rows == samples and terms in (rows * length, rows * (length - 1))):
        return np.arange(samples) * (terms // samples)
    return part.starts_by_position() if rows == 1 and terms in (length, length - 1) else None
