"""`train.batch_ramp`: the sizes that it stands for, and a stage cut into stretches of one size.

The loop attaches anew for each stretch. All of them draw from the stage's one order.
"""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import TYPE_CHECKING

from d3ds.config.train import TrainConfig
from d3ds.errors import D3dsError
from d3ds.order.ramp import BatchSizes, OneSize
from d3ds.order.steered import Steered
from d3ds.run.terms import Terms

if TYPE_CHECKING:
    from d3ds.job.stages import Stage

_MOST_SIZES = 1000


def ramp_of(train: TrainConfig, sample_tokens: Fraction) -> list[tuple[int, int]]:
    """As an order's `Ramp`. Each size gets an equal share of the ramp's steps, or of its tokens."""
    settings = train.batch_ramp
    if settings is None:
        return []
    sizes = range(settings.start, train.batch_size, settings.increment or settings.start)
    if len(sizes) > _MOST_SIZES:
        raise D3dsError(
            f"train.batch_ramp: {len(sizes):,} sizes are more than the limit of {_MOST_SIZES:,}. "
            "Raise its increment."
        )
    ramp, end, spent = [], 0, Fraction(0)
    for number, size in enumerate(sizes, 1):
        due = Fraction((settings.steps or settings.tokens or 0) * number, len(sizes))
        per_step = 1 if settings.steps else size * sample_tokens
        if (steps := round((due - spent) / per_step)) > 0:
            end, spent = end + steps, spent + steps * per_step
            ramp.append((end, size))
    return ramp


def listed_sizes(history: Sequence[Terms]) -> list[tuple[int, int]]:
    """Each batch size after the step at which it begins, with an entry for each amendment."""
    listed = []
    for number, terms in enumerate(history, 1):
        stop = history[number].first_step if number < len(history) else float("inf")
        changes = (end for end, _ in terms.ramp if terms.first_step < end < stop)
        sizes = BatchSizes(terms.batch_size, terms.ramp)
        listed += [(step, sizes.at(step)) for step in (terms.first_step, *changes)]
    return listed


def by_batch_size(stage: "Stage", start: int, stop: int, ranks: int) -> list[tuple["Stage", int]]:
    """The stage for each batch size of these steps, with the step at which that size ends."""
    terms, train = stage.history[-1], stage.config.train
    sizes, found = BatchSizes(terms.batch_size, terms.ramp), []
    for steps in sizes.stretches(start, stop):
        size = sizes.at(steps.start)
        if size % ranks:
            where = f"stage '{stage.name}': " if stage.name else ""
            raise D3dsError(
                f"{where}the batch of step {steps.start + 1} has {size} sequences, which do not "
                f"divide by {ranks} ranks. Use other ranks, or make the start and the increment "
                "of train.batch_ramp multiples of them."
            )
        micro = max(
            n for n in range(1, (train.micro_batch_size or 1) + 1) if size % (n * ranks) == 0
        )
        resized = train.model_copy(update={"batch_size": size, "micro_batch_size": micro})
        order = stage.order
        if stage.drawing.ramp and not isinstance(order, Steered):  # which cuts its own windows
            order = OneSize(order, stage.drawing.sizes, steps.start, stage.steps)
        config = stage.config.model_copy(update={"train": resized})
        found.append((replace(stage, config=config, order=order), steps.stop))
    return found


def ramp_warning(stage: "Stage") -> str | None:
    train, ramp = stage.config.train, stage.history[-1].ramp
    key = f"stage '{stage.name}': train.batch_ramp" if stage.name else "train.batch_ramp"
    if train.batch_ramp is not None and not ramp:
        is_late = train.batch_ramp.start >= train.batch_size
        reason = (
            "its start is not below train.batch_size" if is_late else "it is shorter than a step"
        )
        return f"{key} has no effect: {reason}"
    if ramp and ramp[-1][0] >= stage.steps:
        return (
            f"{key} takes {ramp[-1][0]:,} steps and training has {stage.steps:,}, so no batch "
            f"will have the full {train.batch_size:,} sequences"
        )
    return None
