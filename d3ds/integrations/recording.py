"""Keeps the losses of a training loop in its store, for `d3ds show` and `d3ds spikes`."""

import math
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from d3ds.backends.base import Backend, patched
from d3ds.backends.ranks import rank, sum_over_ranks
from d3ds.errors import D3dsError
from d3ds.integrations.texts import TextKeeper
from d3ds.loading.batches import MicroBatch
from d3ds.loading.sample_losses import (
    StepLosses,
    nan_as_infinite,
    sample_records,
    token_losses_behind,
)
from d3ds.store.losses import LossLog


class RecordedStep(NamedTuple):
    """A step's losses over all ranks. Arrays are in the ledger's order, and NaN means unknown."""

    loss: float
    grad_norm: float
    ids: np.ndarray
    losses: np.ndarray
    targets: np.ndarray
    """The number of terms in each sample's loss."""


class Recorder:
    """Collects the losses of a step's micro-batches, and writes those of all ranks.

    `seq_len` is for d3ds's own samples: see `StepLosses`. `texts` is for a user's.
    """

    def __init__(
        self,
        backend: Backend,
        store: Path | None,
        seq_len: int | None = None,
        texts: TextKeeper | None = None,
    ) -> None:
        self._seq_len, self._texts = seq_len, texts
        self._backend, self._log = backend, None if store is None else LossLog(store)
        self._parts: list[MicroBatch] = []
        self._losses = StepLosses(0)

    def begin(self, step: int, parts: list[MicroBatch]) -> None:
        """Begin a step, numbered from 0, with this rank's micro-batches."""
        self._step, self._parts = step, parts
        pieces = parts[0].pieces
        seq_len = self._seq_len and self._seq_len // pieces
        self._losses = StepLosses(self._backend.batch_size * pieces, seq_len)
        if self._texts:
            self._texts.announce()

    def add(
        self, loss: torch.Tensor, terms: torch.Tensor | None = None, weight: float | None = None
    ) -> None:
        """Add the next micro-batch's loss. `weight` defaults to its share of the batch."""
        if self._log is None:
            raise D3dsError("record_loss: there is no store to record in; give attach a `store`")
        if len(self._losses) >= len(self._parts):
            raise D3dsError("record_loss: call it once for each micro-batch, inside the loop")
        part = self._parts[len(self._losses)]
        if loss.numel() > 1:
            if len(part.places) and loss.shape != (len(part.places),):
                raise D3dsError(
                    f"record_loss: this micro-batch has {len(part.places)} samples, and the loss "
                    f"has the shape {tuple(loss.shape)}. Give one number, or one for each sample"
                )
            loss, terms = loss.mean(), nan_as_infinite(loss)
        elif terms is None:
            terms = token_losses_behind(loss)
            if terms is not None and (context := self._backend.context).ranks > 1:
                terms = context.whole(terms.view(part.shape[0], -1), part.shape[1])
        if terms is None and weight is None and len(part.places) == 1:
            terms = nan_as_infinite(loss)
        self._losses.add(part, loss * (part.share if weight is None else weight), terms)

    def write(self, grad_norm: Any = None) -> RecordedStep | None:
        """Sum the step over the ranks and store it, once all its micro-batches are added."""
        backend = self._backend
        if self._log is None or not self._parts or len(self._losses) < len(self._parts):
            return None
        loss, sums = self._losses.sums()
        held = np.zeros((len(sums), 2))  # an id and a count: several ranks may hold one sample
        for part in self._parts:
            held[part.places] = np.column_stack([part.ids, np.ones(len(part.ids))])
        own_totals = np.concatenate([[loss], held.ravel(), sums.ravel()])
        totals = sum_over_ranks(own_totals, backend.device) / backend.copies
        [loss], held, cells = np.split(totals, [1, 1 + held.size])
        ids = np.divide(*held.reshape(-1, 2).T)
        records = sample_records(cells.reshape(sums.shape))
        if grad_norm is None and hasattr(backend.model, "get_global_grad_norm"):
            grad_norm = backend.model.get_global_grad_norm()
        if hasattr(grad_norm, "full_tensor"):  # of FSDP, and a collective
            grad_norm = grad_norm.full_tensor()
        norm = math.nan if grad_norm is None else float(grad_norm)
        if rank() == 0:
            self._log.write(self._step, math.inf if math.isnan(loss) else loss, norm, records)
        if self._texts:
            own = np.concatenate([part.places for part in self._parts])
            rows = np.concatenate([part.rows for part in self._parts if part.rows is not None])
            self._texts.set_odd_apart(rows, records["loss"][own])
        self._parts = []
        losses, targets = records["loss"].astype(float), records["targets"].astype(np.int64)
        return RecordedStep(float(loss), norm, ids.astype(np.int64), losses, targets)

    def sync(self) -> None:
        if self._log is not None and rank() == 0:
            self._log.sync()

    def watching(self, accelerator: Any, terms: list[torch.Tensor]) -> AbstractContextManager[None]:
        """Wrap Trainer's `training_step`, and add the loss that it passes backward.

        By then, `terms` may have got that loss's terms for each token or each sample.
        """
        backward, added = accelerator.backward, len(self._losses)

        def add_and_backward(loss: torch.Tensor, **keywords: Any) -> Any:
            if len(self._losses) == added < len(self._parts):  # a subclass may make more passes
                # Trainer has scaled it, so that the mean over ranks of each one's sum is the loss.
                self.add(loss, terms[0] if terms else None, 1 / self._backend.data_ranks)
            return backward(loss, **keywords)

        if self._log is None:
            return nullcontext()
        return patched(accelerator, backward=add_and_backward)
