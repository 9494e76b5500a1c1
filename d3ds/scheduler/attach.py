"""`d3ds.attach`: the one call that puts a schedule into a training loop."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from d3ds.backends.base import Backend, LossFn
from d3ds.backends.choose import backend_for
from d3ds.backends.ranks import rank
from d3ds.config.schedule import ScheduleConfig
from d3ds.console import log
from d3ds.data.order import Shuffle, Source
from d3ds.errors import D3dsError
from d3ds.policies import POLICIES, needs_of
from d3ds.scheduler.batches import Loader
from d3ds.scheduler.losses import default_loss, default_sample_loss
from d3ds.scheduler.scheduler import Scheduler
from d3ds.scheduler.stream import Stream
from d3ds.scheduler.workers import Collator, Workers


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
    optimizer: Any = None,
    batch_size: int | None = None,
    micro_batch_size: int | None = None,
    num_workers: int = 0,
    prefetch_factor: int = 2,
    pin_memory: bool = False,
    _source: Source | None = None,
    **schedule: Any,
) -> Scheduler:
    """Schedule `dataset` for `engine`. Call it on every rank, with the same arguments.

    Args:
        engine: What `deepspeed.initialize` returned. Or, with `optimizer` and `batch_size`, a
            torch module: bare, or in torch's or Megatron-Core's DistributedDataParallel.
        dataset: Any map-style or iterable dataset: all of it, on every rank.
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
        optimizer: Without DeepSpeed: the optimizer that the loop steps.
        batch_size: Without DeepSpeed: samples per optimizer step, over all ranks.
        micro_batch_size: Without DeepSpeed: samples per pass. Default: a rank's whole share.
        num_workers: Processes that read and collate ahead, as in a DataLoader.
        prefetch_factor: Micro-batches that each of them holds ready.
        pin_memory: Whether their micro-batches come in pinned memory.
        **schedule: Any key of the config's `schedule:` section, such as `policy` or `window`.

    Raises:
        D3dsError: For a bad argument, or a set-up whose gradients d3ds would read wrongly.
    """
    settings = ScheduleConfig.parse(schedule, where="attach: ")
    wholes = [("steps", 1 if steps is None else steps, 1), ("seed", seed, None)]
    wholes += [("num_workers", num_workers, 0), ("prefetch_factor", prefetch_factor, 1)]
    for name, value, least in wholes:
        if not isinstance(value, int) or (least is not None and value < least):
            bound = "" if least is None else f" of at least {least}"
            raise D3dsError(f"attach: {name} should be a whole number{bound}, not {value!r}")
    backend = backend_for(engine, optimizer, batch_size, micro_batch_size)
    if backend.needs_whole_steps and loss_fn is not None:
        raise D3dsError("attach: a pipeline is probed with its own loss; leave out loss_fn")
    _check_estimator(settings, backend)
    settings.check_batch_size(backend.batch_size, "attach: ")
    if "greats" in settings.policies:
        if not is_map_style(target):
            raise D3dsError("attach: the policy 'greats' needs a map-style target dataset")
        _check_size(target, 1)
    per_step, workers = backend.batch_size * settings.drawn_per_kept, None
    if is_map_style(dataset):
        _check_size(dataset, per_step)
        source = _source or Shuffle(len(dataset), per_step, seed)
        if num_workers:
            collator = Collator(dataset, collate_fn)
            workers = Workers(collator, num_workers, prefetch_factor, pin_memory)
    else:
        _check_stream(dataset, settings, steps, num_workers)
        source = dataset = Stream(dataset, per_step, seed)
    return Scheduler(
        Loader(backend, dataset, collate_fn, count_fn, workers, seed),
        (loss_fn or default_loss, sample_loss_fn or default_sample_loss),
        source,
        settings,
        store=None if store is None else Path(store),
        steps=steps,
        seed=seed,
        tokens_fn=tokens_fn,
        target=target,
    )


def is_map_style(dataset: Any) -> bool:
    can_index = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return can_index and not isinstance(dataset, torch.utils.data.IterableDataset)


def _check_size(dataset: Any, batch_size: int) -> None:
    if len(dataset) < batch_size:
        raise D3dsError(f"the dataset has {len(dataset)} samples, and one batch needs {batch_size}")


def _check_stream(dataset: Any, settings: ScheduleConfig, steps: int | None, workers: int) -> None:
    if not isinstance(dataset, Iterable):
        raise D3dsError(
            f"attach needs a map-style or an iterable dataset, not a {type(dataset).__name__}"
        )
    if isinstance(dataset, torch.utils.data.DataLoader) and dataset.batch_sampler is not None:
        raise D3dsError("attach needs samples, and this DataLoader gives batches; pass its dataset")
    if workers:
        raise D3dsError(
            "attach: num_workers needs a map-style dataset. To read an iterable one in workers, "
            f"pass DataLoader(dataset, batch_size=None, num_workers={workers}) as the dataset."
        )
    if settings.policy == "replay":
        raise D3dsError("attach: the policy 'replay' needs a map-style dataset")
    if "self_paced" in settings.policies and steps is None:
        raise D3dsError("attach: on an iterable dataset, the policy 'self_paced' needs steps")


def _check_estimator(settings: ScheduleConfig, backend: Backend) -> None:
    for policy in settings.policies:
        for need in POLICIES[policy].needs(settings) & backend.cannot_measure.keys():
            reason = backend.cannot_measure[need]
            raise D3dsError(f"attach: the policy '{policy}' cannot work here: {reason}")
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
