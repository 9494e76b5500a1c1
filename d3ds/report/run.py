"""The report's sections for one run, or for the store of someone else's loop."""

import base64
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup

from d3ds.config.loading import load_config
from d3ds.config.run import RunConfig
from d3ds.console import counted
from d3ds.report import charts, words
from d3ds.report.charts import Mark, Series, colour
from d3ds.report.health import read_health
from d3ds.report.influence import source_influence
from d3ds.report.losses import POINTS, read_losses, recorded_losses, thinned
from d3ds.report.svg import short_number
from d3ds.report.watch import read_watched
from d3ds.report.windows import (
    LARGEST_PICTURE,
    MOST_COLOURS,
    OrderedWindow,
    read_windows,
    window_name,
)
from d3ds.run.evaluations import read_evaluations
from d3ds.run.timeline import read_timeline
from d3ds.store.arrays import read_json

_MOST_CURVES = 40
_TRUST = {
    "violation_removed": (
        "Violation removed",
        "Of the shuffle's cost under S. It says how well the solver did, not that S is right.",
    ),
    "sort_share": (
        "Explained by a plain sort",
        "Near 1, one score for each batch says all that the graph does.",
    ),
    "cyclic_triples": (
        "Cyclic triples",
        "No order satisfies these. A plain sort has none, and pure noise has 0.25.",
    ),
    "agreement": (
        "Agreement of two halves",
        "The cosine of S from two independent halves of the sketch. Near 0, S is noise.",
    ),
}


@dataclass(frozen=True)
class Trust:
    """One diagnostic of the advantage matrices, with its chart."""

    title: str
    meaning: str
    median: float
    chart: Markup


class RunView:
    """What the template shows of a run. A part is None or empty where nothing is on record."""

    def __init__(self, path: Path, wanted: tuple[int, ...]) -> None:
        self.path, self.timeline = path, read_timeline(path)
        is_ours = (path / "run.json").is_file() and (path / "config.yaml").is_file()
        self.config: RunConfig | None = load_config(path / "config.yaml") if is_ours else None
        self.health = read_health(path)  # first, so that a growing run's curves reach its spikes
        self.losses = read_losses(path) if is_ours else recorded_losses(self.health.series)
        self.windows = read_windows(path, self.timeline, wanted)
        self.watched, self._watch_damage = read_watched(path)
        self.evaluations = read_evaluations(path)
        self.is_finished = is_ours and (path / "summary.json").is_file()

    @cached_property
    def summary(self) -> dict[str, Any]:
        return read_json(self.path / "summary.json") if self.is_finished else {}

    @cached_property
    def clock(self) -> tuple[float, float] | None:
        """The seconds of training, and how many of them were spent waiting for plans."""
        if self.is_finished:
            return self.summary["train_seconds"], self.summary["schedule_seconds"]
        return self.timeline.clock[-1][1:] if self.timeline.clock else None

    def what_was_run(self) -> list[str]:
        if self.config is None:
            return words.what_was_stored(self.windows, self.losses)
        return words.what_was_run(self.config, self.losses, self.timeline, self.is_finished)

    def problems(self) -> list[str]:
        found = self.windows.damage[:3]
        if found:
            found.append("These windows are left out. `d3ds store verify` lists all damage.")
        found += [f"{line}." for line in self.timeline.cuts]
        if self.losses.unreadable:
            found.append(
                f"{counted(self.losses.unreadable, 'line')} of metrics.jsonl cannot be read."
            )
        return found + self.health.problems + self._watch_damage + words.disagreement(self.windows)

    @cached_property
    def _marks(self) -> list[Mark]:
        stages, starts = self.timeline.stages.values(), self.timeline.starts[1:]
        marks = [Mark(s["first_step"], "stage", s["name"]) for s in stages if s["name"]]
        names = (
            f"restart after step {s['step']:,}, ranks: {s['ranks']}, {s['date']}" for s in starts
        )
        marks += [Mark(s["step"], "restart", name) for s, name in zip(starts, names, strict=True)]
        return [mark for mark in marks if mark.at <= self.losses.steps]

    @cached_property
    def _spikes(self) -> list[Mark]:
        return [Mark(spike.step, "spike", spike.describe()) for spike in self.health.spikes or ()]

    def rate_chart(self) -> Markup | None:
        return self._chart("Learning rate", self.losses.rate, self._marks, _in_powers_of_ten)

    def norm_chart(self) -> Markup | None:
        marks = self._marks + self._spikes
        return self._chart("Gradient norm", self.losses.grad_norm, marks, short_number)

    def _chart(
        self, title: str, curve: np.ndarray, marks: list[Mark], write: Callable[[float], str]
    ) -> Markup | None:
        if not len(curve):
            return None
        series = [Series(title, "ink", curve)]
        return charts.lines(title, series, marks=marks, end=self.losses.steps, write=write)

    def loss_chart(
        self, title: str, curves: dict[str | None, np.ndarray], with_spikes: bool = False
    ) -> Markup | None:
        """Draw the losses. A source keeps its colour across charts, while the colours last."""
        if None not in curves:
            return None
        known = self.windows.sources
        names = [name for name in curves if name is not None] if len(curves) > 2 else []
        colours = {name: colour(number) for number, name in enumerate(known) if name in names}
        others = [name for name in names if name not in colours][:_MOST_CURVES]
        spare = [colour(number) for number in range(len(known), MOST_COLOURS)]
        colours |= dict(zip(others, spare, strict=False))
        series = [Series(name, "faint", curves[name]) for name in others[len(spare) :]]
        series += [Series(name, shade, curves[name]) for name, shade in colours.items()]
        series.append(Series("all sources", "ink", curves[None]))
        marks = self._marks + self._spikes if with_spikes else self._marks
        return charts.lines(title, series, marks=marks, end=self.losses.steps)

    def matrices(self) -> list[dict[str, Any]]:
        return [_for_script(window) for window in self.windows.ordered]

    def influence_chart(self) -> Markup | None:
        found, names = source_influence(self.windows.ordered), self.windows.fine_sources
        if found is None:
            return None
        return charts.influence_grid("Influence between sources", names, found)

    def mix_chart(self) -> Markup | None:
        along, names = self.windows.along, self.windows.sources
        if len(names) < 2 or not along:
            return None
        # A row is a step, and its shares. Thinning makes the step the middle of those it joins.
        rows = [
            np.column_stack([at + np.arange(len(shares)) + 0.5, shares]) for at, shares in along
        ]
        columns = thinned(np.concatenate(rows), POINTS)
        middles, end = columns[:, 0], max(self.windows.trained_steps, columns[-1, 0])
        edges = np.concatenate([[0], (middles[1:] + middles[:-1]) / 2, [end]])
        stages = [mark for mark in self._marks if mark.kind == "stage"]
        return charts.shares_along("Sources along the order", edges, columns[:, 1:], names, stages)

    def trust(self) -> list[Trust]:
        found = []
        for key, (title, meaning) in _TRUST.items():
            readings = [(w.first_step, w.figures.get(key, math.nan)) for w in self.windows.ordered]
            curve = np.array([pair for pair in readings if math.isfinite(pair[1])])
            if len(curve):
                chart = charts.lines(title, [Series(title, "c0", curve)], y_range=(0, 1))
                found.append(Trust(title, meaning, float(np.median(curve[:, 1])), chart))
        return found

    def time_chart(self) -> Markup | None:
        seconds = self.windows.seconds
        sketching = seconds["sketch"] + seconds["all_reduce"]
        parts: dict[str, float] = {
            "probes": max(seconds["probe"] - sketching, 0),
            "sketching": sketching,
        }
        parts |= {"solving": seconds["solve"], "store": seconds["store"]}
        if self.clock is not None:
            total, waiting = self.clock
            rest = {"other waiting": max(waiting - sum(parts.values()), 0)}
            parts = {"training": total - waiting} | parts | rest
        if not (whole := sum(parts.values())):
            return None
        rows = [(n, s, f"{words.duration(s)} ({s / whole:.0%})") for n, s in parts.items()]
        return charts.bars("Where the time went", rows)


def _in_powers_of_ten(rate: float) -> str:
    return np.format_float_scientific(rate, 2, trim="-", exp_digits=1) if rate else "0"


def _for_script(window: OrderedWindow) -> dict[str, Any]:
    """Pack a window for matrix.js: upper triangles as int8, and the sources' shares as uint8."""
    size = len(window.order)
    side = min(size, LARGEST_PICTURE)
    ordered = window.advantage[np.ix_(window.order, window.order)]
    pictures = [thinned(thinned(matrix, side).T, side).T for matrix in (window.advantage, ordered)]
    triangles = np.array([matrix[np.triu_indices(side, 1)] for matrix in pictures], np.float64)
    full = np.quantile(abs(triangles), 0.95) or abs(triangles).max() or 1
    entry: dict[str, Any] = {
        "name": window_name(window.stage, window.index),
        "steps": [window.first_step + 1, window.first_step + size],
        "side": side,
        "removed": np.nan_to_num(window.figures["violation_removed"]),
        "triangles": [
            _packed(np.clip(values / full, -1, 1) * 127, np.int8) for values in triangles
        ],
    }
    if window.shares is not None and window.shares.shape[1] > 1:
        strips = (window.shares, window.shares[window.order])
        entry["strips"] = [_packed(thinned(values, side) * 255, np.uint8) for values in strips]
    return entry


def _packed(values: np.ndarray, dtype: type) -> str:
    return base64.b64encode(values.round().astype(dtype).tobytes()).decode()
