"""The layout that a job's steps get, and what `d3ds check` predicts of it."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from d3ds.backends.base import Backend
from d3ds.config.train import LayoutName, TrainConfig
from d3ds.data.samples.parts import TextDataset
from d3ds.data.samples.sample import count_targets
from d3ds.integrations.laying_out import choose_layout, width_of, with_router_loss
from d3ds.job.job import Job
from d3ds.job.stages import Stage
from d3ds.loading.batches import Loader
from d3ds.loading.datasets import rows_of, sizes_of
from d3ds.loading.layout import Layout, Passes, Work
from d3ds.loading.sharing import why_training_cannot_share
from d3ds.loading.unpadded import language_model_in, why_padding_is_needed

_PREDICTED_SAMPLES = 100_000
_PREDICTED_STEPS = 200


def layout_name(job: Job, train: TrainConfig) -> LayoutName:
    """Return `train.layout`. `auto` becomes `fixed` where no other is both equal and faster."""
    name = with_router_loss(train.layout or "auto", job.architecture, train.micro_batch_tokens)
    is_even = job.has_even_samples and train.micro_batch_tokens is None
    return "fixed" if name == "auto" and is_even else name


def loader_for(backend: Backend, job: Job, dataset: Any) -> Loader:
    """Make a loader for passes beside training, over any stage's samples. For all ranks."""
    phases = job.phases.values()
    train = min((phase.train for phase in phases), key=lambda t: t.micro_batch_tokens or np.inf)
    longest = max(phase.data.seq_len for phase in phases)
    bound = train.micro_batch_tokens and max(train.micro_batch_tokens, longest)
    layout = choose_layout(backend, layout_name(job, train), bound, has_own_sample_loss=False)
    layout = layout and layout.for_run(is_watched=False, has_tiled_head=True)
    return Loader(backend, dataset, job.collate, count_targets, layout=layout)


def predicted_layout(job: Job, stage: Stage) -> tuple[Layout, str | None]:
    """Return the stage's layout, and why the model is padded or shares no prefix, if so."""
    train, reason = stage.config.train, None
    name, network = layout_name(job, train), language_model_in(job.skeleton)
    attention = job.architecture._attn_implementation
    if name in ("auto", "unpadded"):
        reason = why_padding_is_needed(network, attention)
    mode = name if name != "auto" else "grouped" if reason else "unpadded"
    is_watched = stage.schedule.watches or stage.order.steering is not None
    if name == "auto" and not reason:
        reason = why_training_cannot_share(network, attention)
        reason = "watch needs each sample's own activations" if is_watched else reason
    width, shares = width_of(job.architecture), name == "auto" and not reason
    layout = Layout(mode, width, train.micro_batch_tokens, shares_prefixes=shares)
    return layout.for_run(is_watched, has_tiled_head=True), reason


def predicted_work(job: Job, stage: Stage, layout: Layout) -> Work:
    works = (layout.work(*step) for step in _predicted_steps(job, stage, layout))
    return reduce(Work.plus, works)


class Pass(NamedTuple):
    """One micro-batch on one rank."""

    rows: int
    length: int
    """The length of each row. Without padding there is one row, of all the samples."""
    is_repeated: bool
    """Whether a step has more passes than one, so that gradients wait through the next."""


def largest_pass(job: Job, stage: Stage) -> Pass:
    """Return the pass with the most token positions."""
    layout, _ = predicted_layout(job, stage)
    shapes, most_passes = [], 1
    for sizes, passes in _predicted_steps(job, stage, layout):
        most_passes = max(most_passes, len(passes))
        is_joined = layout.mode == "unpadded" and not layout.is_sequential(sizes)
        for own in (sizes[part] for parts in passes for part in parts if len(part)):
            shapes.append((1, layout.room(own)) if is_joined else (len(own), own[:, 0].max()))
    rows, length = max(shapes, key=math.prod)
    return Pass(rows, int(length), most_passes > 1)


def _predicted_steps(job: Job, stage: Stage, layout: Layout) -> Iterator[tuple[np.ndarray, Passes]]:
    """Yield the sizes and passes of typical steps of the stage, at its full batch size."""
    train = stage.config.train
    assert train.micro_batch_size is not None
    if all(isinstance(part, TextDataset) and not part.packed for part in stage.corpus.parts):
        length = stage.config.data.seq_len
        by_step = [np.tile([length, length**2], (train.batch_size, 1))]
    else:
        steps = min(stage.steps, _PREDICTED_STEPS, _PREDICTED_SAMPLES // train.batch_size + 1)
        ids = stage.order.typical_ids(steps * train.batch_size, stage.steps - 1)
        measure = sizes_of(stage.corpus, signed=layout.shares_prefixes)
        by_step = [measure(rows_of(stage.corpus, own)[0]) for own in np.split(ids, steps)]
    for sizes in by_step:
        yield sizes, layout.arrange(sizes, job.data_ranks, train.micro_batch_size)
