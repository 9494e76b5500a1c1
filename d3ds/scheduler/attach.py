"""`d3ds.attach`: the one call that puts a schedule into a training loop."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from d3ds.backends.base import Backend
from d3ds.backends.deepspeed.stages import backend_for
from d3ds.backends.ranks import rank
from d3ds.config.schedule import ScheduleConfig
from d3ds.console import log
from d3ds.data.order import Shuffle, Source
from d3ds.errors import D3dsError
from d3ds.policies import needs_of
from d3ds.scheduler.batches import Loader, LossFn, default_loss, default_sample_loss
from d3ds.scheduler.scheduler import Scheduler


def attach(
    engine: Any,
    dataset: Any,
    *,
    store: str | os.PathLike[str] | None = None,
    steps: int | None = None,
    seed: int = 0,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    loss_fn: LossFn | None = None,
    count_fn: Callable[[Any], int] | None = None,
    tokens_fn: Callable[[Any], Any] | None = None,
    sample_loss_fn: LossFn | None = None,
    target: Any = None,
    _source: Source | None = None,
    **schedule: Any,
) -> Scheduler:
    """Schedule `dataset` for `engine`. Call it on every rank, with the same arguments.

    Args:
        engine: What `deepspeed.initialize` returned. Its config gives the batch sizes.
        dataset: Any map-style dataset: all of it, on every rank.
        store: The Zarr folder for sketches, orders and the ledger. Only rank 0 touches it.
        steps: The optimizer step at which iteration ends. Without it, a loop runs one epoch.
        seed: Seeds the shuffle, the sketches and the solver.
        collate_fn: Makes a micro-batch of a list of samples. Default: torch's.
        loss_fn: `loss_fn(engine, batch)` is a micro-batch's mean loss, as in training.
            Default: `engine(**batch).loss`.
        count_fn: `count_fn(batch)` is the number of terms in that mean, such as target tokens.
            With it, probes use the mean over the whole global batch, and training does too if it
            multiplies each loss by `scheduler.loss_weight`.
        tokens_fn: `tokens_fn(sample)` is a sample's token ids, for `policy="balance"`.
            Default: its `input_ids`, of which those that `labels` ignores do not count.
        sample_loss_fn: `sample_loss_fn(engine, batch)` is each sample's loss, for the policies
            that select by it. Default: a causal LM's, from its logits and the batch's `labels`.
        target: For `policy="greats"`: a dataset like `dataset`, of what the model should learn.
        **schedule: Any key of the config's `schedule:` section, such as `policy` or `window`.

    Raises:
        D3dsError: For a bad argument, or a set-up whose gradients d3ds would read wrongly.
    """
    settings = ScheduleConfig.parse(schedule, where="attach: ")
    if steps is not None and not (isinstance(steps, int) and steps > 0):
        raise D3dsError(f"attach: steps should be a whole number above 0, not {steps!r}")
    if not isinstance(seed, int):
        raise D3dsError(f"attach: seed should be a whole number, not {seed!r}")
    backend = backend_for(engine)
    per_step = backend.batch_size * settings.drawn_per_kept
    _check_dataset(dataset, per_step)
    if "greats" in settings.policies:
        if target is None:
            raise D3dsError("attach: the policy 'greats' needs a target dataset")
        _check_dataset(target, 1)
    _check_estimator(settings, backend)
    settings.check_batch_size(backend.batch_size, "attach: ")
    return Scheduler(
        Loader(backend, dataset, collate_fn, count_fn),
        (loss_fn or default_loss, sample_loss_fn or default_sample_loss),
        _source or Shuffle(len(dataset), per_step, seed),
        settings,
        store=None if store is None else Path(store),
        steps=steps,
        seed=seed,
        tokens_fn=tokens_fn,
        target=target,
    )


def _check_dataset(dataset: Any, batch_size: int) -> None:
    is_map = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not is_map or isinstance(dataset, torch.utils.data.IterableDataset):
        raise D3dsError(
            "attach needs a map-style dataset, with len() and indexing, "
            f"not a {type(dataset).__name__}"
        )
    if len(dataset) < batch_size:
        raise D3dsError(f"the dataset has {len(dataset)} samples, and one batch needs {batch_size}")


def _check_estimator(settings: ScheduleConfig, backend: Backend) -> None:
    needs = needs_of(settings)
    optimizer = type(backend.optimizer).__name__
    has_moment = any(name in optimizer.lower() for name in ("adam", "lamb"))
    if "second_moment" in needs and (
        not has_moment or "Adamax" in optimizer or "8bit" in optimizer
    ):
        raise D3dsError(
            f"estimator 'adam' reads Adam's second moment, which {optimizer} does not keep. "
            "Use 'fisher'."
        )
    is_16_bit = any(weights.element_size() == 2 for weights in backend.weights())
    if "lookahead" in needs and is_16_bit and rank() == 0:
        log.warning("with 16-bit weights, rounding hides most of a look-ahead step; use fp32")
