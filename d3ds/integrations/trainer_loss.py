"""Computes Trainer's loss for probes, and tells whether a layout would change that loss.

A layout moves samples between micro-batches. That keeps the gradient only if a step's loss is a
mean over its target tokens, or its samples. No trial can show that of a user's code: DPO's loss is
the same for every sample at the first step. So only the libraries' own losses are laid out.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from d3ds.backends.base import Backend, LossFn
from d3ds.backends.ranks import from_all_ranks
from d3ds.data.samples.sample import IGNORED
from d3ds.data.samples.targets import TokensFn
from d3ds.integrations.columns import list_lengths, with_signatures
from d3ds.loading.datasets import Sizes, is_map_style
from d3ds.loading.head import without_logits
from d3ds.loading.sample_losses import nan_as_infinite
from d3ds.loading.unpadded import trial_pass
from d3ds.randomness import seeded

_CALLERS = ("compute_loss", "training_step")
_SHAPE_THE_LOSS = (*_CALLERS, "_compute_loss", "get_batch_samples", "_get_num_items_in_batch")
_SAMPLES_TRIED = 16


class TrainerLoss:
    """A trainer's loss on tokens. A call gives a micro-batch's mean, by its `compute_loss`."""

    homes: tuple[str, ...] = ("transformers.trainer", "trl.trainer.sft_trainer", "d3ds.hf")
    """The modules whose trainers' losses are known."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self._step = trainer, -1
        self._counts_targets = getattr(trainer, "loss_is_scaled_for_ga", None) is not False and (
            trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None
        )

    def __call__(self, model: Any, batch: Any) -> torch.Tensor:
        if self._step != self.trainer.state.global_step:
            self._step, self._copy = self.trainer.state.global_step, _scratch_copy(self.trainer)
        trainer, items = self._copy, self._items(batch)
        inputs = trainer._prepare_inputs(batch)  # a copy, which compute_loss may change
        items = None if items is None else items.clamp(min=1).to(trainer.args.device)
        with trainer.compute_loss_context_manager(), _only_the_loss(trainer, model):
            return trainer.compute_loss(model, inputs, num_items_in_batch=items)

    def count(self, batch: Any) -> int:
        items = self._items(batch)
        return 1 if items is None else int(items)

    @property
    def tokens_fn(self) -> TokensFn | None:
        """Finds the tokens of samples that have no `input_ids`."""
        return None

    @property
    def sample_loss_fn(self) -> LossFn | None:
        """Gives each sample's loss, where that is not the mean over its target tokens."""
        return None

    def lengths(self, dataset: Any, shares: bool) -> np.ndarray | Sizes | None:
        """Return `attach`'s `lengths`, for a layout that `shares` prefixes or does not."""
        lengths = list_lengths(dataset, "input_ids")
        if lengths is None or not shares:
            return lengths
        return with_signatures(lengths, dataset, "input_ids")

    def prepare_layout(self, name: str, shares: bool) -> str:
        """Get ready for the layout that the user named, and return its name for `attach`."""
        return name

    @contextmanager
    def training(self, model: Any, weight: float | None) -> Iterator[list[torch.Tensor]]:
        """Wrap `training_step`. The list gets the loss's terms, unless autograd holds them.

        Under a layout, `weight` is the factor on the micro-batch's mean. This loss needs none,
        since Trainer counts the step's targets itself.
        """
        found: list[torch.Tensor] = []

        def keep_fused(module: Any, inputs: Any, output: Any) -> None:
            """TRL's head builds no logits, and returns each token's log-probability."""
            if torch.is_grad_enabled() and getattr(output, "label_mask", None) is not None:
                losses = nan_as_infinite(-output.log_probs)
                found.append(losses.masked_fill(output.label_mask == 0, torch.nan))

        with model.register_forward_hook(keep_fused), _only_the_loss(self.trainer, model):
            yield found

    def own_method(self) -> str | None:
        """Say which method of a user's takes part in the loss, if any does."""
        for kind in type(self.trainer).__mro__:
            for name in _SHAPE_THE_LOSS:
                if name in vars(kind) and kind.__module__ not in self.homes:
                    return f"{kind.__name__} has its own {name}"
        for name in vars(self.trainer).keys() & _SHAPE_THE_LOSS:
            return f"the trainer has its own {name}"
        return None

    def why_not_laid_out(
        self, backend: Backend, dataset: Any, collate_fn: Callable[[list[Any]], Any]
    ) -> str | None:
        """Return the reason why regrouping samples may change the loss. Every rank calls this."""
        if reason := self.own_method():
            return reason
        if self.trainer.compute_loss_func is not None:
            return "the trainer has a compute_loss_func"
        if not _is_stock_language_model(backend.module):
            return "the model or its loss is not that of a causal language model of transformers"
        return self._why_not_regrouped(backend, dataset, collate_fn)

    def _why_not_regrouped(
        self, backend: Backend, dataset: Any, collate_fn: Callable[[list[Any]], Any]
    ) -> str | None:
        args = self.trainer.args
        if not self._counts_targets:
            return "Trainer averages each micro-batch by itself for this model"
        if args.world_size > 1 and not args.average_tokens_across_devices:
            return "average_tokens_across_devices is off"
        with seeded(0):
            if _has_other_terms(self.trainer, backend):
                return "the loss has a term for each micro-batch, such as a router's"
            if is_map_style(dataset) and _trains_on_padding(dataset, collate_fn, self.count):
                return "the collator's targets depend on a batch's padding"
        return None

    def _items(self, batch: Any) -> torch.Tensor | None:
        """Count the targets, or return None if Trainer averages over micro-batches instead."""
        has_labels = isinstance(batch, Mapping) and torch.is_tensor(batch.get("labels"))
        if not (self._counts_targets and has_labels):
            return None
        labels = batch["labels"][..., 1:] if self.trainer._loss_shifts_labels else batch["labels"]
        return batch.get("shift_labels", labels).ne(IGNORED).sum()


def _only_the_loss(trainer: Any, model: Any) -> AbstractContextManager[None]:
    """Tile the head, if Trainer reads nothing but the model's loss. TRL tiles it by itself."""
    methods = [vars(owner).get(n) for owner in (trainer, *type(trainer).__mro__) for n in _CALLERS]
    homes = {getattr(method, "__module__", "") for method in methods if method is not None}
    has_own_loss = trainer.compute_loss_func is not None or trainer.label_smoother is not None
    is_stock = homes <= {"transformers.trainer", "d3ds.hf"} and not has_own_loss
    return without_logits(model) if is_stock else nullcontext()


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
