"""Settings of a job that work, but likely not as they were meant to."""

from collections.abc import Iterator

from d3ds.data.samples.conversations import ChatDataset
from d3ds.job.job import Job
from d3ds.job.stages import Stage

_MANY_EPOCHS = 4


def warnings_of(job: Job) -> list[str]:
    found = job.cuts()
    for stage in job.listed:
        found += [*_overdrawn(stage), *_idle_ramp(stage), *_idle_pool(stage)]
        found += _doubtful_context_ramp(job, stage)
    if job.config.train.optimizer == "muon" and job.config.train.clip and job.zero_stage:
        found.append(
            "train.clip: ZeRO clips Muon's orthogonalised update and not the gradient, "
            "which can shrink every step many times over. Set it to 0."
        )
    return found


def _overdrawn(stage: Stage) -> Iterator[str]:
    for source, drawn in zip(stage.order.sources, stage.draws().tolist(), strict=True):
        if source.is_drawn and drawn > _MANY_EPOCHS * source.drawable > 0:
            where = f" in stage '{stage.name}'" if stage.name else ""
            times = drawn / source.drawable
            yield f"the source '{source.name}' will be drawn {times:.1f} times over{where}"


def _idle_ramp(stage: Stage) -> Iterator[str]:
    train, (full_from, _) = stage.config.train, stage.order.segments.batch_sizes[-1]
    key = f"{stage.where}train.batch_ramp"
    if train.batch_ramp is not None and not full_from:
        is_late = train.batch_ramp.start >= train.batch_size
        why = "its start is not below train.batch_size" if is_late else "it is shorter than a step"
        yield f"{key} has no effect: {why}"
    elif full_from >= stage.steps:
        yield (
            f"{key} takes {full_from:,} steps and training has {stage.steps:,}, so no batch "
            f"will have the full {train.batch_size:,} sequences"
        )


def _doubtful_context_ramp(job: Job, stage: Stage) -> Iterator[str]:
    ramp, (full_from, _) = stage.config.train.context_ramp, stage.order.segments.pieces[-1]
    key, model = f"{stage.where}train.context_ramp", job.config.model
    if ramp is None:
        return
    if any(isinstance(part, ChatDataset) for part in stage.corpus.parts):
        yield f"{key} has no effect: the stage has conversations, which are never cut"
    elif not full_from:
        shortest = ramp.shortest(stage.config.data.seq_len)
        yield f"{key} has no effect: data.seq_len does not halve into rows of {shortest} or more"
    elif full_from >= stage.steps:
        yield (
            f"{key} takes {full_from:,} steps and training has {stage.steps:,}, so no step will "
            "have the full context"
        )
    elif model.name or model.checkpoint or stage.name != job.listed[0].name:
        yield f"{key} is for fresh weights. It harms trained ones, so leave it out"


def _idle_pool(stage: Stage) -> Iterator[str]:
    """A pool chooses among a source's untrained samples, so a window needs more than it takes."""
    pool, steps = stage.schedule.pool, min(stage.schedule.window, stage.steps)
    if pool == 1:
        return
    slots = stage.order.expected_draws(stage.steps - steps, stage.steps).tolist()
    sizes = (source.drawable for source in stage.order.sources)
    offered = sum(max(min(pool * n, size), n) for n, size in zip(slots, sizes, strict=True))
    if (choice := offered / sum(slots)) < pool - 0.05:
        yield (
            f"{stage.where}schedule.pool: {pool} is too large for the corpus. A window of "
            f"{steps:,} steps has {choice:.1f} samples to choose from for each that it trains, and "
            "fewer as an epoch goes on. Lower schedule.pool or schedule.window"
        )
