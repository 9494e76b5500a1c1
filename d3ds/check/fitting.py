"""The defaults that depend on a GPU's memory: what to recompute, and the size of a pass."""

import math
from typing import NamedTuple

from d3ds.check.memory import Estimator
from d3ds.config.train import Checkpointing
from d3ds.job.job import Job
from d3ds.job.layout import Pass, largest_pass, layout_name
from d3ds.job.stages import Stage

FITTED_SHARE = 0.85
"""Of a GPU's memory. The rest is for the driver, NCCL, gaps, and the estimate's error."""
CHECKPOINTINGS: tuple[Checkpointing, ...] = (False, "selective", True)
# Tokens in a rank's pass. Fewer leave a GPU so idle that recomputing is cheaper; more gain nothing.
_FEW_TOKENS, _ENOUGH_TOKENS = 4096, 16_384
_ENOUGH_ROWS = 8
_VERDICTS = ("fits", "fits if half is recomputed", "fits if all is recomputed", "does not fit")
_NODE = 8  # GPUs, as most clusters have


class Fit(NamedTuple):
    checkpointing: Checkpointing
    sizes: dict[str, dict[str, int]]
    """Keys of `train`, for each stage that leaves them out."""
    fits: bool

    def describe(self) -> str:
        chosen = [f"model.activation_checkpointing = {str(self.checkpointing).lower()}"]
        for stage, sizes in self.sizes.items():
            where = f" in stage {stage}" if stage else ""
            chosen += [f"train.{key} = {value}{where}" for key, value in sizes.items()]
        return ", ".join(chosen)


def choose(estimator: Estimator, gpu_bytes: float) -> Fit:
    """Recompute as little as a pass of a few thousand tokens allows, and then enlarge the pass."""
    job = estimator.job
    unsized = [stage for stage in job.listed if job.leaves_passes_open(stage)]

    def fits(stage: Stage, shape: Pass, checkpointing: Checkpointing) -> bool:
        return estimator.memory(stage, shape, checkpointing).peak <= FITTED_SHARE * gpu_bytes

    least = [(stage, _passes(job, stage, _FEW_TOKENS, 1)[0]) for stage in unsized]
    least += [(s, largest_pass(job, s)) for s in job.listed if not job.leaves_passes_open(s)]
    options = _checkpointings(job)
    chosen = next((c for c in options if all(fits(*each, c) for each in least)), options[-1])
    sizes = {}
    for stage in unsized:
        shapes = _passes(job, stage, _ENOUGH_TOKENS, _ENOUGH_ROWS)
        shape = next((shape for shape in shapes if fits(stage, shape, chosen)), shapes[-1])
        sizes[stage.name] = {"micro_batch_size": shape.rows}
        # Short samples can share the room of one long one, if passes are bounded by tokens.
        if shape != shapes[0] and layout_name(job, stage.config.train) != "fixed":
            sizes[stage.name]["micro_batch_tokens"] = shape.rows * shape.length
    return Fit(chosen, sizes, all(fits(*each, chosen) for each in least))


def advise_zero(estimator: Estimator, gpu_bytes: float) -> str:
    """Name the sharding with the least traffic, of those that recompute the least."""
    ranks = estimator.job.ranks
    layouts = {f"zero{stage}": {"stage": stage} for stage in (1, 2)}  # the least traffic first
    if ranks > _NODE and ranks % _NODE == 0:
        hpz = {"stage": 3, "zero_hpz_partition_size": _NODE}
        layouts[f"zero3 with hpZ (zero_hpz_partition_size: {_NODE})"] = hpz
    layouts["zero3"] = {"stage": 3}
    fits = {name: choose(estimator.under(zero), gpu_bytes) for name, zero in layouts.items()}
    costs = {n: CHECKPOINTINGS.index(f.checkpointing) if f.fits else 3 for n, f in fits.items()}
    best = min(costs, key=costs.__getitem__)
    if not fits[best].fits:
        return "no ZeRO stage leaves room to spare"
    verdicts = "; ".join(f"{name} {_VERDICTS[cost]}" for name, cost in costs.items())
    return f"use {best}, which recomputes the least and then sends the least: {verdicts}"


def _checkpointings(job: Job) -> tuple[Checkpointing, ...]:
    if (given := job.recorded.model.activation_checkpointing) != "auto":
        return (given,)
    return CHECKPOINTINGS if job.skeleton.supports_gradient_checkpointing else (False,)


def _passes(job: Job, stage: Stage, tokens: int, rows: int) -> list[Pass]:
    """List the passes that divide a rank's share, from `tokens` or `rows` down to one row."""
    train, length = stage.config.train, stage.config.data.seq_len
    share = train.batch_size // job.data_ranks
    most = max(math.ceil(tokens * train.context_parallel / length), rows)
    return [Pass(n, length, n < share) for n in range(min(most, share), 0, -1) if share % n == 0]
