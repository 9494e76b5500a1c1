"""What laying out a step by cost saves: timed on real ranks, and counted for many.

Every rival runs the same samples through the same loop, so only the micro-batches differ.
"""

import json
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

import d3ds
from d3ds.backends.choose import backend_for
from d3ds.backends.ranks import on_rank_zero, rank, sum_over_ranks, world_size
from d3ds.bench.figures import Figure, Options, figure, seconds_of
from d3ds.bench.workload import Workload, llama, workload
from d3ds.console import log
from d3ds.data.samples.sample import Sample, count_targets
from d3ds.loading.layout import Layout
from d3ds.loading.unpadded import SAMPLE_LENGTHS, prepare_model, unpad
from d3ds.model.loss import language_loss
from d3ds.order.shuffle import Shuffle

_PER_RANK = 8
_SAMPLES = 50 * _PER_RANK  # what group_by_length sorts at a time
_WIDTH_OF_7B = 4096
Weighted = Iterable[tuple[Any, float]]


def run(options: Options) -> list[Figure]:
    with _conversations() as made_up, ExitStack() as stack:
        built_in = {
            "model": llama(16, 1, 16) if options.quick else llama(128, 1, 344),
            "data": {"train": made_up, "seq_len": 128 if options.quick else 2048},
            "train": {"batch_size": _PER_RANK * world_size(), "micro_batch_size": _PER_RANK},
        }
        # The first two must train alike. The third has transformers' own attention.
        fixed, auto, other = (stack.enter_context(workload(options, built_in)) for _ in range(3))
        return _timed(fixed, auto, other, options) + _counted(auto, options)


def _timed(fixed: Workload, auto: Workload, other: Workload, options: Options) -> list[Figure]:
    corpus, batch_size = auto.stage.corpus, auto.stage.config.train.batch_size
    count = batch_size * max((0 if options.quick else _SAMPLES) // batch_size, 2)
    seconds, differences = defaultdict(list), []
    for round_ in range(2 if options.quick else 4):  # the first, short one compiles
        ids = Shuffle(len(corpus), count if round_ else batch_size, round_).batches(0, 1)[0]
        samples = [corpus[index] for index in ids.tolist()]
        rivals = {
            "fixed": (fixed, _attached(fixed, samples, "fixed")),
            "auto": (auto, _attached(auto, samples, "auto")),
            "Trainer's group_by_length": (other, _grouped_by_length(other, samples)),
        }
        if find_spec("trl"):
            rivals["TRL's packing"] = (other, _packed(other, samples, splits_attention=False))
        losses: dict[str, list[float]] = defaultdict(list)
        for name, (load, batches) in rivals.items():
            seconds[name].append(seconds_of(partial(_train, load, batches, losses[name])))
            log.info("round %d, %s: %.1f s", round_, name, seconds[name][-1])
        differences.append(np.abs(np.divide(losses["auto"], losses["fixed"]) - 1).max())
    if find_spec("trl"):  # last, since this changes the model's attention
        prepare_model(backend_for(other.engine))
        seconds["TRL's packing with auto's attention"] = [
            seconds_of(partial(_train, other, _packed(other, samples, splits_attention=True), []))
        ]
    ours, where = np.array(seconds.pop("auto")[1:]), f"{world_size()} ranks"
    return [
        *(
            figure(f"{where}: speed over {name}", own[-len(ours) :] / ours[-len(own) :])
            for name, own in seconds.items()
        ),
        figure(f"{where}: largest relative difference from fixed's loss", differences),
    ]


def _train(load: Workload, batches: Weighted, losses: list[float]) -> None:
    for batch, weight in batches:
        on_device = {
            k: v.to(load.engine.device) if torch.is_tensor(v) else v for k, v in batch.items()
        }
        loss = language_loss(load.engine, on_device) * weight
        load.engine.backward(loss)
        load.engine.step()
        losses.append(float(sum_over_ranks(float(loss.detach()), load.engine.device)))


def _attached(load: Workload, samples: list[Sample], layout: Any) -> Weighted:
    keywords = {"collate_fn": load.job.collate, "count_fn": count_targets, "policy": "shuffle"}
    lengths = [len(sample.input_ids) for sample in samples]
    scheduler = d3ds.attach(load.engine, samples, layout=layout, lengths=lengths, **keywords)  # type: ignore[arg-type]
    return ((batch, scheduler.loss_weight) for batch in scheduler)


def _grouped_by_length(load: Workload, samples: list[Sample]) -> Weighted:
    from transformers.trainer_pt_utils import LengthGroupedSampler

    lengths, generator = [len(each.input_ids) for each in samples], torch.Generator().manual_seed(0)
    order = list(LengthGroupedSampler(_PER_RANK, lengths=lengths, generator=generator))
    batches = np.reshape(order, (-1, world_size(), _PER_RANK))[:, rank()]
    return ((load.job.collate([samples[n] for n in ids]), 1.0) for ids in batches)


def _packed(load: Workload, samples: list[Sample], splits_attention: bool) -> Weighted:
    """One pack for each rank. The few that do not fill a step are left out, in its favour."""
    import datasets
    from trl.data_utils import pack_dataset

    datasets.disable_progress_bars()
    columns = {key: [getattr(each, key) for each in samples] for key in ("input_ids", "labels")}
    packs = pack_dataset(datasets.Dataset.from_dict(columns), load.stage.config.data.seq_len)
    batches = []
    for index in range(rank(), len(packs) - len(packs) % world_size(), world_size()):
        pack = packs[index]
        positions = np.concatenate([np.arange(length) for length in pack["seq_lengths"]])
        sample = Sample(np.array(pack["input_ids"]), np.array(pack["labels"]), positions)
        batch = load.job.collate([sample])
        if splits_attention:
            batch = unpad(batch, [len(positions)], flash_attention=False)
            del batch[SAMPLE_LENGTHS]
        batches.append((batch, 1.0))
    return batches


def _counted(load: Workload, options: Options) -> list[Figure]:
    """At a 7B model's width. The least is an even share, or else the dearest sample's cost."""
    corpus, figures = load.stage.corpus, []
    unpadded, fixed = (Layout(mode, _WIDTH_OF_7B) for mode in ("unpadded", "fixed"))
    for ranks in (8, 64):
        totals: dict[str, float] = defaultdict(float)
        for ids in Shuffle(len(corpus), ranks * _PER_RANK, 0).batches(
            0, 3 if options.quick else 200
        ):
            sizes = corpus.lengths(ids)
            costs = unpadded.costs(*sizes.T)
            totals["least"] += max(costs.sum(), ranks * costs.max())
            for name, layout in {"auto": unpadded, "fixed": fixed}.items():
                passes = layout.arrange(sizes, ranks, _PER_RANK)
                totals[name] += layout.work(sizes, passes).cost_of_slowest
        for name in ("auto", "fixed"):
            title = f"{ranks} ranks, counted: {name}'s padding and waiting over the least"
            figures.append(figure(title, totals[name] / totals["least"]))
    for ranks in (512, 64, 8):
        milliseconds = [
            1e3 * seconds_of(lambda: unpadded.arrange(corpus.lengths(ids), ranks, _PER_RANK))  # noqa: B023
            for ids in Shuffle(len(corpus), 4096, 0).batches(0, 21)
        ]
        title = f"milliseconds to lay out 4,096 samples on {ranks} ranks"
        figures.append(figure(title, milliseconds))
    return figures


@contextmanager
def _conversations() -> Iterator[str]:
    """A file of made-up questions and answers, whose lengths are skewed as real ones are."""
    generator = np.random.default_rng(0)
    lengths = generator.lognormal([3, 5], 0.7, (2000, 2)).astype(int) + 1
    lines = (json.dumps({"question": "q" * q, "answer": "a" * a}) + "\n" for q, a in lengths)
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        path = on_rank_zero(lambda: Path(scratch, "made_up.jsonl"))
        on_rank_zero(lambda: path.write_text("".join(lines)))
        yield str(path)
