"""Computes Trainer's loss for probes, and tells whether a layout would change that loss.

A layout moves samples between micro-batches. That keeps the gradient only if a step's loss is a sum
over its target tokens, divided by their number. No trial can show that of a user's code: DPO's loss
is the same for every sample at the first step. So only the libraries' own losses are laid out.
"""

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from d3ds.backends.base import Backend
from d3ds.backends.ranks import from_all_ranks
from d3ds.data.samples.sample import IGNORED
from d3ds.loading.datasets import is_map_style
from d3ds.loading.head import without_logits
from d3ds.loading.unpadded import trial_pass
from d3ds.randomness import seeded

_TRAINERS = ("transformers.trainer", "trl.trainer.sft_trainer", "d3ds.hf")
_CALLERS = ("compute_loss", "training_step")
_SHAPE_THE_LOSS = (*_CALLERS, "get_batch_samples", "_get_num_items_in_batch")
_SAMPLES_TRIED = 16


class ProbeLoss:
    """Computes a micro-batch's mean loss with the user's `compute_loss`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._step = trainer, -1
        self.counts_targets = getattr(trainer, "loss_is_scaled_for_ga", None) is not False and (
            trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None
        )

    def __call__(self, model: Any, batch: Any) -> torch.Tensor:
        if self._step != self._trainer.state.global_step:
            self._step, self._copy = self._trainer.state.global_step, _scratch_copy(self._trainer)
        trainer, items = self._copy, self._items(batch)
        inputs = trainer._prepare_inputs(batch)  # a copy, which compute_loss may change
        items = None if items is None else items.clamp(min=1).to(trainer.args.device)
        with trainer.compute_loss_context_manager(), only_the_loss(trainer, model):
            return trainer.compute_loss(model, inputs, num_items_in_batch=items)

    def count(self, batch: Any) -> int:
        items = self._items(batch)
        return 1 if items is None else int(items)

    def _items(self, batch: Any) -> torch.Tensor | None:
        """Count the targets, or return None if Trainer averages over micro-batches instead."""
        trainer = self._trainer
        has_labels = isinstance(batch, Mapping) and torch.is_tensor(batch.get("labels"))
        if not (self.counts_targets and has_labels):
            return None
        labels = batch["labels"][..., 1:] if trainer._loss_shifts_labels else batch["labels"]
        return batch.get("shift_labels", labels).ne(IGNORED).sum()


def only_the_loss(trainer: Any, model: Any) -> AbstractContextManager[None]:
    """Tile the head, if Trainer reads nothing but the model's loss. TRL tiles it by itself."""
    methods = [vars(owner).get(n) for owner in (trainer, *type(trainer).__mro__) for n in _CALLERS]
    homes = {getattr(method, "__module__", "") for method in methods if method is not None}
    has_own_loss = trainer.compute_loss_func is not None or trainer.label_smoother is not None
    is_stock = homes <= {"transformers.trainer", "d3ds.hf"} and not has_own_loss
    return without_logits(model) if is_stock else nullcontext()


def why_not_laid_out(
    trainer: Any, backend: Backend, dataset: Any, collate_fn: Callable[[list[Any]], Any]
) -> str | None:
    """Return the reason why regrouping samples may change the loss. Every rank calls this."""
    for kind in type(trainer).__mro__:
        for name in _SHAPE_THE_LOSS:
            if name in vars(kind) and kind.__module__ not in _TRAINERS:
                return f"{kind.__name__} has its own {name}"
    for name in vars(trainer).keys() & _SHAPE_THE_LOSS:
        return f"the trainer has its own {name}"
    if trainer.compute_loss_func is not None:
        return "the trainer has a compute_loss_func"
    if not _is_stock_language_model(backend.module):
        return "the model or its loss is not that of a causal language model of transformers"
    loss, args = ProbeLoss(trainer), trainer.args
    if not loss.counts_targets:
        return "Trainer averages each micro-batch by itself for this model"
    if args.world_size > 1 and not args.average_tokens_across_devices:
        return "average_tokens_across_devices is off"
    with seeded(0):
        if _has_other_terms(trainer, backend):
            return "the loss has a term for each micro-batch, such as a router's"
        if is_map_style(dataset) and _trains_on_padding(dataset, collate_fn, loss.count):
            return "the collator's targets depend on a batch's padding"
    return None


def _is_stock_language_model(model: Any) -> bool:
    model = getattr(model, "_orig_mod", model)  # compiled
    if type(model).forward.__module__.startswith("peft."):
        model = model.get_base_model()
    functions = (type(model).forward, getattr(model, "loss_function", None))
    is_stock = all(getattr(f, "__module__", "").startswith("transformers.") for f in functions)
    return is_stock and model.can_generate() and not model.config.is_encoder_decoder


def _has_other_terms(trainer: Any, backend: Backend) -> bool:
    """Divided by infinitely many targets, a sum over them is 0. Any other term remains."""
    ids = torch.arange(1, 7, device=backend.device)[None]
    batch = {"input_ids": ids, "labels": ids.clone(), "attention_mask": torch.ones_like(ids)}
    targets = torch.tensor(torch.inf, device=backend.device)
    scratch = _scratch_copy(trainer)
    with trial_pass(backend), scratch.compute_loss_context_manager():
        loss = scratch.compute_loss(backend.model, batch, num_items_in_batch=targets)
    return any(from_all_ranks(bool(loss != 0)))


def _trains_on_padding(dataset: Any, collate_fn: Any, count: Callable[[Any], int]) -> bool:
    ids = np.unique(np.linspace(0, len(dataset) - 1, _SAMPLES_TRIED).astype(int)).tolist()
    alone = sum(count(collate_fn([dataset[index]])) for index in ids)
    return any(from_all_ranks(alone != count(collate_fn([dataset[index] for index in ids]))))


def _scratch_copy(trainer: Any) -> Any:
    """Copy the trainer, so that what `compute_loss` counts or logs (as in TRL) is discarded."""
    scratch = copy.copy(trainer)
    for name, value in vars(trainer).items():
        if isinstance(value, dict | list) and not name.endswith("dataset"):
            setattr(scratch, name, tree_map(lambda leaf: leaf, value))
    scratch.args = copy.copy(trainer.args)
    scratch.args.average_tokens_across_devices = False
    scratch.current_gradient_accumulation_steps = 1
    scratch.log = lambda *_, **__: None
    return scratch
