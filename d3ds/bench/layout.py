"""What laying out a step by cost saves against other ways to batch, and how long it takes.

Every rival runs the same samples through the same loop, so only the micro-batches differ.
"""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from d3ds.backends.ranks import on_rank_zero, rank, sum_over_ranks, world_size
from d3ds.bench.figures import Figure, Options, figure, seconds_of
from d3ds.bench.workload import Workload, llama, workload, write_chats
from d3ds.data.samples.corpus import Corpus
from d3ds.data.samples.sample import Sample
from d3ds.loading.datasets import rows_of, sizes_of
from d3ds.loading.layout import Layout
from d3ds.model.loss import language_loss

_PER_RANK = 8
_SAMPLES = 50 * _PER_RANK  # what group_by_length sorts at a time
_WIDTH_OF_7B = 4096
WeightedBatches = Iterable[tuple[Any, float]]


def run(options: Options) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory(dir=".") as scratch, ExitStack() as stack:
        chats = on_rank_zero(partial(write_chats, Path(scratch)))
        config = {
            "model": llama(16, 1, 16) if options.quick else llama(128, 1, 344),
            "data": {"train": chats, "seq_len": 128 if options.quick else 2048},
            "train": {"batch_size": _PER_RANK * world_size(), "micro_batch_size": _PER_RANK},
        }
        # The first two must train alike. The third keeps transformers' own attention.
        fixed, auto, other = (stack.enter_context(workload(options, config)) for _ in range(3))
        yield from _timed(fixed, auto, other, options.quick)
        yield planning_time(auto.stage.corpus, options.quick)


def draw(corpus: Corpus, count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).choice(len(corpus), count, replace=count > len(corpus))


def _timed(fixed: Workload, auto: Workload, other: Workload, quick: bool) -> Iterator[Figure]:
    corpus, batch_size = auto.stage.corpus, auto.stage.config.train.batch_size
    seconds, differences = defaultdict(list), []
    # The first, short round compiles.
    for seed, steps in enumerate([1, 2] if quick else [1] + 3 * [max(_SAMPLES // batch_size, 2)]):
        samples = [corpus[index] for index in draw(corpus, steps * batch_size, seed).tolist()]
        rivals = {
            "fixed": (fixed, _attached(fixed, samples, "fixed")),
            "auto": (auto, _attached(auto, samples, "auto")),
            "Trainer's group_by_length": (other, _grouped_by_length(other, samples)),
        }
        losses: dict[str, list[float]] = defaultdict(list)
        for name, (load, batches) in rivals.items():
            seconds[name].append(seconds_of(partial(_train, load, batches, losses[name])))
        differences.append(np.abs(np.divide(losses["auto"], losses["fixed"]) - 1).max())
    ours, where = np.array(seconds.pop("auto")[1:]), f"{world_size()} ranks"
    for name, rounds in seconds.items():
        yield figure(f"{where}: speed over {name}", rounds[1:] / ours)
    yield figure(f"{where}: largest relative difference from fixed's loss", differences)


def _train(load: Workload, batches: WeightedBatches, losses: list[float]) -> None:
    engine = load.engine
    for batch, weight in batches:
        inputs = {k: v.to(engine.device) if torch.is_tensor(v) else v for k, v in batch.items()}
        loss = language_loss(engine, inputs) * weight
        engine.backward(loss)
        engine.step()
        losses.append(float(sum_over_ranks(float(loss.detach()), engine.device)))


def _attached(load: Workload, samples: list[Sample], layout: str) -> WeightedBatches:
    lengths = [len(sample.input_ids) for sample in samples]
    steps = len(samples) // load.stage.config.train.batch_size
    scheduler = load.attach(
        steps, dataset=samples, policy="shuffle", layout=layout, lengths=lengths
    )
    return ((batch, scheduler.loss_weight) for batch in scheduler)


def _grouped_by_length(load: Workload, samples: list[Sample]) -> WeightedBatches:
    from transformers.trainer_pt_utils import LengthGroupedSampler

    lengths, generator = [len(s.input_ids) for s in samples], torch.Generator().manual_seed(0)
    order = list(LengthGroupedSampler(_PER_RANK, lengths=lengths, generator=generator))
    batches = np.reshape(order, (-1, world_size(), _PER_RANK))[:, rank()]
    return ((load.job.collate([samples[n] for n in ids]), 1.0) for ids in batches)


def planning_time(corpus: Corpus, quick: bool, shares_prefixes: bool = False) -> Figure:
    layout = Layout("unpadded", _WIDTH_OF_7B, shares_prefixes=shares_prefixes)
    ranks, rounds, sizes = 512, 3 if quick else 21, sizes_of(corpus, signed=shares_prefixes)

    def lay_out(ids: np.ndarray) -> None:
        layout.arrange(sizes(rows_of(corpus, ids)[0]), ranks, _PER_RANK)

    draws = (draw(corpus, ranks * _PER_RANK, seed) for seed in range(rounds))
    title = f"milliseconds to lay out {ranks * _PER_RANK:,} samples on {ranks} ranks"
    return figure(title, [1e3 * seconds_of(partial(lay_out, ids)) for ids in draws])
