"""A run's loss curves, from a `metrics.jsonl` of any length, which may be growing."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np

POINTS = 400
_BLOCK_BYTES = 1 << 24


class _Validation(msgspec.Struct, gc=False):
    loss: float | None


class _Line(msgspec.Struct, gc=False):
    step: int
    loss: float
    tokens: int
    train: dict[str, float | None] | None = None
    valid_loss: float | None = None
    valid: dict[str, _Validation] | None = None


_DECODER = msgspec.json.Decoder(_Line)


@dataclass
class Losses:
    """Each curve is [points, 2], of steps and losses. None names that of all sources."""

    train: dict[str | None, np.ndarray] = field(default_factory=dict)
    valid: dict[str | None, np.ndarray] = field(default_factory=dict)
    tokens: np.ndarray = field(default_factory=lambda: np.zeros((1, 2)))
    """Some steps, from 0 to the last, and the tokens up to each."""
    final_valid: tuple[int, float] | None = None
    unreadable: int = 0

    @property
    def steps(self) -> int:
        return int(self.tokens[-1, 0])


def read_losses(run: Path) -> Losses:
    losses, tokens = Losses(), [(0, 0)]
    train: dict[str | None, list[np.ndarray]] = defaultdict(list)
    valid: dict[str | None, list[np.ndarray]] = defaultdict(list)
    for lines in _blocks(run / "metrics.jsonl", losses):
        columns = [line.step for line in lines], [line.loss for line in lines]
        train[None].append(np.column_stack(columns))
        tokens += [(m.step, m.tokens) for m in [*lines[:: len(lines) // POINTS + 1], lines[-1]]]
        _extend(train, [(m.step, m.train) for m in lines if m.train])
        measured = [m for m in lines if m.valid]
        _extend(valid, [(m.step, {None: m.valid_loss}) for m in measured])
        _extend(
            valid, [(m.step, {n: v.loss for n, v in (m.valid or {}).items()}) for m in measured]
        )
    if None in valid:
        losses.final_valid = int(valid[None][-1][-1, 0]), float(valid[None][-1][-1, 1])
    losses.train = {name: thinned(np.concatenate(parts)) for name, parts in train.items()}
    losses.valid = {name: thinned(np.concatenate(parts)) for name, parts in valid.items()}
    losses.tokens = np.array(tokens, np.float64)
    return losses


def thinned(points: np.ndarray, most: int = POINTS) -> np.ndarray:
    """Means of neighbours, where there are more points than a chart can show."""
    edges = np.unique(np.linspace(0, len(points), most + 1).astype(int))
    return np.add.reduceat(points, edges[:-1]) / np.diff(edges).reshape(
        -1, *[1] * (points.ndim - 1)
    )


def _extend(curves: dict[str | None, list[np.ndarray]], readings: list[tuple[int, dict]]) -> None:
    points = defaultdict(list)
    for step, by_name in readings:
        for name, loss in by_name.items():
            if loss is not None:
                points[name].append((step, loss))
    for name, own in points.items():
        curves[name].append(np.array(own, np.float64))


def _blocks(path: Path, losses: Losses) -> Iterator[list[_Line]]:
    """A last line without its end is still being written."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES) + file.readline():
            whole = block[: block.rfind(b"\n") + 1]
            try:
                lines = _DECODER.decode_lines(whole)
            except ValueError:
                found = [_decoded(text) for text in whole.splitlines() if text.strip()]
                lines = [line for line in found if line is not None]
                losses.unreadable += len(found) - len(lines)
            if lines:
                yield lines


def _decoded(text: bytes) -> _Line | None:
    try:
        return _DECODER.decode(text)
    except ValueError:
        return None
