"""The report's pictures, as inline SVG. Colours are classes of report.css."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from markupsafe import Markup

from d3ds.report.influence import Influence
from d3ds.report.svg import (
    WIDTH,
    Scale,
    join,
    label,
    picture,
    points,
    short_number,
    tag,
    x_axis,
    y_grid,
)

_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 18, 20, 40
_FEW_POINTS = 30
_FEW_RESTARTS = 12  # more are drawn as ticks, or they would hide the curves
_MARK_NAMES = {
    "stage": "a stage begins",
    "restart": "restart",
    "spike": "spike: click for its text",
}


@dataclass(frozen=True)
class Series:
    name: str
    colour: str
    points: np.ndarray
    """The points, as [n, 2]."""


@dataclass(frozen=True)
class Mark:
    at: float
    kind: str
    """One of `stage`, `restart` and `spike`."""
    name: str


@dataclass(frozen=True)
class Interval:
    name: str
    colour: str
    values: Sequence[float]
    low: float
    high: float


def colour(number: int) -> str:
    return f"c{number % 8}"


def legend(entries: Sequence[tuple[str, str]]) -> Markup:
    items = (tag("li", tag("i", kind=kind), name) for name, kind in entries)
    return tag("ul", *items, kind="legend")


def lines(
    title: str,
    series: Sequence[Series],
    x_title: str = "step",
    marks: Sequence[Mark] = (),
    y_range: tuple[float, float] | None = None,
    end: float = 0,
    write: Callable[[float], str] = short_number,
) -> Markup:
    """Draw a line chart, which is small if `y_range` is given. `write` formats the y axis."""
    height, width = (280, WIDTH) if y_range is None else (170, WIDTH // 2)
    xs, ys = np.concatenate([one.points for one in series]).T
    x = Scale.around(np.append(xs, [0, end, 1e-3]), _LEFT, width - _RIGHT)
    y = Scale.around(np.append(ys, y_range or ()), height - _BOTTOM, _TOP, 0 if y_range else 0.04)
    drawn = [
        y_grid(x, y, write),
        _marks(marks, x, y),
        x_axis(x, y.start, x_title, 3 if y_range else 6),
    ]
    for one in series:
        across, up = x(one.points[:, 0]), y(one.points[:, 1])
        path = tag("polyline", tip=one.name, points=points(across, up), kind="line")
        dots = [
            tag("circle", tip=f"{one.name}: {loss:.4g} at {at:,.6g}", cx=cx, cy=cy, r=3)
            for (at, loss), cx, cy in zip(one.points, across, up, strict=True)
            if len(across) <= _FEW_POINTS
        ]
        drawn.append(tag("g", path, *dots, kind=f"series {one.colour}"))
    drawn += [_spike(mark, x, y) for mark in marks if mark.kind == "spike"]
    named = (("others" if one.colour == "faint" else one.name, one.colour) for one in series)
    entries = list(dict.fromkeys(named)) if len(series) > 1 else []
    kinds = dict.fromkeys(mark.kind for mark in marks)
    entries += [(_MARK_NAMES[kind], kind) for kind in kinds]
    return picture(title, height, *drawn, width=width) + (legend(entries) if entries else "")


def _marks(marks: Sequence[Mark], x: Scale, y: Scale) -> Markup:
    """Draw at most one mark of a kind for each pixel, and name the stages that have room."""
    drawn, free = [], -math.inf
    are_many = sum(mark.kind == "restart" for mark in marks) > _FEW_RESTARTS
    for mark in {(m.kind, round(x(m.at))): m for m in marks if m.kind != "spike"}.values():
        at = float(x(mark.at))
        top = y.start - 6 if are_many and mark.kind == "restart" else y.end
        drawn.append(tag("line", tip=mark.name, x1=at, x2=at, y1=y.start, y2=top, kind=mark.kind))
        if mark.kind == "stage" and at > free:
            anchor = "end" if at > x.end - 6.5 * len(mark.name[:26]) else "start"
            drawn.append(label(mark.name, at, y.end - 6, anchor))
            free = at + 7 * len(mark.name[:26])
    return join(drawn)


def _spike(mark: Mark, x: Scale, y: Scale) -> Markup:
    """Draw a triangle at the top of the chart, which links to that spike's text."""
    corners = points(x(mark.at) + np.array([-5, 5, 0]), y.end + np.array([-3, -3, 7]))
    triangle = tag("polygon", points=corners)
    return tag("a", triangle, tip=mark.name, href=f"#spike-{mark.at:.0f}", kind="spike")


def shares_along(
    title: str, edges: np.ndarray, shares: np.ndarray, names: list[str], marks: Sequence[Mark]
) -> Markup:
    """Draw stacked shares. Column n spans `edges[n]` to the next edge, split as `shares[n]`."""
    height, width = 220, 2 * WIDTH
    x, y = Scale.around(edges, _LEFT, width - _RIGHT), Scale(0, 1, height - _BOTTOM, _TOP)
    across, drawn = np.repeat(x(edges), 2)[1:-1], []
    levels = np.repeat(y(np.cumsum(np.pad(shares, [(0, 0), (1, 0)]), axis=1)), 2, axis=0).T
    for number, name in enumerate(names):
        outline = (
            f"{points(across, levels[number + 1])} {points(across[::-1], levels[number][::-1])}"
        )
        drawn.append(tag("polygon", tip=name, points=outline, kind=f"area {colour(number)}"))
    axes = y_grid(x, y, "{:.0%}".format), x_axis(x, y.start, "step", 10)
    shown = picture(title, height, *axes, *drawn, _marks(marks, x, y), width=width)
    return shown + legend([(name, colour(number)) for number, name in enumerate(names)])


def bars(title: str, rows: Sequence[tuple[str, float, str]]) -> Markup:
    """Draw a bar for each row of a name, a length and a caption."""
    x, drawn = Scale(0, max(max(row[1] for row in rows), 1e-9), 110, WIDTH - 120), []
    for number, (name, value, words) in enumerate(rows):
        top, length = 6 + 26 * number, max(float(x(value)) - x.start, 1.0)
        kind = "area c0" if name == "training" else "area c1"
        drawn += [
            label(name, x.start - 8, top + 13, "end", "name"),
            tag("rect", x=x.start, y=top, width=length, height=17, rx=2, kind=kind),
            label(words, x.start + length + 6, top + 13),
        ]
    return picture(title, 8 + 26 * len(rows), *drawn)


def intervals(title: str, rows: Sequence[Interval], x_title: str) -> Markup:
    width, bottom = 2 * WIDTH, 14 + 30 * len(rows)
    everything = [0, *(value for row in rows for value in (*row.values, row.low, row.high))]
    x = Scale.around(np.array(everything), 300, width - _RIGHT, 0.05)
    drawn = [tag("line", x1=x(0.0), x2=x(0.0), y1=0, y2=bottom, kind="stage")]
    for number, row in enumerate(rows):
        at, mean = 20 + 30 * number, float(np.mean(row.values))
        tip = f"{row.name}: {mean:+.4f} ({row.low:+.4f} to {row.high:+.4f})"
        shapes = [
            tag("line", x1=x(row.low), x2=x(row.high), y1=at, y2=at, kind="line"),
            *(tag("circle", cx=x(value), cy=at, r=3.5, kind="seed") for value in row.values),
            tag("rect", x=x(mean) - 2, y=at - 8, width=4, height=16),
        ]
        drawn += [
            label(row.name, x.start - 10, at + 4, "end", "name", longest=36),
            tag("g", *shapes, tip=tip, kind=f"series {row.colour}"),
        ]
    return picture(title, bottom + _BOTTOM, *drawn, x_axis(x, bottom, x_title, 9), width=width)


def influence_grid(title: str, names: list[str], found: Influence) -> Markup:
    """Draw a cell for each pair of sources, with those to train first at the top left."""
    order = np.argsort(-np.nan_to_num(found.between).sum(axis=1), kind="stable").tolist()
    left, top = 150, 20
    side = min((WIDTH - left - 2) / len(names), 44)
    full = np.nanquantile(abs(found.between), 0.9) or 1
    drawn = []
    for row, first in enumerate(order):
        y = top + side * row
        drawn += [
            label(names[first], left - 24, y + side / 2 + 4, "end", "label ink", longest=18),
            label(str(row + 1), left - 5, y + side / 2 + 4, "end", "label small"),
            label(str(row + 1), left + side * (row + 0.5), top - 6, "middle", "label small"),
        ]
        for column, then in enumerate(order):
            x, value = left + side * column, found.between[first, then]
            if np.isnan(value):
                continue
            is_steady = found.is_steady[first, then]
            strength = f"{min(abs(value) / full, 1) * (0.85 if is_steady else 0.4) + 0.05:.2f}"
            shapes = [tag("rect", x=x, y=y, width=side - 1, height=side - 1, opacity=strength)]
            if is_steady:
                shapes.append(tag("circle", cx=x + side / 2 - 0.5, cy=y + side / 2 - 0.5, r=2.5))
            tip = f"{names[first]} {'before' if value > 0 else 'after'} {names[then]}: "
            tip += f"{abs(value):.2g}, {'steady' if is_steady else 'within the noise'}"
            drawn.append(
                tag("g", *shapes, tip=tip, kind=f"cell {'first' if value > 0 else 'later'}")
            )
    return picture(title, top + side * len(names) + 6, *drawn)
