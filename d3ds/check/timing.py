"""How long a run would take, if its GPUs reached a usual share of their peak."""

from d3ds.job.job import Job
from d3ds.job.layout import predicted_layout, predicted_work
from d3ds.job.stages import Stage
from d3ds.model.build import RECOMPUTES_EVERY
from d3ds.model.flops import Flops
from d3ds.watch.steering import PROBE_SHARE

_SHARE_OF_PEAK = 0.35
_SAMPLES = 4096  # from which documents' lengths are taken, over all stages
_UNITS = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}


def describe_time(job: Job, peak: float | None) -> str:
    """`peak` is one GPU's operations a second."""
    if not peak:
        return "not estimated, as the GPUs' peak in this precision is unknown; give --gpu-tflops"
    flops, every = Flops.of(job.skeleton), job.config.model.activation_checkpointing
    count = max(_SAMPLES // len(job.listed), 16)
    total = sum(relative_cost(job, s) * _flops_of(job, s, flops, count) for s in job.listed)
    recomputed = 1 / (3 * RECOMPUTES_EVERY[every]) if every in RECOMPUTES_EVERY else 0
    seconds = total * (1 + recomputed) / (job.ranks * _SHARE_OF_PEAK * peak)
    unit = next((name for name, size in _UNITS.items() if seconds >= 2 * size), "seconds")
    rate = sum(stage.tokens() for stage in job.listed) / seconds / job.ranks
    return (
        f"about {seconds / _UNITS[unit]:,.1f} {unit} for the whole run, with probes and "
        f"recomputation, if each GPU reaches {_SHARE_OF_PEAK:.0%} of its peak of "
        f"{peak / 1e12:,g} TFLOPS (--gpu-tflops); that is {rate:,.0f} tokens a second for each"
    )


def relative_cost(job: Job, stage: Stage) -> float:
    """Return the model passes of a stage with its probes, over those of plain training."""
    schedule, size = stage.schedule, stage.config.train.batch_size
    passes = schedule.passes(size, job.data_ranks, min(schedule.window, stage.steps))
    steering = PROBE_SHARE if stage.order.steering is not None else 0
    return 1 + schedule.measured_share(size) * passes + steering


def _flops_of(job: Job, stage: Stage, flops: Flops, count: int) -> float:
    """Every computed token counts as trained. A context ramp's pieces shorten attention."""
    ids = stage.order.typical_ids(count, stage.steps - 1)
    tokens, pairs = stage.corpus.lengths(ids).sum(axis=0, dtype=float)
    total = samples = 0.0
    for segment, steps in stage.order.segments.between(0, stage.steps):
        seen = min(pairs / tokens, stage.config.data.seq_len / segment.pieces)
        total += steps * segment.batch_size * flops.total(1, 1, seen)
        samples += steps * segment.batch_size
    layout, _ = predicted_layout(job, stage)
    ratios = predicted_work(job, stage, layout).ratios() if layout.shares_prefixes else {}
    return ratios.get("computed", 1) * stage.tokens() * total / samples
