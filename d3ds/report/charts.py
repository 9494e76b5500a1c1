"""The report's pictures, as inline SVG. Colours are classes of report.css."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from markupsafe import Markup

from d3ds.report.influence import Edge
from d3ds.report.svg import WIDTH, Scale, join, label, picture, points, tag, x_axis, y_grid

_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 18, 20, 40
_FEW_POINTS = 30
_FEW_RESTARTS = 12  # more are drawn as ticks, or they would hide the curves


@dataclass(frozen=True)
class Series:
    name: str
    colour: str
    points: np.ndarray
    """[n, 2]"""


@dataclass(frozen=True)
class Mark:
    at: float
    kind: str
    """`stage` or `restart`."""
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
    items = (tag("li", tag("i", kind=own), name) for name, own in entries)
    return tag("ul", *items, kind="legend")


def lines(
    title: str,
    series: Sequence[Series],
    x_title: str = "step",
    marks: Sequence[Mark] = (),
    y_range: tuple[float, float] | None = None,
    end: float = 0,
) -> Markup:
    """With `y_range`, a small chart of one series of shares."""
    height, width = (280, WIDTH) if y_range is None else (170, WIDTH // 2)
    xs, ys = np.concatenate([one.points for one in series]).T
    x = Scale.around(np.append(xs, [0, end, 1e-3]), _LEFT, width - _RIGHT)
    y = Scale.around(np.append(ys, y_range or ()), height - _BOTTOM, _TOP, 0 if y_range else 0.04)
    drawn = [y_grid(x, y), _marks(marks, x, y), x_axis(x, y.start, x_title, 3 if y_range else 6)]
    for one in series:
        across, up = x(one.points[:, 0]), y(one.points[:, 1])
        path = tag("polyline", tip=one.name, points=points(across, up), kind="line")
        dots = [
            tag("circle", tip=f"{one.name}: {loss:.4g} at {at:,.6g}", cx=cx, cy=cy, r=3)
            for (at, loss), cx, cy in zip(one.points, across, up, strict=True)
            if len(across) <= _FEW_POINTS
        ]
        drawn.append(tag("g", path, *dots, kind=f"series {one.colour}"))
    named = (("others" if one.colour == "faint" else one.name, one.colour) for one in series)
    entries = list(dict.fromkeys(named)) if len(series) > 1 else []
    kinds = dict.fromkeys(mark.kind for mark in marks)
    entries += [({"stage": "a stage begins", "restart": "restart"}[kind], kind) for kind in kinds]
    return picture(title, height, *drawn, width=width) + (legend(entries) if entries else "")


def _marks(marks: Sequence[Mark], x: Scale, y: Scale) -> Markup:
    """One of a kind for each pixel, and the names of stages where they have room."""
    drawn, free = [], -math.inf
    are_many = sum(mark.kind == "restart" for mark in marks) > _FEW_RESTARTS
    for mark in {(mark.kind, round(x(mark.at))): mark for mark in marks}.values():
        at = float(x(mark.at))
        top = y.start - 6 if are_many and mark.kind == "restart" else y.end
        drawn.append(tag("line", tip=mark.name, x1=at, x2=at, y1=y.start, y2=top, kind=mark.kind))
        if mark.kind == "stage" and at > free:
            anchor = "end" if at > x.end - 6.5 * len(mark.name[:26]) else "start"
            drawn.append(label(mark.name, at, y.end - 6, anchor))
            free = at + 7 * len(mark.name[:26])
    return join(drawn)


def shares_along(
    title: str, edges: np.ndarray, shares: np.ndarray, names: list[str], marks: Sequence[Mark]
) -> Markup:
    """Column n reaches from `edges[n]` to the next, and is divided as `shares[n]`."""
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
    """Each row is a name, a length, and the words at its end."""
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


def graph(title: str, names: list[str], edges: Sequence[Edge]) -> Markup:
    """Domains on a circle, and an arrow from the one that should go first."""
    angles = np.pi * (1 + 2 * np.arange(len(names)) / len(names))
    ways = np.column_stack([np.cos(angles), np.sin(angles)])
    height = 300 if len(names) > 2 else 80
    places = ways * (95, 115) + (WIDTH / 2, height / 2)
    strongest, drawn = max(max(edge.strength for edge in edges), 1e-12), []
    for edge in edges:
        start, end = places[edge.first], places[edge.then]
        way = (end - start) / np.linalg.norm(end - start)
        thickness = 1 + 3 * edge.strength / strongest
        head, neck, side = end - 12 * way, end - 24 * way, np.array([-way[1], way[0]]) * 4.5
        tip = f"{names[edge.first]} before {names[edge.then]}: "
        tip += f"in {edge.agreeing} of {edge.windows} windows"
        shaft = points(*np.array([start + 12 * way, neck]).T)
        shapes = (
            tag("polyline", points=shaft, stroke_width=thickness),
            tag("polygon", points=points(*np.array([head, neck + side, neck - side]).T)),
        )
        drawn.append(tag("g", *shapes, tip=tip, kind="edge steady" if edge.is_steady else "edge"))
    for number, (name, place, way) in enumerate(zip(names, places, ways, strict=True)):
        anchor = "middle" if abs(way[0]) < 0.3 else "start" if way[0] > 0 else "end"
        drawn += [
            tag("circle", cx=place[0], cy=place[1], r=9, kind=f"area {colour(number)}"),
            label(name, place[0] + 15 * way[0], place[1] + 20 * way[1] + 4, anchor, "name"),
        ]
    return picture(title, height, *drawn)
