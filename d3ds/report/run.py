"""The report's sections for one run, for the store of someone else's loop, or for a `rewound/N`."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.config.loading import load_config
from d3ds.config.run import RunConfig
from d3ds.console import counted
from d3ds.report import charts, words
from d3ds.report.changes import read_changes
from d3ds.report.charts import Chart, Mark, Series, colour
from d3ds.report.divergence import divergence
from d3ds.report.health import read_health
from d3ds.report.influence import source_influence
from d3ds.report.losses import curve_of, read_losses, recorded_losses
from d3ds.report.matrices import packed_influence, packed_window
from d3ds.report.watch import read_watched
from d3ds.report.windows import MOST_COLOURS, read_windows
from d3ds.run.aside import SetAside
from d3ds.run.evaluations import read_evaluations
from d3ds.run.settings import read_settings
from d3ds.run.timeline import TIMELINE, read_timeline
from d3ds.store.arrays import read_json
from d3ds.store.reader import LOG, find_root

_MOST_CURVES = 40
_MOST_RESTARTS = 12  # more are only counted and marked
_MIX_ROWS = 2000
_TRUST = {
    "violation_removed": (
        "Violation removed",
        "Of the shuffle's cost under S. It says how well the solver did, not that S is right.",
    ),
    "sort_share": (
        "Explained by a plain sort",
        "Near 1, one score for each batch says all that S does.",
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
    chart: Chart | None


class RunView:
    """What the template shows of a run. A part is None or empty where nothing is on record."""

    def __init__(self, path: Path, wanted: tuple[int, ...], aside: SetAside | None) -> None:
        self.path, self.aside, since = path, aside, aside.step if aside else 0
        self.timeline = read_timeline(path if (path / TIMELINE).exists() else find_root(path) / LOG)
        self.config: RunConfig | None = None
        for folder in [aside.run, path] if aside and aside.run else [path]:  # the last one counts
            if (folder / "run.json").is_file() and (folder / "config.yaml").is_file():
                self.config = load_config(folder / "config.yaml")
        self.health = read_health(path, since)  # first, so that growing curves reach its spikes
        has_metrics = (path / "metrics.jsonl").is_file() and (self.config or aside)
        self.losses = read_losses(path) if has_metrics else recorded_losses(self.health.series)
        self.windows = read_windows(path, self.timeline, wanted, since)
        self.changes = read_changes(path, self.timeline, aside)
        self.watched, self._watch_damage = ([], []) if aside else read_watched(path)
        self.evaluations = read_evaluations(path)
        self.is_finished = self.config is not None and (path / "summary.json").is_file()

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
        starts, marks = self.changes.starts, self.changes.marks
        batch = words.batch(read_settings(self.path), self.windows.batch_sizes)
        setting = " ".join(filter(None, [batch, words.ran_on(starts), words.interruptions(marks)]))
        if self.config is None:
            stored = words.what_was_stored(self.windows, self.losses, starts)
            return list(filter(None, [stored, setting, words.stored_policies(starts)]))
        trained = words.what_was_trained(self.config, self.losses, self.timeline, starts)
        is_open = not (self.is_finished or self.aside)
        return [trained + " It is not finished." * is_open, setting, words.policies(self.config)]

    def what_was_set_aside(self) -> str | None:
        if self.aside is None:
            return None
        return (
            f"Steps {self.aside.step + 1:,} to {self.losses.steps:,} were set aside when the run "
            f"was rewound to step {self.aside.step:,}. This is the run as it was before that. The "
            "charts shade those steps, and the spikes, sources and matrices are theirs alone."
        )

    @cached_property
    def divergence(self) -> str | None:
        """How the run has diverged, if it has."""
        events, recorded = self.timeline.events, self.health.series[0]
        if len(recorded) and np.isinf(recorded[-1]) and not self.is_finished:
            return f"Its loss is not finite at step {len(recorded):,}."
        if events and events[-1]["event"] == "diverged":
            return f"It stopped because {events[-1]['error'].split('. ')[0]}."
        breaks = [m.step for m in self.changes.marks if m.kind in ("stage", "amendment")]
        return divergence(self.losses, breaks)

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

    def listed_changes(self) -> list[Mark]:
        others = [mark for mark in self.changes.marks if mark.kind != "restart"]
        are_many = len(self.changes.marks) - len(others) > _MOST_RESTARTS
        return others if are_many else self.changes.marks

    def _lines(
        self, series: list[Series], with_spikes: bool = False, **options: Any
    ) -> Chart | None:
        marks, spikes = list(self.changes.marks), self.health.spikes if with_spikes else None
        marks += [Mark(self.aside.step, "aside", "set aside", "")] if self.aside else []
        marks += [Mark(spike.step, "spike", "", spike.describe()) for spike in spikes or ()]
        ends = [step + later.shape[1] for step, later in self.changes.set_aside.values()]
        end = max(self.losses.steps, *ends, *(mark.step for mark in marks), 0)
        return charts.lines(series, marks, end=end, **options)

    def _set_aside(self, row: int) -> list[Series]:
        """Return the losses (row 0) or gradient norms (row 1) that rewinds have set aside."""
        return [
            Series(f"set aside in {name}", "later", curve_of(later[row], step), True, True)
            for name, (step, later) in self.changes.set_aside.items()
        ]

    def rate_chart(self) -> Chart | None:
        return self._lines([Series("learning rate", "ink", self.losses.rate)])

    def norm_chart(self) -> Chart | None:
        norm = Series("gradient norm", "ink", self.losses.grad_norm, has_peaks=True)
        return self._lines([*self._set_aside(1), norm], with_spikes=True)

    def training_chart(self) -> Chart | None:
        return self._lines(self._set_aside(0) + self._by_source(self.losses.train), True)

    def validation_chart(self) -> Chart | None:
        return self._lines(self._by_source(self.losses.valid))

    def _by_source(self, curves: dict[str | None, np.ndarray]) -> list[Series]:
        """Colour the losses. A source keeps its colour across charts, while the colours last."""
        if None not in curves:
            return []
        known = self.windows.sources
        names = [name for name in curves if name is not None] if len(curves) > 2 else []
        colours = {name: colour(number) for number, name in enumerate(known) if name in names}
        others = [name for name in names if name not in colours][:_MOST_CURVES]
        spare = [colour(number) for number in range(len(known), MOST_COLOURS)]
        colours |= dict(zip(others, spare, strict=False))
        series = [Series(name, "faint", curves[name]) for name in others[len(spare) :]]
        series += [Series(name, shade, curves[name]) for name, shade in colours.items()]
        return [*series, Series("all sources" if names else "loss", "ink", curves[None], True)]

    def matrices(self) -> list[dict[str, Any]]:
        return list(map(packed_window, self.windows.ordered))

    def influence(self) -> dict[str, Any] | None:
        found = source_influence(self.windows.ordered)
        return None if found is None else packed_influence(self.windows.fine_sources, found)

    def mix_chart(self) -> Chart | None:
        along, names = self.windows.along, self.windows.sources
        if len(names) < 2 or not along:
            return None
        steps = np.concatenate([at + 1 + np.arange(len(shares)) for at, shares in along])
        shares = np.concatenate([shares for _, shares in along])
        series = [
            Series(name, colour(number), np.column_stack([steps, shares[:, number]]))
            for number, name in enumerate(names)
        ]
        return self._lines(series, most_rows=_MIX_ROWS, isStacked=True, height=220)

    def trust(self) -> list[Trust]:
        found = []
        for key, (title, meaning) in _TRUST.items():
            readings = [
                (w.first_step + 1, w.figures.get(key, math.nan)) for w in self.windows.ordered
            ]
            curve = np.array([pair for pair in readings if math.isfinite(pair[1])])
            if len(curve):
                series = [Series(title, "c0", curve)]
                chart = charts.lines(series, end=self.losses.steps, isShare=True, height=170)
                found.append(Trust(title, meaning, float(np.median(curve[:, 1])), chart))
        return found

    def times(self) -> dict[str, float]:
        """Return the seconds of each part of the work, or nothing if they are not all on record."""
        if self.aside is not None:  # which may lack whole stages
            return {}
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
        return parts if any(parts.values()) else {}
