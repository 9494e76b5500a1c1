"""`d3ds train` against other loops: real tokens a second, and peak memory.

The real loop runs, with its planning, metrics and records, and is ended before its checkpoint.
"""

import gc
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from deepspeed.accelerator import get_accelerator

from d3ds.backends.ranks import from_all_ranks, on_all_ranks, on_rank_zero, world_size
from d3ds.bench.figures import Figure, Options, figure, peak_bytes
from d3ds.bench.rivals import Passing, plain_loop, sft_trainer
from d3ds.bench.workload import PRETRAINED, config_of, llama, write_chats
from d3ds.errors import D3dsError
from d3ds.job.job import Job
from d3ds.job.stages import Stage
from d3ds.loading.batches import MicroBatch
from d3ds.loading.head import FEWEST_TOKENS
from d3ds.train.loop import train
from d3ds.train.objectives import Objective
from d3ds.train.stopping import StopRequest

Loop = Callable[[Job, int, Path, Passing], None]
_OURS = "d3ds"


def pretraining(options: Options) -> Iterator[Figure]:
    built_in = _built_in(options)
    built_in["train"] = {"batch_size": 2 * world_size(), "micro_batch_size": 1}
    return _race(options, built_in, {"a plain loop": plain_loop}, has_even_samples=True)


def sft(options: Options) -> Iterator[Figure]:
    if find_spec("trl") is None:
        raise D3dsError("bench sft races TRL. Run: pip install trl")
    rivals = {
        "TRL": partial(sft_trainer, lends_head=False),
        "TRL with d3ds's head": partial(sft_trainer, lends_head=True),
    }
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        built_in = _built_in(options)
        built_in["data"]["train"] = on_rank_zero(partial(write_chats, Path(scratch)))
        tokens = built_in["data"]["seq_len"]
        samples = max(tokens // 128, 2) * world_size()
        built_in["train"] = {"batch_size": samples, "micro_batch_tokens": tokens}
        yield from _race(options, built_in, rivals, has_even_samples=False)


def _built_in(options: Options) -> dict[str, Any]:
    data: dict[str, Any]
    if options.quick:
        model, data = llama(16, 1, 16), {"seq_len": 128}
        model["settings"]["vocab_size"] = FEWEST_TOKENS
    else:
        width, layers, length = (1024, 16, 4096) if _on_gpu() else (192, 6, 1024)
        model = llama(width, layers, 8 * width // 3 // 64 * 64)
        model["settings"] |= {"num_attention_heads": width // 64, "tie_word_embeddings": True}
        data = {"seq_len": length, "tokenizer": PRETRAINED["name"]}
    return {"model": model, "data": data, "deepspeed": "zero1", "schedule": {"policy": "balance"}}


def _race(
    options: Options, built_in: dict[str, Any], rivals: Mapping[str, Loop], has_even_samples: bool
) -> Iterator[Figure]:
    """Each loop starts afresh in each round. The timed steps are one window, with its planning."""
    rounds = 1 if options.quick else 3 if _on_gpu() or len(rivals) == 1 else 2
    warm, timed = (4, 16) if _on_gpu() and not options.quick else (1, 3)
    steps = warm + timed + 1
    lengths = f"train.steps={steps}", f"train.checkpoint_every={steps}", f"schedule.window={timed}"
    config = config_of(options, built_in, *lengths, "data.valid=[]")
    job = on_all_ranks(lambda: Job(config, world_size()))
    if config.stages or job.has_even_samples != has_even_samples:
        kind = "plain text" if has_even_samples else "conversations"
        raise D3dsError(f"this race needs {kind} in data.train, and a config without stages")
    if job.config.train.precision == "fp16":
        raise D3dsError("train.precision: the rivals run in bf16 or fp32; choose one of those")
    loops, speeds, peaks = {_OURS: _d3ds_train, **rivals}, defaultdict(list), {}
    for seed in range(rounds):
        for name, loop in loops.items():
            speeds[name].append(_run(loop, job, seed, warm, timed))
    for name, loop in loops.items():  # apart, since measuring the host's memory slows it
        gc.collect()
        with peak_bytes(_on_gpu()) as peak:
            _run(loop, job, 0, 1, 1)
            peaks[name] = max(from_all_ranks(peak()))
    sizes = f"{job.skeleton.num_parameters():,} parameters, {world_size()} ranks"
    yield figure(f"{sizes}: d3ds's real tokens a second", speeds[_OURS])
    yield figure("d3ds's peak memory on a rank, in MB", peaks[_OURS] / 1e6)
    for name in rivals:
        yield figure(f"speed over {name}", np.divide(speeds[_OURS], speeds[name]))
        yield figure(f"peak memory over {name}", peaks[_OURS] / max(peaks[name], 1))


class _Finished(Exception):
    """Ends a loop after its last timed step."""


def _run(loop: Loop, job: Job, seed: int, warm: int, timed: int) -> float:
    """Return the real tokens a second of all ranks, in `timed` steps after `warm` ones."""
    times: dict[int, float] = {}
    counts: list[int] = []

    def passing(step: int, tokens: int) -> None:
        if step in (warm, warm + timed) and step not in times:
            get_accelerator().synchronize()
            from_all_ranks(None)
            times[step] = time.perf_counter()
        if step == warm + timed:
            raise _Finished
        if step >= warm:
            counts.append(tokens)

    gc.collect()  # the last loop's model is held in reference cycles
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        with suppress(_Finished):
            loop(job, seed, Path(from_all_ranks(scratch)[0], "run"), passing)
        seconds = max(from_all_ranks(times[warm + timed] - times[warm]))
    return sum(from_all_ranks(sum(counts))) / seconds


def _d3ds_train(job: Job, seed: int, folder: Path, passing: Passing) -> None:
    class Timed(Objective):
        def loss(
            self, engine: Any, stage: Stage, step: int, parts: Sequence[MicroBatch], index: int
        ) -> tuple[torch.Tensor, torch.Tensor]:
            rows, copies = parts[index].rows, stage.config.train.context_parallel
            assert rows is not None
            passing(step - 1, int(stage.corpus.lengths(rows)[:, 0].sum()) // copies)
            return super().loss(engine, stage, step, parts, index)

    settings = job.config.train.model_copy(update={"seed": seed})
    train(
        job.config.model_copy(update={"output": folder, "train": settings}), StopRequest(), Timed()
    )


def _on_gpu() -> bool:
    return bool(get_accelerator().device_name() != "cpu")
