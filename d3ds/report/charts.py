"""The data of the report's curves, which `page/charts.js` draws in the colours of report.css."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

MOST_ROWS = 10_000
_MOST_VALUES = 150_000  # in one chart
_AROUND_SPIKES = 20  # steps on each side that are never joined
_WIDE_RANGE = 100  # a curve whose peak is this many times its lowest value gets a log scale

Chart = dict[str, Any]


@dataclass(frozen=True)
class Series:
    name: str
    colour: str
    points: np.ndarray
    """The points, as [n, 2] and from left to right."""
    has_peaks: bool = False
    """Whether joined points keep their highest and lowest value beside their mean."""
    is_dashed: bool = False


@dataclass(frozen=True)
class Mark:
    """Something that happened at a step, or just after it."""

    step: int
    kind: str
    """One of `spike`, `restart`, `stage`, `rewind`, `amendment`, `branch`, `change` and `aside`."""
    label: str
    text: str


def colour(number: int) -> str:
    return f"c{number % 8}"


def lines(
    series: Sequence[Series],
    marks: Sequence[Mark] = (),
    unit: str = "step",
    end: float = 0,
    most_rows: int = MOST_ROWS,
    **options: Any,
) -> Chart | None:
    """Make a table with a row for each x, or for each run of neighbours if there are too many."""
    if not (series := [one for one in series if len(one.points)]):
        return None
    xs = np.unique(np.concatenate([one.points[:, 0] for one in series]))
    rows = min(most_rows, _MOST_VALUES // len(series), len(xs))
    spikes = np.searchsorted(xs, [mark.step for mark in marks if mark.kind == "spike"])
    near = spikes[:, None] + np.arange(-_AROUND_SPIKES, _AROUND_SPIKES + 2)
    starts = np.union1d(np.arange(rows) * len(xs) // rows, near.clip(0, len(xs) - 1))
    chart = {"unit": unit, "end": max(end, xs[-1]), "marks": list(map(asdict, marks))}
    chart["first"] = _listed(xs[starts], 12)
    if is_joined := len(starts) < len(xs):
        chart["last"] = _listed(xs[np.append(starts[1:], len(xs)) - 1], 12)
    chart["series"] = [_columns(one, xs[starts], is_joined) for one in series]
    if any(one.has_peaks for one in series):
        values = np.concatenate([one.points[:, 1] for one in series])
        chart["isLog"] = bool(0 < values.min() * _WIDE_RANGE < values.max())
    return chart | options


def _columns(one: Series, firsts: np.ndarray, is_joined: bool) -> dict[str, Any]:
    xs, ys = one.points.T
    row_of = np.searchsorted(firsts, xs, side="right") - 1
    rows, starts, counts = np.unique(row_of, return_index=True, return_counts=True)
    found = {"mean": np.add.reduceat(ys, starts) / counts}
    if is_joined and one.has_peaks:
        high = np.maximum.reduceat(ys, starts)
        is_peak = ys == np.repeat(high, counts)
        at = np.minimum.reduceat(np.where(is_peak, xs, np.inf), starts)
        found |= {"low": np.minimum.reduceat(ys, starts), "high": high, "at": at}
    columns = {"name": one.name, "colour": one.colour, "isDashed": one.is_dashed}
    for name, values in found.items():
        column = np.full(len(firsts), np.nan)
        column[rows] = values
        columns[name] = _listed(column, 12 if name == "at" else 5)
    return columns | {"hasPeaks": one.has_peaks}


def _listed(values: np.ndarray, digits: int) -> list[float | None]:
    """Round to that many digits, which keeps the page small."""
    rounded = (float(f"{value:.{digits}g}") for value in values.tolist())
    return [
        None if math.isnan(value) else int(value) if value % 1 == 0 else value for value in rounded
    ]


def thinned(points: np.ndarray, most: int) -> np.ndarray:
    """Average neighbouring rows until at most `most` are left."""
    edges = np.unique(np.linspace(0, len(points), most + 1).astype(int))
    return np.add.reduceat(points, edges[:-1]) / np.diff(edges).reshape(
        -1, *[1] * (points.ndim - 1)
    )
