"""The report's section on what `watch` saw: sources, the target, and the gradient noise scale."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from d3ds.report import charts
from d3ds.report.charts import Chart, Series, colour
from d3ds.report.windows import MOST_COLOURS
from d3ds.run.reader import open_run
from d3ds.run.watched import Watched
from d3ds.store.arrays import METADATA
from d3ds.store.log import DamageError
from d3ds.store.reader import find_root, open_stages
from d3ds.store.watched import WATCH, WatchLog

_SIGMAS = 3  # there are dozens of pairs
_FEWEST_PERIODS = 4


@dataclass(frozen=True)
class Mean:
    """The mean of a figure over the periods of a stage."""

    value: float
    sign: int
    """The mean's sign, or 0 where chance could explain it."""

    @classmethod
    def of(cls, values: np.ndarray) -> "Mean | None":
        known = values[np.isfinite(values)]
        if not len(known):
            return None
        mean = float(known.mean())
        is_clear = len(known) >= _FEWEST_PERIODS and abs(mean) > _SIGMAS * _error_of_mean(known)
        return cls(mean, int(np.sign(mean)) * is_clear)


class WatchView:
    """What the template shows of one watched stage, for the sources with the most samples."""

    def __init__(self, stage: str, watched: Watched, first_step: int) -> None:
        self.stage, self.left_out = stage, max(len(watched.sources) - MOST_COLOURS, 0)
        most = np.argsort(-watched.source_samples.sum(axis=0), kind="stable")[:MOST_COLOURS]
        shown = np.sort(most).tolist()
        self.sources = [watched.sources[n] for n in shown]
        self.agreement = [[Mean.of(watched.agreement[:, a, b]) for b in shown] for a in shown]
        self.help = [Mean.of(watched.help[:, n]) for n in shown]
        self._steps = np.array([first_step + period.stop for period in watched.periods])
        helps = zip(self.sources, watched.help[:, shown].T, strict=True)
        self.help_chart = self._chart(dict(helps))
        self.noise_chart = self._chart({"noise scale": watched.noise_scale})

    def _chart(self, curves: dict[str, np.ndarray]) -> Chart | None:
        series = [
            Series(name, colour(number), np.column_stack([self._steps, curve])[np.isfinite(curve)])
            for number, (name, curve) in enumerate(curves.items())
        ]
        return charts.lines(series)


def read_watched(path: Path) -> tuple[list[WatchView], list[str]]:
    """Return a view of each watched stage, and messages about any damage."""
    views, first_step = [], 0
    if not (find_root(path) / METADATA).exists():
        return [], []
    stores = open_stages(path)
    if not any((store.root / WATCH).exists() for store in stores.values()):
        return [], []
    try:
        run = open_run(path)
        for stage, store in stores.items():
            if WatchLog.find(store.root) and (watched := run.watched(stage or None)).periods:
                views.append(WatchView(stage, watched, first_step))
            first_step += store.progress()["trained_steps"]
    except DamageError as error:
        return views, [str(error)]
    return views, []


def _error_of_mean(values: np.ndarray) -> float:
    return float(values.std(ddof=1) / np.sqrt(len(values)))
