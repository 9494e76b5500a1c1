"""Preference pairs, as TRL's DPOTrainer holds them: their tokens, lengths and losses.

A sample is one pair. TRL's collator makes two rows of it: a micro-batch of n pairs has the n chosen
answers and then the n rejected ones, each after its prompt.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch

from d3ds.backends.base import Backend, LossFn, patched
from d3ds.data.samples.sample import IGNORED
from d3ds.data.samples.targets import TokensFn
from d3ds.integrations.columns import list_lengths, with_signatures
from d3ds.integrations.texts import PAIR_PARTS
from d3ds.integrations.trainer_loss import TrainerLoss
from d3ds.loading.datasets import Sizes, Sources, fingerprint
from d3ds.loading.sample_losses import nan_as_infinite
from d3ds.loading.sharing import drop_padding

_DPO = "trl.trainer.dpo_trainer"
_REFERENCES = ("ref_chosen_logps", "ref_rejected_logps")
MEANS_OVER_PAIRS = frozenset(
    {"sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair"}
    | {"sppo_hard", "apo_zero", "apo_down", "discopop", "udpo"}
)
"""Of TRL's other loss types, `sft` is a mean over tokens, and the two of `aot` sort the pairs."""


def trainer_loss_of(trainer: Any) -> TrainerLoss:
    is_dpo = any(k.__module__ == _DPO and "_compute_loss" in vars(k) for k in type(trainer).__mro__)
    return PairLoss(trainer) if is_dpo else TrainerLoss(trainer)


class PairLoss(TrainerLoss):
    """The loss of TRL's DPOTrainer, which is a mean over each micro-batch by itself."""

    homes = (*TrainerLoss.homes, _DPO)

    def __call__(self, model: Any, batch: Any) -> torch.Tensor:
        is_stock = self.own_method() is None  # a user's loss may need what it gathers
        metrics = _even_metrics(self.trainer.accelerator, 1) if is_stock else nullcontext()
        with metrics, scoring_only_answers():
            return super().__call__(model, batch)

    def count(self, batch: Any) -> int:
        return len(batch["input_ids"]) // 2

    @property
    def tokens_fn(self) -> TokensFn | None:
        trainer = self.trainer
        if trainer._is_vision_dataset:  # its collator tokenises
            return None
        return partial(pair_tokens, max_length=trainer.args.max_length, keeps_end=self._keeps_end)

    @property
    def sample_loss_fn(self) -> LossFn | None:
        return self._sample_losses if self._has_pair_losses else None

    def lengths(self, dataset: Any, shares: bool) -> np.ndarray | Sizes | None:
        """A pair costs its distinct tokens if it `shares` its prompt, and else its longer row."""
        prompt, chosen, rejected = (list_lengths(dataset, name) for name in PAIR_PARTS.values())
        if prompt is None or chosen is None or rejected is None:
            return None
        whole = prompt + np.stack([chosen, rejected])
        rows = whole.clip(max=self.trainer.args.max_length)
        if not shares:
            return np.asarray(rows.max(axis=0))
        has_lost_its_start = self._keeps_end & (rows < whole).any(axis=0)
        distinct = rows.sum(axis=0) - np.where(has_lost_its_start, 0, prompt)
        return with_signatures(distinct, dataset, PAIR_PARTS["prompt"])

    def prepare_layout(self, name: str, shares: bool) -> str:
        """TRL needs its padded rows. Only a model that shares prefixes computes no padding."""
        for model in (self.trainer.model, self.trainer.ref_model):
            if shares and model is not None:
                drop_padding(model)
        return "auto" if shares else "grouped"

    @contextmanager
    def training(self, model: Any, weight: float | None) -> Iterator[list[torch.Tensor]]:
        trainer, compute = self.trainer, self.trainer._compute_loss
        has_pair_losses = self._has_pair_losses
        found: list[torch.Tensor] = []

        def traced(*args: Any, **keywords: Any) -> torch.Tensor:
            with _tracing(model) as outputs:
                loss = compute(*args, **keywords).as_subclass(torch.Tensor)
            if outputs and has_pair_losses:
                found.append(nan_as_infinite(self._pair_losses(outputs[0])))
            return loss if weight is None else loss * weight

        with ExitStack() as stack:
            if compute.__module__ == _DPO:
                stack.enter_context(patched(trainer, _compute_loss=traced))
            if weight is not None:
                stack.enter_context(_even_metrics(trainer.accelerator, weight))
                stack.enter_context(scoring_only_answers())
            yield found

    @property
    def _has_pair_losses(self) -> bool:
        is_stock = self.trainer._compute_loss.__module__ == _DPO
        return is_stock and set(self.trainer.loss_types) <= {*MEANS_OVER_PAIRS, "sft"}

    def _sample_losses(self, model: Any, batch: Any) -> torch.Tensor:
        with _tracing(model) as outputs:
            self(model, batch)
        return self._pair_losses(outputs[0])

    def _pair_losses(self, output: Any) -> torch.Tensor:
        """Add up the vectors of which TRL took the means: one for each loss type, two for `sft`."""
        vectors, total = iter(_Traced.averaged), torch.zeros(())
        for name, factor in zip(self.trainer.loss_types, self.trainer.loss_weights, strict=True):
            terms = next(vectors)
            if name == "sft":  # TRL gives every pair the mean over all chosen tokens; take its own
                sums = output.log_probs.detach().as_subclass(torch.Tensor).sum(dim=1)
                own = (sums / output.label_mask.sum(dim=1).clamp(min=1)).chunk(2)[0]
                terms = next(vectors) * own / terms.mean()
            total = total + factor * terms
        return total

    def _why_not_regrouped(
        self, backend: Backend, dataset: Any, collate_fn: Callable[[list[Any]], Any]
    ) -> str | None:
        trainer, collator = self.trainer, type(self.trainer.data_collator)
        for name in trainer.loss_types:
            if name not in MEANS_OVER_PAIRS:
                return f"the loss_type '{name}' depends on which pairs share a micro-batch"
        if trainer.aux_loss_enabled:
            return "the loss has a term for each micro-batch, the router's"
        if (collator.__module__, collator.__name__) != (_DPO, "DataCollatorForPreference"):
            return "the collator is not TRL's own for pairs of texts"
        return None

    @property
    def _keeps_end(self) -> bool:
        return bool(self.trainer.args.truncation_mode == "keep_end")


def pair_tokens(
    pair: Mapping[str, Any], max_length: int | None, keeps_end: bool
) -> dict[str, np.ndarray]:
    """Return a pair's prompt and answers end to end, with the answers as the targets.

    The rejected answer's ids are complemented (`~id`). Its gradient has the opposite sign, so
    `balance` would cancel no noise if it counted both answers' tokens together.
    """
    prompt, chosen, rejected = (np.asarray(pair[key], np.int64) for key in PAIR_PARTS.values())
    if max_length is not None:
        kept = slice(-max_length, None) if keeps_end else slice(max(max_length - len(prompt), 0))
        chosen, rejected = chosen[kept], rejected[kept]
    ids = np.concatenate([prompt, chosen, ~rejected])
    return {"input_ids": ids, "labels": np.where(np.arange(len(ids)) < len(prompt), IGNORED, 0)}


def known_by_its_pairs(dataset: Any) -> Any:
    """Leave precomputed reference log-probabilities out of a dataset's fingerprint and checksum.

    TRL computes them again at each start, and they round otherwise under another batch size.
    """
    if isinstance(dataset, Sources):
        parts = map(known_by_its_pairs, dataset.datasets)
        return Sources(dict(zip(dataset.names, parts, strict=True)))
    if not set(_REFERENCES) <= set(getattr(dataset, "column_names", None) or ()):
        return dataset
    pairs = dataset.remove_columns(list(_REFERENCES))
    dataset = dataset.with_format(None, pairs.column_names, output_all_columns=True)
    dataset.fingerprint = fingerprint(pairs)
    return dataset


def scoring_only_answers() -> AbstractContextManager[None]:
    """Make TRL's head skip prompts and padding on a CPU, as it does on a GPU.

    A layout counts on padding being free. TRL scores it for devices that compile for each shape.
    """
    from trl.trainer import utils

    skips = getattr(utils, "_use_triton", None)  # all that this module decides by it
    if skips is None:
        return nullcontext()
    return patched(utils, _use_triton=lambda device: device.type == "cpu" or skips(device))


class _Traced(torch.Tensor):
    """Notes each mean that is taken on the way from it to a loss. TRL returns only their sum."""

    averaged: ClassVar[list[torch.Tensor]] = []

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.mean:
            cls.averaged.append(args[0].detach().as_subclass(torch.Tensor))
        return super().__torch_function__(func, types, args, kwargs)


@contextmanager
def _tracing(model: torch.nn.Module) -> Iterator[list[Any]]:
    """Trace the log-probabilities of the model's first pass, and yield its output in a list.

    With an adapter, the same model then makes the reference's pass.
    """
    outputs: list[Any] = []

    def trace(module: Any, inputs: Any, output: Any) -> None:
        if not outputs and getattr(output, "log_probs", None) is not None:
            output.log_probs = output.log_probs.as_subclass(_Traced)
            outputs.append(output)

    _Traced.averaged.clear()
    with model.register_forward_hook(trace):
        yield outputs


@contextmanager
def _even_metrics(accelerator: Any, weight: float) -> Iterator[None]:
    """Let TRL gather its metrics from ranks that hold unequal numbers of pairs.

    It logs the mean over passes and ranks of each vector that it gathers, so a rank gives its
    vector's weighted mean. The scalars are sums over tokens, to which a dummy adds nothing.
    """
    gather = accelerator.gather

    def gather_evenly(values: torch.Tensor) -> Any:
        values = values.detach().as_subclass(torch.Tensor)
        return gather(values.mean() * weight if values.ndim else values * (weight > 0))

    with patched(accelerator, gather=gather_evenly):
        yield
