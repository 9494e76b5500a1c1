"""Drawing from an order with no planner."""

import numpy as np

from d3ds.config.order import MixConfig, OrderConfig
from d3ds.order.mixture import Mixture
from d3ds.order.source import Source
from d3ds.order.state import OrderState


def mixture(sizes, batch, steps=None, weights=None, mix=None, order=None, **keywords):
    """Its sources are named a, b, c and so on."""
    pairs = zip(sizes, weights or [None] * len(sizes), strict=True)
    sources = [Source(chr(97 + n), chr(97 + n), *pair) for n, pair in enumerate(pairs)]
    sections = {"mix": MixConfig.parse(mix or {}), "order": OrderConfig.parse(order or {})}
    return Mixture(sources, [(0, batch)], steps, **sections, **keywords)


def windows(order, stop, length=7, start=0, state=None):
    """Train these steps as they are drawn. Returns the windows, and the state after them."""
    state, found = order.begin(state or OrderState(), start), []
    while start < stop:
        drawn = order.draw(state, start, min(start + length, stop))
        state, start = order.after(drawn.state, drawn.samples), start + len(drawn.samples)
        found.append(drawn.samples)
    return found, state


def batches(order, stop, **keywords):
    return np.concatenate(windows(order, stop, **keywords)[0])
