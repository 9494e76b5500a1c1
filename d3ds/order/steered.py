"""`mix.steer`: a mixture whose weights move, between windows, toward what helps a target.

The move is an exponentiated gradient step. A source's log weight gains its samples' mean score,
times a step that falls as 1 / t, so that the weights find their place early and then settle.
Windows grow with t too. Neither depends on the run's length, which may be extended.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from d3ds.config.order import MixConfig
from d3ds.config.section import unknown_key_hint
from d3ds.errors import D3dsError
from d3ds.order.mixture import Mixture, MixtureComponent
from d3ds.store.reader import MIX_WEIGHTS
from d3ds.window import Arrays

_LOG_WEIGHTS, _DUE, _DRAWN, _SINCE = "mix_log_weights", "mix_due", "mix_drawn", "mix_since"

_SHORTEST_WINDOW = 4
_WINDOW_SHARE = 1 / 8  # of the steps so far
_SETTLING_STEPS = 20  # after which the rate is halved
_PRIOR_SAMPLES = 4  # with a score of 0: a source that was hardly drawn hardly moves
_LARGEST_MOVE = 1.0  # of a log weight in one window
_SLACK = 1.0  # how far beyond a bound a log weight may go: noise does not lift it off again
_FLOOR = 0.02  # of a source's starting weight
_EPOCHS = 4  # more repeats are worth far less than new text


@dataclass(frozen=True)
class Scores:
    """Of the last window, by source: the sum of its samples' standard scores, and their number."""

    basis: str
    """A hash of what they are measured against."""
    sums: np.ndarray
    counts: np.ndarray


class Steered:
    """Draws a window from `start`'s sources. Its state is in the window's memory, and so is stored.

    Args:
        start: The mixture at the starting weights, with each source at its place.
        names: Of its components.
        steps: The run's last step, over which the limit on epochs is spread.
        first_step: Where steering begins.
    """

    epoch = None

    def __init__(
        self,
        start: Mixture,
        names: Sequence[str],
        settings: MixConfig,
        steps: int,
        first_step: int = 0,
    ) -> None:
        self._start, self._rate = start, settings.steer_rate
        self.run_steps, self._first_step = steps, first_step
        weights = np.array([each.weight for each in start.components], float)
        self._weights = weights = weights / weights.sum()
        if np.count_nonzero(weights) < 2:
            raise D3dsError("mix.steer: it needs two or more sources that have weight")
        is_on, sizes = weights > 0, np.array([each.size for each in start.components])
        samples = max(self._draws_from(first_step), 0)
        before = np.array([each.drawn for each in start.components])
        unsteered = (before + np.ceil(weights * samples)) / np.maximum(sizes, 1)
        epochs = _by_source("max_epochs", settings, names, np.maximum(_EPOCHS, unsteered))
        self._allowed = is_on * np.floor(epochs * sizes - before + 1e-6).clip(min=0)
        self._ceilings = is_on * _by_source("ceiling", settings, names, np.ones(len(names)))
        floors = np.minimum(_FLOOR * weights, self._ceilings)
        self._floors = is_on * _by_source("floor", settings, names, floors)
        self._check(names, samples)
        self.signature = [self._rate, *self._floors, *self._ceilings, *self._allowed, *weights]
        """All that decides the weights, besides the model and the target."""

    @property
    def components(self) -> Sequence[MixtureComponent]:
        return self._start.components

    def batches(self, start: int, stop: int) -> np.ndarray:
        raise D3dsError(
            "with mix.steer, the order is found while the model trains. Train first; then use "
            "the run's ledger, or its weights from `d3ds mix steered`"
        )

    def window_end(self, start: int, length: int) -> int:
        grown = int((start - self._first_step) * _WINDOW_SHARE)
        return start + min(length, max(_SHORTEST_WINDOW, grown))

    def count_windows(self, start: int, stop: int, length: int) -> int:
        windows = 0
        while start < stop:
            windows, start = windows + 1, self.window_end(start, length)
        return windows

    def draw(
        self, start: int, stop: int, memory: Arrays, scores: Scores
    ) -> tuple[np.ndarray, Arrays]:
        """The batches of these steps, and the memory that the next window starts from."""
        if start == self._first_step:
            log_weights = np.log(np.maximum(self._weights, 1e-300))
            due, drawn = np.zeros(len(log_weights)), np.zeros(len(log_weights), np.int64)
        else:
            log_weights = memory[_LOG_WEIGHTS] + self._move(int(memory[_SINCE][0]), start, scores)
            due, drawn = memory[_DUE], memory[_DRAWN]
        size = self._start.sizes.at(start)
        # What a source may still give is spread over the steps that are left.
        ceilings = np.minimum(self._ceilings, (self._allowed - due) / self._draws_from(start))
        ceilings = ceilings.clip(min=0)
        weights, log_weights = bounded(log_weights, np.minimum(self._floors, ceilings), ceilings)
        counts = [drawn]
        for step in range(1, stop - start + 1):
            counts.append(_next_counts(counts[-1], due + weights * size * step, size))
        state = {_LOG_WEIGHTS: log_weights, _DUE: due + weights * size * (stop - start)}
        state |= {MIX_WEIGHTS: weights, _DRAWN: counts[-1], _SINCE: np.array([start])}
        return self._start.by_counts(np.array(counts)), memory | state

    def _draws_from(self, step: int) -> int:
        sizes = self._start.sizes
        return sizes.drawn_before(self.run_steps) - sizes.drawn_before(step)

    def _move(self, since: int, now: int, scores: Scores) -> np.ndarray:
        begin, end = (_SETTLING_STEPS + step - self._first_step for step in (since, now))
        mean = scores.sums / (scores.counts + _PRIOR_SAMPLES)
        return np.clip(self._rate * np.log(end / begin) * mean, -_LARGEST_MOVE, _LARGEST_MOVE)

    def _check(self, names: Sequence[str], samples: int) -> None:
        for name, floor, ceiling in zip(names, self._floors, self._ceilings, strict=True):
            if floor > ceiling:
                raise D3dsError(f"mix.floor: that of '{name}' is above its ceiling; lower it")
        if self._floors.sum() > 1 + 1e-9:
            raise D3dsError(f"mix.floor: they add up to {self._floors.sum():g}; make it 1 at most")
        if self._ceilings.sum() < 1 - 1e-9:
            raise D3dsError(
                f"mix.ceiling: they add up to {self._ceilings.sum():g}; make it 1 or more"
            )
        most = np.minimum(self._allowed, self._ceilings * samples).sum()
        if most < samples - 1e-6:
            raise D3dsError(
                f"mix.max_epochs: within it and mix.ceiling, the sources give {int(most):,} "
                f"samples, and the run needs {samples:,}. Raise either, or train for fewer steps"
            )


def bounded(
    log_weights: np.ndarray, floors: np.ndarray, ceilings: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The nearest weights within the bounds, by KL divergence, and the log weights to go on from.

    They are the given ones times a common factor, clipped. Their sum grows with that factor.
    """
    low, high = -log_weights.max() - 50, -log_weights[ceilings > 0].min()
    for _ in range(100):
        shift = (low + high) / 2
        weights = np.exp(np.minimum(log_weights + shift, 0)).clip(floors, ceilings)
        low, high = (shift, high) if weights.sum() < 1 else (low, shift)
    held = np.log(np.maximum(weights, 1e-9))
    return weights, np.clip(log_weights + shift, held - _SLACK, held + _SLACK)


def _next_counts(before: np.ndarray, due: np.ndarray, batch_size: int) -> np.ndarray:
    """Each source's samples after one more batch: never above what is `due`, rounded up."""
    counts = np.maximum(np.ceil(due - 1e-4).astype(np.int64), before)
    for _ in range(counts.sum() - before.sum() - batch_size):
        counts[np.argmax(np.where(counts > before, counts - due, -np.inf))] -= 1
    return counts


def _by_source(
    key: str, settings: MixConfig, names: Sequence[str], default: np.ndarray
) -> np.ndarray:
    given = getattr(settings, key)
    if not isinstance(given, Mapping):
        return default if given is None else np.full(len(names), float(given))
    for name in given:
        if name not in names:
            hint = unknown_key_hint(name, list(names))
            raise D3dsError(f"mix.{key}: there is no source '{name}'; {hint}")
    return np.array([given.get(name, value) for name, value in zip(names, default, strict=True)])


def without_steering(memory: Arrays) -> Arrays:
    """After an amendment has turned it off."""
    own = (MIX_WEIGHTS, _LOG_WEIGHTS, _DUE, _DRAWN, _SINCE)
    return {name: value for name, value in memory.items() if name not in own}
