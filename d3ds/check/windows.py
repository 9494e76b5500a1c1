"""For `d3ds check`: the windows that a stage will be planned in, and the wait for the first."""

from d3ds.console import counted
from d3ds.job.ramp import by_batch_size
from d3ds.job.stages import Stage
from d3ds.order.base import window_end
from d3ds.order.steered import Steered


def windows_of(stage: Stage) -> list[tuple[int, int, int]]:
    """For each batch size: that size, its number of windows, and the most steps in one."""
    found, start, length = [], 0, stage.schedule.window
    for stretch, stop in by_batch_size(stage, 0, stage.steps, ranks=1):
        order, size = stretch.order, stretch.config.train.batch_size
        if isinstance(order, Steered):
            windows = order.count_windows(start, stop, length)
        else:
            drawn, offset = stage.drawing.sizes.at(start), getattr(order, "epoch_offset", 0)
            windows = stage.schedule.count_windows(start, stop, drawn, order.epoch, offset)
        found.append((size, windows, min(length, stop - start)))
        start = stop
    return found


def first_wait(stage: Stage, ranks: int) -> str:
    """What must be done before the first step: passes through the model, and reading tokens."""
    (first, stop), *_ = by_batch_size(stage, 0, stage.steps, ranks=1)
    schedule, size, drawn = stage.schedule, first.config.train.batch_size, stage.drawing.sizes.at(0)
    if isinstance(first.order, Steered):
        steps = min(first.order.window_end(0, schedule.window), stop)
    else:
        steps = min(window_end(0, schedule.length_at(0), drawn, first.order.epoch), stop)
    work = []
    if schedule.is_measured(0, size) and (passes := steps * schedule.passes(size, ranks, steps)):
        work.append(f"probes that take as long as {passes:,.1f} plain steps")
    if schedule.reads_tokens:
        sources = stage.history[-1].sources
        mean = sum(source.tokens for source in sources) / sum(source.samples for source in sources)
        work.append(f"planning on {steps * drawn * schedule.pool * mean:,.0f} tokens")
    if not work:
        return "no wait"
    return f"for {counted(steps, 'step')}; training waits for {' and '.join(work)}"
