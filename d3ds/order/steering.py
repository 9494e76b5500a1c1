"""`mix.steer`: moving the weights, between windows, toward the sources that help a target.

Steering learns a factor on each source's weight, so it goes with weights that `mix.at` or an
amendment changes. The move is an exponentiated gradient step: the factor's log gains the mean score
of the source's samples, times a step that falls as 1 / t. Windows grow with t too. Neither depends
on the run's length, which may be extended.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from d3ds.config.order import MixConfig
from d3ds.config.section import unknown_key_hint
from d3ds.errors import D3dsError
from d3ds.order.source import Source
from d3ds.order.state import Tilts

_SHORTEST_WINDOW = 4
_WINDOW_SHARE = 1 / 8  # of the steps so far
_SETTLING_STEPS = 20  # after which the rate is halved
_PRIOR_SAMPLES = 4  # with a score of 0: a source that was hardly drawn hardly moves
_LARGEST_MOVE = 1.0  # of a log weight in one window
_SLACK = 1.0  # how far beyond a bound a log weight may go: noise does not lift it off again
_FLOOR = 0.02  # of a source's unsteered weight
_EPOCHS = 4  # more repeats are worth far less than new text


class Steering:
    """Moves the weights of a stage's own sources, within their bounds.

    Args:
        unsteered: The samples that the stage would draw from each source without steering.
    """

    def __init__(
        self, settings: MixConfig, sources: Sequence[Source], unsteered: np.ndarray
    ) -> None:
        self._settings, self._sources = settings, sources
        self.sums, self.counts = np.zeros(len(sources)), np.zeros(len(sources), np.int64)
        """By source, the sum and the number of the standard scores of the window being trained.
        The scorer of `watch` fills them in."""
        self.target = ""
        """A hash of what those scores are measured against."""
        if np.count_nonzero(unsteered) < 2:
            raise D3dsError("mix.steer: it needs two or more sources that have weight")
        sizes = np.array([source.drawable for source in sources])
        before = np.array([source.drawn_before for source in sources])
        default = np.maximum(_EPOCHS, np.ceil(before + unsteered) / np.maximum(sizes, 1))
        self._limits = np.floor(self._by_source("max_epochs", default) * sizes + 1e-6)
        self._check(unsteered, self._limits - before)

    def window_end(self, start: int, first_step: int) -> int:
        return start + max(_SHORTEST_WINDOW, int((start - first_step) * _WINDOW_SHARE))

    def moved(self, tilts: Tilts, step: int) -> Tilts:
        """Move the factors by the scores of the steps since the last move."""
        begin, end = (_SETTLING_STEPS + each - tilts.first_step for each in (tilts.last_move, step))
        mean = self.sums / (self.counts + _PRIOR_SAMPLES)
        move = self._settings.steer_rate * math.log(end / begin) * mean
        logs = self._logs(tilts) + move.clip(-_LARGEST_MOVE, _LARGEST_MOVE)
        return Tilts(self._with_logs(tilts, logs), tilts.first_step, step)

    def weights(
        self, tilts: Tilts, unsteered: np.ndarray, trained: np.ndarray, samples_left: float
    ) -> tuple[np.ndarray, Tilts]:
        """Return a window's weights, and factors that lie no further than a slack beyond them."""
        shares = unsteered / unsteered.sum()
        floors, ceilings = self._bounds(shares)
        # What a source may still give is spread over the steps that are left. Rounding can add a
        # sample for each level of the tree in `shares`, so that much is held back if there is room.
        for held_back in (math.ceil(math.log2(len(shares))), 0):
            spread = (self._limits - trained - held_back).clip(min=0) / samples_left
            if np.minimum(ceilings, spread).sum() >= 1 - 1e-9:
                ceilings = np.minimum(ceilings, spread)
                break
        base = np.log(np.maximum(shares, 1e-300))
        weights, logs = bounded(base + self._logs(tilts), np.minimum(floors, ceilings), ceilings)
        logs = np.where(shares > 0, logs - base, self._logs(tilts))
        return weights, Tilts(self._with_logs(tilts, logs), tilts.first_step, tilts.last_move)

    def _logs(self, tilts: Tilts) -> np.ndarray:
        return np.array([tilts.by_source.get(source.key, 0.0) for source in self._sources])

    def _with_logs(self, tilts: Tilts, logs: np.ndarray) -> dict[str, float]:
        pairs = zip(self._sources, logs.tolist(), strict=True)
        return tilts.by_source | {source.key: log for source, log in pairs if source.is_listed}

    def _bounds(self, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ceilings = (shares > 0) * self._by_source("ceiling", np.ones(len(shares)))
        floors = (shares > 0) * self._by_source("floor", np.minimum(_FLOOR * shares, ceilings))
        return floors, ceilings

    def _check(self, unsteered: np.ndarray, allowed: np.ndarray) -> None:
        samples = round(unsteered.sum())
        floors, ceilings = self._bounds(unsteered / unsteered.sum())
        for source, floor, ceiling in zip(self._sources, floors, ceilings, strict=True):
            if floor > ceiling:
                raise D3dsError(
                    f"mix.floor: that of '{source.name}' is above its ceiling; lower it"
                )
        if floors.sum() > 1 + 1e-9:
            raise D3dsError(f"mix.floor: they add up to {floors.sum():g}; make it 1 at most")
        if ceilings.sum() < 1 - 1e-9:
            raise D3dsError(f"mix.ceiling: they add up to {ceilings.sum():g}; make it 1 or more")
        most = np.minimum(allowed.clip(min=0), ceilings * samples).sum()
        if most < samples - 1e-6:
            raise D3dsError(
                f"mix.max_epochs: within it and mix.ceiling, the sources give {int(most):,} "
                f"samples, and the run needs {samples:,}. Raise either, or train for fewer steps"
            )

    def _by_source(self, key: str, default: np.ndarray) -> np.ndarray:
        given, names = getattr(self._settings, key), [source.name for source in self._sources]
        if not isinstance(given, Mapping):
            return default if given is None else np.full(len(names), float(given))
        for name in given:
            if name not in names:
                hint = unknown_key_hint(name, names)
                raise D3dsError(f"mix.{key}: there is no source '{name}'; {hint}")
        return np.array([given.get(*pair) for pair in zip(names, default, strict=True)])


def bounded(
    log_weights: np.ndarray, floors: np.ndarray, ceilings: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the nearest weights within the bounds, by KL divergence, and the logs to go on from.

    They are the given weights times a common factor, clipped. Their sum grows with that factor, so
    bisection finds it.
    """
    low, high = -log_weights.max() - 50, -log_weights[ceilings > 0].min()
    for _ in range(100):
        shift = (low + high) / 2
        weights = np.exp(np.minimum(log_weights + shift, 0)).clip(floors, ceilings)
        low, high = (shift, high) if weights.sum() < 1 else (low, shift)
    held = np.log(np.maximum(weights, 1e-9))
    return weights, np.clip(log_weights + shift, held - _SLACK, held + _SLACK)
