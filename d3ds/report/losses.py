"""A run's curves, from a `metrics.jsonl` of any length, which may be growing."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path

import msgspec
import numpy as np

_TOKEN_READINGS = 400  # in each block
_BLOCK_BYTES = 1 << 24
_BYTES_BY_SOURCE = 1 << 24  # of a longer file, only evenly spaced lines give the loss by source


class _Validation(msgspec.Struct, gc=False):
    loss: float | None


class _Validated(msgspec.Struct, gc=False, kw_only=True):
    valid_loss: float | None = None
    valid: dict[str, _Validation] | None = None


class _Line(_Validated, gc=False):
    step: int
    loss: float | None
    tokens: int
    lr: float | None = None
    grad_norm: float | None = None
    train: msgspec.Raw = msgspec.Raw()
    initial: _Validated | None = None


_DECODER = msgspec.json.Decoder(_Line)
_BY_SOURCE = msgspec.json.Decoder(dict[str, float | None])


@dataclass
class Losses:
    """A run's curves, each as [points, 2] of steps and values. The key None is all sources."""

    train: dict[str | None, np.ndarray] = field(default_factory=dict)
    valid: dict[str | None, np.ndarray] = field(default_factory=dict)
    rate: np.ndarray = field(default_factory=lambda: np.empty((0, 2)))
    grad_norm: np.ndarray = field(default_factory=lambda: np.empty((0, 2)))
    tokens: np.ndarray = field(default_factory=lambda: np.zeros((1, 2)))
    """The tokens trained up to some of the steps, from 0 to the last."""
    unreadable: int = 0

    @property
    def steps(self) -> int:
        return int(self.tokens[-1, 0])


def read_losses(run: Path) -> Losses:
    losses, tokens, path = Losses(), [(0, 0)], run / "metrics.jsonl"
    if not path.is_file():
        return losses
    stride, blocks = path.stat().st_size // _BYTES_BY_SOURCE + 1, [np.empty((4, 0))]
    train: dict[str | None, list[np.ndarray]] = defaultdict(list)
    valid: dict[str | None, list[np.ndarray]] = defaultdict(list)
    for lines in _blocks(path, losses):
        columns = (list(map(attrgetter(key), lines)) for key in ("step", "loss", "lr", "grad_norm"))
        blocks.append(np.array(list(columns), np.float64))
        spaced = lines[:: len(lines) // _TOKEN_READINGS + 1]
        tokens += [(m.step, m.tokens) for m in [*spaced, lines[-1]]]
        with_sources = [m for m in lines if m.train]  # the first release gave it to every tenth
        _extend(train, [(m.step, _by_source(m.train)) for m in with_sources[::stride]])
        measured: list[tuple[int, _Validated]] = [(0, m.initial) for m in lines[:1] if m.initial]
        measured += [(m.step, m) for m in lines if m.valid]
        _extend(valid, [(step, {None: m.valid_loss}) for step, m in measured])
        by_source = ((step, (m.valid or {}).items()) for step, m in measured)
        _extend(valid, [(step, {name: v.loss for name, v in items}) for step, items in by_source])
    losses.train = {name: np.concatenate(parts) for name, parts in train.items()}
    losses.valid = {name: np.concatenate(parts) for name, parts in valid.items()}
    losses.tokens = np.array(tokens, np.float64)
    steps, *series = np.concatenate(blocks, axis=1)
    loss, losses.rate, losses.grad_norm = (_curve(steps, values) for values in series)
    losses.train |= {None: loss} if len(loss) else {}
    return losses


def recorded_losses(series: np.ndarray) -> Losses:
    """Make the curves of a user's loop, from each step's loss and gradient norm in its store."""
    loss, grad_norm = map(curve_of, series)
    tokens = np.array([(series.shape[1], np.nan)])
    return Losses({None: loss} if len(loss) else {}, grad_norm=grad_norm, tokens=tokens)


def curve_of(values: np.ndarray, steps_before: int = 0) -> np.ndarray:
    """Make a curve from a value for each step."""
    return _curve(steps_before + 1 + np.arange(len(values)), values)


def _curve(steps: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.column_stack([steps, values])[np.isfinite(values)]


def _by_source(text: msgspec.Raw) -> dict[str, float | None]:
    with suppress(ValueError):
        return _BY_SOURCE.decode(text)
    return {}


def _extend(curves: dict[str | None, list[np.ndarray]], readings: list[tuple[int, dict]]) -> None:
    points = defaultdict(list)
    for step, by_name in readings:
        for name, loss in by_name.items():
            if loss is not None:
                points[name].append((step, loss))
    for name, pairs in points.items():
        curves[name].append(np.array(pairs, np.float64))


def _blocks(path: Path, losses: Losses) -> Iterator[list[_Line]]:
    """Decode the file in blocks.

    Broken lines are counted, and an unfinished last line is ignored.
    """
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
