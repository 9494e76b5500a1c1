"""Shapes, scales and axes. All SVG is written through `tag`, which escapes what it is given."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from markupsafe import Markup

WIDTH = 520


def tag(name: str, *children: Any, tip: str | None = None, **attributes: Any) -> Markup:
    """Write an element. `kind` becomes its class, and `_` in an attribute's name becomes `-`."""
    pairs = (
        Markup(' {}="{}"').format(
            "class" if key == "kind" else key.replace("_", "-"),
            round(float(value), 1) if isinstance(value, float | np.floating) else value,
        )
        for key, value in attributes.items()
    )
    inner = join([tag("title", tip), *children] if tip else children)
    return Markup("<{0}{1}>{2}</{0}>").format(name, join(pairs), inner)


def join(pieces: Iterable[Any]) -> Markup:
    return Markup().join(pieces)


def label(
    text: str, x: float, y: float, anchor: str = "start", kind: str = "label", longest: int = 26
) -> Markup:
    short = text if len(text) <= longest else text[: longest - 1] + "…"
    tip = None if short == text else text
    return tag("text", short, tip=tip, x=x, y=y, text_anchor=anchor, kind=kind)


def picture(title: str, height: float, *children: Any, width: float = WIDTH) -> Markup:
    box = f"0 0 {width} {height}"
    return tag("svg", *children, viewBox=box, role="img", aria_label=title)


def points(xs: np.ndarray, ys: np.ndarray) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs.tolist(), ys.tolist(), strict=True))


def short_number(value: float) -> str:
    for size, letter in [(1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")]:
        if abs(value) >= max(size, 1e4):
            return f"{value / size:.4g}{letter}"
    return f"{value:,.5g}"


@dataclass(frozen=True)
class Scale:
    """Maps values from `low` to `high` onto picture coordinates from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    @classmethod
    def around(cls, values: np.ndarray, start: float, end: float, margin: float = 0) -> "Scale":
        low, high = float(np.min(values)), float(np.max(values))
        spare = margin * (high - low) if high > low else max(abs(low) * 0.05, 1e-9)
        return cls(low - spare, high + spare, start, end)

    def __call__(self, values: Any) -> Any:
        return self.start + (values - self.low) / (self.high - self.low) * (self.end - self.start)

    def ticks(self, most: int) -> list[float]:
        """Choose about `most` ticks, at multiples of 1, 2 or 5 times a power of ten."""
        least = (self.high - self.low) / most
        power = 10.0 ** math.floor(math.log10(least))
        step = next(power * n for n in (1, 2, 5, 10) if power * n >= least)
        return [
            n * step for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        ]


def x_axis(x: Scale, at: float, title: str, most: int = 6) -> Markup:
    ticks = (label(short_number(value), x(value), at + 16, "middle") for value in x.ticks(most))
    line = tag("line", x1=x.start, x2=x.end, y1=at, y2=at, kind="axis")
    heading = tag(
        "text", title, x=(x.start + x.end) / 2, y=at + 33, text_anchor="middle", kind="label"
    )
    return join([line, *ticks, heading])


def y_grid(x: Scale, y: Scale, write: Callable[[float], str] = short_number) -> Markup:
    return join(
        tag("line", x1=x.start, x2=x.end, y1=y(value), y2=y(value), kind="grid")
        + label(write(value), x.start - 6, y(value) + 4, "end")
        for value in y.ticks(5)
    )
