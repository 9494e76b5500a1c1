"""Measurements of the window that was trained last, which `watch` took while it trained.

They cost no pass. Their sketches have `watch_dim` numbers, and do not compare with any others.
"""

from types import MappingProxyType
from typing import Any

from d3ds.window import Arrays, ArraySpec, Measurement, Window, WindowShape

_STORED_BY_WATCH = ArraySpec((), stored=False)
_IDS = ArraySpec((), "int64", stored=False)


class _Watched(Measurement):
    needs_gradients = False
    needs_watch = True

    def passes(self, shape: WindowShape) -> float:
        return 0


class SourceGradients(_Watched):
    """Gives each source's mean sketch, [sources, dim], and its count. With no sample it is 0."""

    arrays = MappingProxyType({"source_gradient": _STORED_BY_WATCH, "source_samples": _IDS})

    def run(self, prober: Any, window: Window) -> Arrays:
        return dict(zip(self.arrays, prober.watched.by_source(), strict=True))


class TrainedGradients(_Watched):
    """Gives the stored samples' sketches, [n, dim], and their ids, in training order."""

    arrays = MappingProxyType({"trained_gradient": _STORED_BY_WATCH, "trained_samples": _IDS})

    def run(self, prober: Any, window: Window) -> Arrays:
        return dict(zip(self.arrays, prober.watched.by_sample(), strict=True))
