"""`d3ds.attach`: the one call that puts a schedule into a training loop."""

import os
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

from d3ds.backends.base import Backend, LossFn
from d3ds.backends.choose import backend_for
from d3ds.backends.ranks import on_rank_zero, rank
from d3ds.config.keys import misplaced_key_hint
from d3ds.config.schedule import ScheduleConfig
from d3ds.config.section import local_path
from d3ds.config.train import LayoutName
from d3ds.errors import D3dsError
from d3ds.integrations.assembly import Assembler
from d3ds.integrations.default_policy import left_out_keys, names_an_order
from d3ds.integrations.inputs import DataKeywords
from d3ds.integrations.laying_out import choose_layout, count_labels, pad_collate
from d3ds.integrations.scheduler import Scheduler
from d3ds.loading.datasets import Sources, has_sources, is_map_style
from d3ds.loading.losses import default_loss, default_sample_loss
from d3ds.plan.schedule import Schedule, ScheduleWarning
from d3ds.safe_text import safe_message
from d3ds.window import RunInfo


def attach(
    engine: Any,
    dataset: Any,
    *,
    store: str | os.PathLike[str] | None = None,
    steps: int | None = None,
    seed: int = 0,
    mix: Mapping[str, Any] | None = None,
    order: Any = None,
    exclude: Collection[int] | str | os.PathLike[str] | None = None,
    batch_ramp: Mapping[str, Any] | None = None,
    context_ramp: Mapping[str, Any] | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    loss_fn: LossFn | None = None,
    count_fn: Callable[[Any], int] | None = None,
    tokens_fn: Callable[[Any], Any] | None = None,
    tokenizer: Any = None,
    sample_loss_fn: LossFn | None = None,
    target: Any = None,
    optimizer: Any = None,
    batch_size: int | None = None,
    micro_batch_size: int | None = None,
    data_group: Any = None,
    grad_scaler: Any = None,
    layout: LayoutName | None = None,
    micro_batch_tokens: int | None = None,
    lengths: Any = None,
    num_workers: int = 0,
    prefetch_factor: int = 2,
    pin_memory: bool = False,
    **schedule: Any,
) -> Scheduler:
    """Schedule `dataset` for `engine`. Call it on every rank, with the same arguments.

    Args:
        engine: What `deepspeed.initialize` returned. Or, with `optimizer` and `batch_size`, a
            torch module: bare, sharded, or in torch's or Megatron-Core's DistributedDataParallel.
        dataset: Any map-style or iterable dataset, or a dict of map-style ones by name: all of
            it, on every rank.
        store: The Zarr folder for sketches, orders and the ledger. Only rank 0 touches it,
            except that with `watch` each rank writes its own samples' sketches there.
        steps: The optimizer step at which iteration ends. Without it, a loop runs one epoch.
        seed: Seeds the shuffle, the sketches and the solver.
        mix: The config's `mix:` section, for a dict of datasets: `{"weights": {"web": 3, ...}}`.
        order: The config's `order:` section: `{"method": "fold", "score": scores}`. Or an object
            whose `batches(start, stop)` gives the sample ids of those steps, and whose `epoch` is
            the number of samples in which none repeats, or None.
        exclude: Samples that are never drawn: their ids, or the file that `d3ds spikes` wrote.
        batch_ramp: The config's `train.batch_ramp`, as in `{"start": 32, "steps": 1000}`.
        context_ramp: The config's `train.context_ramp`, for equally long token rows: `{}`.
        collate_fn: Makes a micro-batch of a list of samples. Default: torch's.
        loss_fn: `loss_fn(engine, batch)` is a micro-batch's mean loss, as in training.
            Default: `engine(**batch).loss`.
        count_fn: `count_fn(batch)` is the number of terms in that mean, such as target tokens.
            With it, probes use the mean over the whole global batch, and training does too if it
            multiplies each loss by `scheduler.loss_weight`.
        tokens_fn: `tokens_fn(sample)` is a sample's token ids, for policies that need `tokens`.
            Default: its `input_ids`, of which those that `labels` ignores do not count.
        tokenizer: Spells the samples' tokens for `d3ds show` and `d3ds spikes`. Without one they
            give a sample's `text`, or use the tokenizer of the model's `name_or_path`.
        sample_loss_fn: `sample_loss_fn(engine, batch)` is each sample's loss, for policies that
            need it. Default: a causal LM's, from its logits and the batch's `labels`.
        target: For policies that aim at one: a dataset of what the model should learn.
        optimizer: Without DeepSpeed: the optimizer that the loop steps, or a list of them.
        batch_size: Without DeepSpeed: samples per optimizer step, over all ranks.
        micro_batch_size: Without DeepSpeed: samples per pass. Default: a rank's whole share.
        data_group: For a torch module under model parallelism: the process group among which a
            batch is divided.
        grad_scaler: For `watch` without DeepSpeed: the `torch.amp.GradScaler` of the loop, if any.
        layout: `auto` shares each step's samples among ranks and passes by their cost, with no
            padding where the model allows. Multiply each loss by `scheduler.loss_weight`.
        micro_batch_tokens: With a layout: the most token positions in one pass on one rank.
        lengths: For a layout: each sample's tokens, as an array or a function of sample ids.
            Default: the dataset's `lengths`; without that, every rank reads every sample.
        num_workers: Processes that read and collate ahead, as in a DataLoader.
        prefetch_factor: Micro-batches that each of them holds ready.
        pin_memory: Whether their micro-batches come in pinned memory.
        **schedule: Any key of the config's `schedule:` section, such as `policy` or `window`.
            `policy` may also be a `d3ds.Policy`, or a list with some in it. Default: `balance` for
            a map-style dataset with tokens and no `order`, and else `shuffle`.

    Raises:
        D3dsError: For a bad argument, or a policy that needs gradients which d3ds cannot read.
    """
    settings = ScheduleConfig.parse(schedule, "attach: ", misplaced_key_hint)
    _check_whole("steps", 1 if steps is None else steps, least=1)
    _check_whole("seed", seed)
    _check_whole("micro_batch_tokens", 1 if micro_batch_tokens is None else micro_batch_tokens, 1)
    _check_whole("num_workers", num_workers, least=0)
    _check_whole("prefetch_factor", prefetch_factor, least=1)
    backend = backend_for(engine, optimizer, batch_size, micro_batch_size, data_group)
    if backend.needs_whole_steps and loss_fn is not None:
        raise D3dsError("attach: a pipeline is probed with its own loss; leave out loss_fn")
    root = None if store is None else local_path(store, "attach: store")
    dataset = Sources(dataset) if has_sources(dataset) else dataset
    is_ordered = names_an_order(mix, order)
    defaults = on_rank_zero(lambda: left_out_keys(settings, root, dataset, tokens_fn, is_ordered))
    plans = Schedule(settings.with_defaults(defaults), where="attach: ")
    _check_schedule(plans, backend, steps, dataset, target)
    _check_data(plans, backend, dataset, order, num_workers)
    if backend.needs_whole_steps and (batch_ramp, context_ramp) != (None, None):
        raise D3dsError(
            "attach: a pipeline is built for micro-batches of one shape; leave out the ramp"
        )
    laid_out = choose_layout(backend, layout, micro_batch_tokens, sample_loss_fn is not None)
    if laid_out is not None and layout != "fixed":
        collate_fn, count_fn = collate_fn or pad_collate, count_fn or count_labels
    data = DataKeywords(
        dataset=dataset,
        mix=mix,
        order=order,
        exclude=exclude,
        batch_ramp=batch_ramp,
        context_ramp=context_ramp,
        is_replay=plans.follows is not None,
        tokens_fn=tokens_fn,
        lengths=lengths,
        batch_size=backend.batch_size,
        oversample=plans.oversample,
        steps=steps,
        seed=seed,
        signed=bool(laid_out and laid_out.shares_prefixes),
    )
    assembler = Assembler(
        engine=engine,
        backend=backend,
        data=data,
        schedule=plans,
        store=root,
        layout=laid_out,
        collate_fn=collate_fn,
        count_fn=count_fn,
        loss_fn=loss_fn or default_loss,
        sample_loss_fn=sample_loss_fn or default_sample_loss,
        target=target if target is not None and (not is_map_style(target) or len(target)) else None,
        grad_scaler=grad_scaler,
        tokenizer=tokenizer,
        workers=(num_workers, prefetch_factor, pin_memory),
    )
    scheduler = Scheduler(assembler)
    unused = [f"{key} has no effect: {why}" for key, _, why in plans.uses() if why]
    for warning in [*unused, *data.unused()] if rank() == 0 else ():
        warnings.warn(f"d3ds: {safe_message(warning)}", ScheduleWarning, stacklevel=2)
    return scheduler


def _check_whole(name: str, value: Any, least: int | None = None) -> None:
    if not isinstance(value, int) or (least is not None and value < least):
        bound = "" if least is None else f" of at least {least}"
        raise D3dsError(f"attach: {name} should be a whole number{bound}, not {value!r}")


def _check_schedule(
    plans: Schedule, backend: Backend, steps: int | None, dataset: Any, target: Any
) -> None:
    for named in plans.policies:
        for measurement in named.measurements:
            if reason := backend.why_not_measured(measurement):
                raise D3dsError(f"attach: the policy '{named.name}' cannot work here: {reason}")
    longest = steps or (len(dataset) // backend.batch_size + 1 if is_map_style(dataset) else None)
    run = RunInfo(
        batch_size=backend.batch_size,
        window=min(plans.window, longest or plans.window),
        steps=steps,
        is_iterable=not is_map_style(dataset),
        has_target=is_map_style(target) and len(target) > 0,
        optimizer=backend.optimizer_name,
        has_16_bit_weights=any(
            backend.dtype_of(p).itemsize == 2
            for p in backend.module.parameters()
            if p.requires_grad
        ),
    )
    on_rank_zero(lambda: plans.check(run))


def _check_data(plans: Schedule, backend: Backend, dataset: Any, order: Any, workers: int) -> None:
    if workers and not is_map_style(dataset):
        raise D3dsError(
            "attach: num_workers needs a map-style dataset. To read an iterable one in workers, "
            f"pass DataLoader(dataset, batch_size=None, num_workers={workers}) as the dataset."
        )
    if plans.pool > 1 and (hasattr(order, "batches") or not is_map_style(dataset)):
        raise D3dsError(
            "attach: pool chooses among the samples of map-style datasets. Leave it out with an "
            "iterable dataset, or with an order of your own"
        )
