"""Online selection: each step draws `oversample` times its batch, and keeps the best of it."""

import numpy as np

from d3ds.config.schedule import ScheduleConfig
from d3ds.policies.base import Measurement, Plan, Window


def losses(settings: ScheduleConfig) -> set[Measurement]:
    return {"sample_loss"}


def agreement(settings: ScheduleConfig) -> set[Measurement]:
    return {"candidate_gradient"}


def high_loss(window: Window, settings: ScheduleConfig) -> Plan:
    return _lowest_first(window, -window.measured["sample_loss"])


def moderate_loss(window: Window, settings: ScheduleConfig) -> Plan:
    """The band around the median loss of the step's candidates."""
    ranks = window.measured["sample_loss"].argsort(axis=1, kind="stable").argsort(axis=1)
    return _lowest_first(window, abs(ranks - (ranks.shape[1] - 1) / 2))


def self_paced(window: Window, settings: ScheduleConfig) -> Plan:
    """The first drawn of those under a rising threshold. If they are too few, the next lowest."""
    loss = window.measured["sample_loss"]
    if settings.threshold is None:  # from the share that fills a batch, to all
        shares = 1 - (1 - window.progress) * (1 - 1 / settings.oversample)
        limits = np.array(
            [np.quantile(row, share) for row, share in zip(loss, shares, strict=True)]
        )
    else:
        limits = np.interp(window.progress, [0, 1], settings.threshold)
    return _lowest_first(window, np.maximum(loss - limits[:, None], 0))


def greats(window: Window, settings: ScheduleConfig) -> Plan:
    """Greedily by agreement with the target's gradient, less agreement with those already taken."""
    rate, target = window.step_size, window.measured["target_gradient"]
    places = []
    for sketches in window.measured["candidate_gradient"]:
        gains, place = rate * sketches @ target, np.full(len(sketches), len(sketches))
        for taken in range(len(sketches) // settings.oversample):
            best = np.argmax(gains)
            gains = gains - rate**2 * sketches @ sketches[best]
            gains[best], place[best] = -np.inf, taken
        places.append(place)
    return _lowest_first(window, np.repeat(places, settings.selection_group, axis=1))


def _lowest_first(window: Window, keys: np.ndarray) -> Plan:
    selection = keys.argsort(axis=1, kind="stable")
    return Plan(np.arange(len(keys)), memory=window.memory, selection=selection)
