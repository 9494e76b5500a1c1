"""`d3ds.attach`: the one call that puts a schedule into a training loop."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from d3ds.backends.base import Backend, LossFn
from d3ds.backends.choose import backend_for
from d3ds.backends.ranks import from_all_ranks, on_all_ranks, on_rank_zero, rank, world_size
from d3ds.config.keys import misplaced_key_hint
from d3ds.config.schedule import ScheduleConfig
from d3ds.config.section import local_path
from d3ds.config.train import LayoutName
from d3ds.data.samples.corpus import Corpus
from d3ds.errors import D3dsError
from d3ds.integrations.default_policy import left_out_keys, names_an_order
from d3ds.integrations.laying_out import choose_layout, count_labels, pad_collate
from d3ds.integrations.ordering import Ordering
from d3ds.integrations.recording import Recorder
from d3ds.integrations.scheduler import Scheduler
from d3ds.integrations.watching import Watching
from d3ds.loading.batches import Loader
from d3ds.loading.checksums import checksum
from d3ds.loading.datasets import (
    SharedDataset,
    Sources,
    fingerprint,
    has_sources,
    is_map_style,
    sizes_of,
)
from d3ds.loading.losses import default_loss, default_sample_loss
from d3ds.loading.workers import Collator, Workers
from d3ds.measure.prober import Prober
from d3ds.order.base import Order
from d3ds.order.iterable import IterableSource
from d3ds.order.steered import Steered
from d3ds.plan.lanes import LanePlans, Share
from d3ds.plan.planner import Planner
from d3ds.plan.position import digest
from d3ds.plan.schedule import Schedule, ScheduleWarning
from d3ds.plan.tokens import TokenReader
from d3ds.safe_text import safe_message
from d3ds.stopwatch import Stopwatch
from d3ds.window import Arrays, Measurement, RunInfo, Window


def attach(
    engine: Any,
    dataset: Any,
    *,
    store: str | os.PathLike[str] | None = None,
    steps: int | None = None,
    seed: int = 0,
    mix: Mapping[str, Any] | None = None,
    order: Mapping[str, Any] | Order | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    loss_fn: LossFn | None = None,
    count_fn: Callable[[Any], int] | None = None,
    tokens_fn: Callable[[Any], Any] | None = None,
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
        collate_fn: Makes a micro-batch of a list of samples. Default: torch's.
        loss_fn: `loss_fn(engine, batch)` is a micro-batch's mean loss, as in training.
            Default: `engine(**batch).loss`.
        count_fn: `count_fn(batch)` is the number of terms in that mean, such as target tokens.
            With it, probes use the mean over the whole global batch, and training does too if it
            multiplies each loss by `scheduler.loss_weight`.
        tokens_fn: `tokens_fn(sample)` is a sample's token ids, for policies that need `tokens`.
            Default: its `input_ids`, of which those that `labels` ignores do not count.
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
    laid_out = choose_layout(backend, layout, micro_batch_tokens, sample_loss_fn is not None)
    if laid_out is not None and layout != "fixed":
        collate_fn, count_fn = collate_fn or pad_collate, count_fn or count_labels

    per_step = backend.batch_size * plans.oversample
    identity = {
        "samples": None,
        "data": "a stream",
        "model": digest(sorted(backend.sizes.items())),
        "batch_size": backend.batch_size,
        "seed": seed,
        **plans.identity(),
    }
    drawn: Order
    iterable = workers = epoch = None
    sources, unused = [], [f"{key} has no effect: {why}" for key, _, why in plans.uses() if why]
    if is_map_style(dataset):
        own_order: Any = order if hasattr(order, "batches") else None
        if own_order and mix:
            raise D3dsError("attach: an order of your own does its own mixing; leave out mix")
        ordering = Ordering(dataset, mix, None if own_order else order, tokens_fn, "attach: ")
        drawing = ordering.drawing(per_step, seed)
        drawn, epoch = own_order or ordering.ordered(drawing, steps), ordering.size()
        if num_workers:
            collator = Collator(dataset, collate_fn, laid_out)
            workers = Workers(collator, num_workers, prefetch_factor, pin_memory)
        identity |= {"samples": len(dataset), "data": fingerprint(dataset)}
        if (whole := checksum(dataset)) is not None:
            identity["the content of the data"] = whole
        identity |= on_rank_zero(lambda: ordering.identity(drawing, steps))
        sources, unused = ordering.sources(), unused + ordering.unused()
    else:
        _check_iterable(dataset, num_workers, is_ordered=(mix, order) != (None, None))
        drawn = dataset = iterable = IterableSource(dataset, per_step, seed)
    if len(set(from_all_ranks(digest(identity)))) > 1:
        raise D3dsError("attach needs the same whole dataset and settings on every rank")

    stopwatch, shared = Stopwatch(), SharedDataset(dataset)
    sizes = shared.locked(sizes_of(dataset, lengths, tokens_fn)) if laid_out else None
    loader = Loader(backend, shared, collate_fn, count_fn, workers, seed, laid_out, sizes)
    prober = Prober(
        loader,
        loss_fn or default_loss,
        plans.settings.sketch_dim,
        seed,
        sample_loss_fn or default_sample_loss,
        None if target is None else loader.of(target),
        stopwatch,
    )
    if any(measurement.needs_gradients for measurement in plans.measurements):
        assert prober.gradients  # its shards are checked now, and not hours into the run
    tokens = TokenReader(shared, tokens_fn) if plans.reads_tokens else None
    if tokens is not None and iterable is None:
        tokens.check(on_rank_zero)

    def measure(measurements: Iterable[Measurement], window: Window) -> Arrays:
        if not backend.between_steps:
            raise D3dsError(
                "a window began in the middle of a gradient accumulation. "
                "Call engine.step() once for each micro-batch, before taking the next."
            )
        return prober.measure(list(measurements), window)

    watching, steers = None, isinstance(drawn, Steered) and plans.follows is None
    if steers and not (is_map_style(target) and len(target)):
        raise D3dsError(
            "attach: mix.steer needs a target: a dataset of what the model should learn"
        )
    if plans.watches or steers:
        watched = dataset.sources if isinstance(dataset, Corpus) else sources
        watching = Watching(engine, prober, plans, watched, root, seed, grad_scaler, steers)
    planner = Planner(
        drawn,
        plans,
        identity,
        store=root,
        sources=sources,
        sizes=[len(part) for part in dataset.parts] if isinstance(dataset, Corpus) else (),
        tokens=tokens,
        measure=measure,
        scores=watching.scorer.scores if watching and watching.scorer else None,
        on_leader=on_rank_zero,
        is_leader=rank() == 0,
        share=Share(lambda turn, _: turn % world_size() == rank(), _from_all_lanes),
        stopwatch=stopwatch,
    )
    planner.follow(steps)
    planner.open()
    for warning in unused if rank() == 0 else ():
        warnings.warn(f"d3ds: {safe_message(warning)}", ScheduleWarning, stacklevel=2)
    seq_len = dataset.parts[0].seq_len if isinstance(dataset, Corpus) else None
    recorder = Recorder(backend, root, seq_len)
    return Scheduler(planner, loader, prober, steps, epoch, iterable, recorder, watching)


def _from_all_lanes(work: Callable[[], LanePlans]) -> LanePlans:
    return {lane: plan for own in from_all_ranks(on_all_ranks(work)) for lane, plan in own.items()}


def _check_whole(name: str, value: Any, least: int | None = None) -> None:
    if not isinstance(value, int) or (least is not None and value < least):
        bound = "" if least is None else f" of at least {least}"
        raise D3dsError(f"attach: {name} should be a whole number{bound}, not {value!r}")


def _check_schedule(
    plans: Schedule, backend: Backend, steps: int | None, dataset: Any, target: Any
) -> None:
    for step in plans.steps:
        for measurement in step.measurements:
            if reason := backend.why_not_measured(measurement):
                raise D3dsError(f"attach: the policy '{step.name}' cannot work here: {reason}")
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


def _check_iterable(dataset: Any, workers: int, is_ordered: bool) -> None:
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
    if is_ordered:
        raise D3dsError("attach: mix and order need map-style datasets")
