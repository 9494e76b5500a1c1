"""The memory that `d3ds check` estimates for a rank, against the peak that training reaches."""

import gc
import json
import tempfile
from pathlib import Path
from typing import Any

from deepspeed.accelerator import get_accelerator

from d3ds.backends.ranks import from_all_ranks, world_size
from d3ds.bench.figures import Figure, Options, figure, peak_bytes
from d3ds.bench.workload import llama, workload
from d3ds.check.memory import estimate_memory
from d3ds.train.engine import choose_precision

_NARROW = ("model.settings.hidden_size=128", "model.settings.intermediate_size=344")
_LONG = (*_NARROW, "data.seq_len=2048")
_D3 = ("schedule.policy=d3", "schedule.estimator=hutchinson")
_CASES: dict[str, tuple[int, *tuple[str, ...]]] = {
    **{
        f"ZeRO-{stage}, {precision}": (stage, f"train.precision={precision}")
        for precision in ("fp32", "bf16")
        for stage in range(4)
    },
    "ZeRO-3, d3 with hutchinson": (3, *_D3),
    "ZeRO-2, long samples": (2, *_LONG),
    "ZeRO-2, recomputed": (2, *_LONG, "model.activation_checkpointing=true"),
    "ZeRO-2, many logits": (2, *_NARROW, "model.settings.vocab_size=16384", "data.seq_len=512"),
}
"""Each one's ZeRO stage and overrides. In the last three, a pass outweighs the model."""


def run(options: Options) -> list[Figure]:
    """With a config of the user's, that alone."""
    built_in: dict[str, Any] = {
        "model": llama(512, 2 if options.quick else 4, 1376),
        "data": {"seq_len": 16},
        "train": {"batch_size": 2 * world_size(), "micro_batch_size": 1},
        "schedule": {"policy": "shuffle", "window": 2},
    }
    cases = list(_CASES.items())[: 1 if options.quick else None]
    # The first run loads libraries, whose memory is not a run's.
    tiny = built_in | {"model": llama(16, 1, 16)}
    _compared("", Options(), tiny, *(() if options.quick else _D3))
    if options.config is not None:
        return [_compared(options.config, options, built_in)]
    figures = []
    with tempfile.TemporaryDirectory() as scratch:
        settings = Path(scratch, "deepspeed.json")
        for name, (stage, *overrides) in cases:
            settings.write_text(json.dumps(_as_on_a_gpu(stage)))
            own = built_in | {"deepspeed": str(settings)}
            figures.append(_compared(name, options, own, *overrides))
    return figures


def _as_on_a_gpu(stage: int) -> dict[str, Any]:
    """As for a large model there: a fused Adam, and buckets that are small beside the model."""
    buckets = dict.fromkeys(("reduce_bucket_size", "stage3_prefetch_bucket_size"), 1_000_000)
    zero = {"stage": stage, **buckets, "stage3_max_reuse_distance": 4_000_000}
    return {"zero_optimization": zero, "optimizer": {"type": "AdamW", "params": {"fused": True}}}


def _compared(name: str, options: Options, built_in: dict[str, Any], *overrides: str) -> Figure:
    """From before the model is built to the end of a window that follows the first step."""
    gc.collect()  # the last engine is held in reference cycles
    on_gpu = get_accelerator().device_name() == "cuda"
    with peak_bytes(on_gpu) as peak, workload(options, built_in, *overrides) as load:
        is_probed = bool(load.stage.schedule.measurements)
        load.train(4 if is_probed else 2, policy=load.stage.config.schedule.policy, window=2)
        measured = max(from_all_ranks(peak()))
    precision = choose_precision(load.job.config.train.precision)
    memory = estimate_memory(load.job, load.stage, precision, on_gpu)
    where = f"{world_size()} {'GPU' if on_gpu else 'CPU'} ranks, {name}"
    title = f"{where}: the estimate over the peak of {measured / 1e6:,.0f} MB"
    return figure(title, memory.peak / measured)
