"""What a schedule costs, counted and not timed, and which windows fit `max_overhead`."""

import math

from d3ds.config.schedule import ScheduleConfig
from d3ds.policies import needs_of

_REPEAT_EVERY = 8  # one batch in this many is probed once more, to learn how noisy a probe is
_PROBED_BATCHES = 16  # a probe is nearly all noise on a transformer, so more buy little
_FORWARD = 1 / 3  # of a forward and backward pass


def probe_size(settings: ScheduleConfig, batch_size: int) -> int:
    """The samples that one curvature probe reads."""
    default = 1 / 2 if settings.estimator == "secant" else 1 / 8
    return math.ceil((settings.probe_share or default) * batch_size)


def probed_batches(settings: ScheduleConfig, batches: int) -> int:
    default = _PROBED_BATCHES if settings.shrinkage is None else batches
    return min(settings.probed_batches or default, batches)


def repeats(settings: ScheduleConfig, batches: int) -> int:
    return (
        math.ceil(probed_batches(settings, batches) / _REPEAT_EVERY)
        if settings.shrinkage is None
        else 0
    )


def probe_passes(settings: ScheduleConfig, batch_size: int, ranks: int) -> float:
    """What measuring one batch costs, in forward and backward passes over a whole batch."""

    def share(samples: int) -> float:
        return math.ceil(samples / ranks) * ranks / batch_size  # a rank cannot sit a pass out

    needs, window, group = needs_of(settings), settings.window, settings.group_size or batch_size
    probe = share(probe_size(settings, batch_size))
    chosen = settings.selection_group
    draws = settings.probes * probed_batches(settings, window) + repeats(settings, window)
    passes = {
        "gradient": 1,
        "group_gradient": share(group) * batch_size / group,
        "sample_loss": settings.oversample * _FORWARD,
        "candidate_gradient": settings.oversample * share(chosen) * batch_size / chosen
        + 1 / window,
        "commutator": 2,
        "lookahead": (window + 1) * _FORWARD,
        "curvature": 2 * probe * draws / window,
        "secant": probe * (_FORWARD + 1 / window),
    }
    return sum(passes.get(need, 0) for need in needs)


def sketches_per_window(settings: ScheduleConfig, batch_size: int) -> int:
    window = settings.window
    sketches = {
        "gradient": 2 * window,
        "group_gradient": window * batch_size // (settings.group_size or batch_size),
        "candidate_gradient": window * batch_size * settings.oversample // settings.selection_group
        + 1,
        "commutator": 2 * window,
        "curvature": window + repeats(settings, window) + 2,
        "second_moment": 1,
    }
    return sum(sketches.get(need, 0) for need in needs_of(settings))


def probed_share(settings: ScheduleConfig, batch_size: int) -> float:
    """Counted for one rank, so that no change of world size changes the choice of windows."""
    passes = probe_passes(settings, batch_size, ranks=1)
    if settings.max_overhead is None or passes <= settings.max_overhead:
        return 1.0
    return settings.max_overhead / passes


def is_probed(index: int, settings: ScheduleConfig, batch_size: int) -> bool:
    """A window is probed once those before it have saved up for it."""
    share = probed_share(settings, batch_size)
    return math.floor((index + 1) * share) > math.floor(index * share)
