"""The report's sections for a comparison."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.config.loading import load_config
from d3ds.console import counted
from d3ds.report import charts, words
from d3ds.report.charts import Chart, Series, colour, thinned
from d3ds.report.losses import Losses, read_losses
from d3ds.run.comparison import read_comparison
from d3ds.run.timeline import read_timeline
from d3ds.store.arrays import read_json

_CURVE_POINTS = 80
_LEAST_VALIDATIONS = 3


class ComparisonView:
    """What the template shows of a comparison."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.found = folder, read_comparison(folder)
        self.baseline, self.entries = self.found["baseline"], self.found["policies"]
        self.others = [name for name in self.entries if name != self.baseline]
        self._colours = {self.baseline: "ink"} | {n: colour(i) for i, n in enumerate(self.others)}

    def runs(self, entry: dict[str, Any]) -> list[Path]:
        """Find the entry's runs that still exist. The folder may have moved."""
        runs = (self.folder.joinpath(*Path(run).parts[-3:]) for run in entry["runs"])
        return [run for run in runs if (run / "summary.json").is_file()]

    def entry_of(self, run: Path) -> str | None:
        by_run = {path.resolve(): name for name, e in self.entries.items() for path in self.runs(e)}
        return by_run.get(run.resolve())

    def what_was_run(self) -> list[str]:
        seeds, longer = self.found["seeds"], [f"{run['share']:.0%}" for run in self.found["longer"]]
        text = f"{words.listed(self.others)} against {self.baseline}, on {len(seeds)} paired seeds"
        for run in self.runs(self.entries[self.baseline])[:1]:
            steps = counted(read_json(run / "summary.json")["steps"], "step")
            config, starts = load_config(run / "config.yaml"), read_timeline(run).starts
            text += f". Each run trained {words.model_of(config, starts)} for {steps}"
            text += f", on {words.hardware(starts[-1])}" if starts else ""
        stretched = f"The baseline was also trained {words.listed(longer)} longer."
        return [f"It compared {text}.", *[stretched] * bool(longer)]

    def what_it_cost(self) -> list[str]:
        runs = [
            r for entry in [*self.entries.values(), *self.found["longer"]] for r in self.runs(entry)
        ]
        total = sum(read_json(run / "summary.json")["train_seconds"] for run in runs)
        ratios = [f"{self.entries[name]['time_ratio']:.2f} for {name}" for name in self.others]
        return [
            f"The time, as a multiple of that of {self.baseline}, was {words.listed(ratios)}.",
            *[f"All {len(runs)} runs trained for {words.duration(total)}."] * bool(runs),
        ]

    def verdicts(self) -> list[str]:
        return [words.verdict(name, self.found) for name in self.others]

    def differences(self) -> list[dict[str, Any]]:
        """List each entry's validation loss minus the baseline's, by seed and as an interval."""
        rows = [(name, self._colours[name], self.entries[name]) for name in self.others]
        rows += [(self._longer_name(run), "muted", run) for run in self.found["longer"]]
        base = np.array(self.entries[self.baseline]["losses"])
        return [
            {"name": name, "colour": shade, "interval": entry["interval"]}
            | {"seeds": (entry["losses"] - base).tolist()}
            for name, shade, entry in rows
        ]

    def _longer_name(self, run: dict[str, Any]) -> str:
        return f"{self.baseline}, {run['share']:.0%} longer"

    @cached_property
    def _losses(self) -> dict[str, dict[Path, Losses]]:
        entries = self.entries | {self._longer_name(run): run for run in self.found["longer"][-1:]}
        by_name = {n: {run: read_losses(run) for run in self.runs(e)} for n, e in entries.items()}
        return {
            n: runs for n, runs in by_name.items() if runs and all(r.train for r in runs.values())
        }

    @cached_property
    def shows_validation(self) -> bool:
        every = [losses for runs in self._losses.values() for losses in runs.values()]
        return all(len(losses.valid.get(None, ())) >= _LEAST_VALIDATIONS for losses in every)

    def curve_chart(self, against: str) -> Chart | None:
        """Draw the mean loss over seeds, against `tokens` or `seconds`."""
        series = []
        for name, runs in self._losses.items():
            found = (self._curve(run, losses, against) for run, losses in runs.items())
            curves = [curve for curve in found if curve is not None]
            if alike := [curve for curve in curves if curve.shape == curves[0].shape]:
                # The median of times, as a launch's first run also pays for warming up.
                middle = np.median(alike, axis=0)[:, 0], np.mean(alike, axis=0)[:, 1]
                series.append(
                    Series(name, self._colours.get(name, "muted"), np.column_stack(middle))
                )
        return charts.lines(series, unit=against)

    def _curve(self, run: Path, losses: Losses, against: str) -> np.ndarray | None:
        curve = thinned(
            (losses.valid if self.shows_validation else losses.train)[None], _CURVE_POINTS
        )
        table = losses.tokens
        if against == "seconds":
            table = np.array([(0, 0), *(reading[:2] for reading in read_timeline(run).clock)])
        if len(table) < 2:
            return None
        return np.column_stack([np.interp(curve[:, 0], *table.T), curve[:, 1]])
