"""Each sample's loss, taken from the training pass itself."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from d3ds.loading.batches import MicroBatch
from d3ds.store.losses import SAMPLE, SLICES, pack_slices

_MOST_OPERATIONS = 16  # between a loss and its cross-entropy


def token_losses_behind(loss: torch.Tensor) -> torch.Tensor | None:
    """The terms of the cross-entropy that `loss` was computed from, flat; NaN for ignored labels.

    Autograd holds the log-probabilities until the backward pass, so this is one gather, and the
    pass stays as it was. None for a fused or compiled loss, and where a hook has moved the tensors.
    """
    node = _nearest_cross_entropy(loss)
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
            if node.name() in ("NllLossBackward0", "NllLoss2DBackward0"):
                return node
        earlier = (each for node in nodes for each, _ in node.next_functions if each is not None)
        nodes = list(dict.fromkeys(earlier))
    return None


class StepLosses:
    """One step's losses on this rank. They stay on the device, so no micro-batch waits for one.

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
        """The step's loss is the sum of every `loss`. `terms` are of the tokens or the samples."""
        loss = loss.detach().float().reshape(1)
        self._parts.append(part)
        self._values.append(loss if terms is None else torch.cat([loss, terms.detach().ravel()]))

    def sums(self) -> tuple[float, np.ndarray]:
        """This rank's loss; and [samples, slices, 2], its sums of terms and how many they are."""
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
            if self._seq_len:  # a term is of the token after its own
                slices = (counted - starts[samples] + 1) * SLICES // self._seq_len
                cells += np.minimum(slices, SLICES - 1)
            for column, weights in enumerate([terms[counted], None]):
                added = np.bincount(cells, weights, len(starts) * self._slices)
                sums[part.places, :, column] = added.reshape(-1, self._slices)
        return loss, sums


def sample_records(sums: np.ndarray) -> np.ndarray:
    """From the `sums` of all ranks, what a store keeps. The loss is NaN where it is not known."""
    records, (totals, targets) = np.zeros(len(sums), SAMPLE), sums.sum(axis=1).T
    with np.errstate(invalid="ignore"):
        records["loss"], records["targets"] = totals / targets, targets
        records["slices"] = pack_slices(sums[..., 0] / sums[..., 1])
    return records


def _starts(part: MicroBatch, terms: int) -> np.ndarray | None:
    """Where each sample's terms begin among those of its micro-batch. None if that is not known."""
    samples = len(part.places)
    if not samples or not terms:
        return None
    if part.lengths is not None and terms != samples:  # in one row, and each may be packed
        fits = sum(part.lengths) - terms in (0, 1)
        return np.cumsum([0, *part.lengths[: samples - 1]]) if fits else None
    fields = part.inputs if isinstance(part.inputs, Mapping) else {}
    ids: Any = fields.get("input_ids")
    rows, length = ids.shape if getattr(ids, "ndim", 0) == 2 else (samples, terms // samples)
    if terms == samples or (rows == samples and terms in (rows * length, rows * (length - 1))):
        return np.arange(samples) * (terms // samples)
    if rows == 1 and terms in (length, length - 1) and "position_ids" in fields:  # no padding
        starts = np.flatnonzero(fields["position_ids"].cpu().numpy() == 0)
        return starts if len(starts) == samples and starts[0] == 0 else None
    return None
