"""A rank's peak memory: what D3's probes add to it, and how well `d3ds check` estimates it."""

import gc
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from deepspeed.accelerator import get_accelerator

from d3ds.backends.ranks import from_all_ranks, world_size
from d3ds.bench.figures import Figure, Options, figure, peak_bytes
from d3ds.bench.steps import d3_schedules
from d3ds.bench.workload import llama, workload
from d3ds.check.memory import estimate_memory
from d3ds.train.engine import choose_precision

_NARROW = ("model.settings.hidden_size=128", "model.settings.intermediate_size=344")
_LONG = (*_NARROW, "data.seq_len=2048")
_D3 = ("schedule.policy=d3", "schedule.estimator=hutchinson")
# Each case is a ZeRO stage and overrides. In the last four, activations outweigh the model.
_CASES: dict[str, tuple[int, *tuple[str, ...]]] = {
    **{f"ZeRO-{n}, {p}": (n, f"train.precision={p}") for p in ("fp32", "bf16") for n in range(4)},
    "ZeRO-3, d3 with hutchinson": (3, *_D3),
    "ZeRO-2, long samples": (2, *_LONG),
    "ZeRO-2, recomputed": (2, *_LONG, "model.activation_checkpointing=true"),
    "ZeRO-2, half recomputed": (2, *_LONG, "model.activation_checkpointing=selective"),
    "ZeRO-2, many logits": (2, *_NARROW, "model.settings.vocab_size=16384", "data.seq_len=512"),
}


def memory(options: Options) -> Iterator[Figure]:
    config = {
        "model": llama(16, 1, 16) if options.quick else llama(512, 8, 1376),
        "data": {"seq_len": 16},
        "train": {"batch_size": 4, "micro_batch_size": 1},
        "schedule": {"window": 2},
    }
    peaks = {}
    with workload(options, config) as load:
        load.train(2, policy="d3")
        for name, keywords in d3_schedules(options).items():
            gc.collect()
            with peak_bytes(load.engine.device.type == "cuda") as peak:
                load.train(load.stage.schedule.window, **keywords)
                peaks[name] = max(from_all_ranks(peak()))
    plain, shard = peaks.pop("plain"), 4 * load.parameters / world_size()
    where = f"{world_size()} rank(s), fp32 shards of {shard / 1e6:.0f} MB"
    yield figure(f"{where}: plain training's peak above rest, in shards", plain / shard)
    for name, size in peaks.items():
        yield figure(f"{where}: {name}'s peak above that, in shards", (size - plain) / shard)


def sizing(options: Options) -> Iterator[Figure]:
    """Compare the estimate with the peak in each built-in case, or only for `--config`."""
    config: dict[str, Any] = {
        "model": llama(512, 2 if options.quick else 4, 1376),
        "data": {"seq_len": 16},
        "train": {"batch_size": 2 * world_size(), "micro_batch_size": 1},
        "schedule": {"policy": "shuffle", "window": 2},
    }
    # The first run loads libraries, whose memory must not count.
    _compare("", Options(), config | {"model": llama(16, 1, 16)}, *(() if options.quick else _D3))
    if options.config is not None:
        yield _compare(options.config, options, config)
        return
    # A large model on a GPU has a fused Adam, and buckets that are small beside the model.
    adam = {"type": "AdamW", "params": {"fused": True}}
    buckets = dict.fromkeys(("reduce_bucket_size", "stage3_prefetch_bucket_size"), 1_000_000)
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "deepspeed.json")
        for name, (stage, *overrides) in list(_CASES.items())[: 1 if options.quick else None]:
            zero = {"stage": stage, **buckets, "stage3_max_reuse_distance": 4_000_000}
            file.write_text(json.dumps({"zero_optimization": zero, "optimizer": adam}))
            yield _compare(name, options, config | {"deepspeed": str(file)}, *overrides)


def _compare(name: str, options: Options, config: dict[str, Any], *overrides: str) -> Figure:
    """The peak is taken from before the model is built, through a window after the first step."""
    gc.collect()  # the last engine is held in reference cycles
    on_gpu = get_accelerator().device_name() == "cuda"
    with peak_bytes(on_gpu) as peak, workload(options, config, *overrides) as load:
        steps = 4 if load.stage.schedule.measurements else 2
        load.train(steps, policy=load.stage.config.schedule.policy, window=2)
        measured = max(from_all_ranks(peak()))
    precision = choose_precision(load.job.config.train.precision)
    estimate = estimate_memory(load.job, load.job.listed[0], precision, on_gpu).peak
    where = f"{world_size()} {'GPU' if on_gpu else 'CPU'} ranks, {name}"
    title = f"{where}: the estimate over the peak of {measured / 1e6:,.0f} MB"
    return figure(title, estimate / measured)
