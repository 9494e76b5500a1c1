"""From paired losses to intervals, gains in tokens, and verdicts."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.stats import t as student

Verdict = Literal["helps", "harms", "no evidence"]
_MOST_SEEDS = 1000
_SIZES = np.linspace(np.log(1 / 4), np.log(4), 5545)  # log lengths to try, 0.05% apart


def interval(differences: np.ndarray) -> np.ndarray:
    """Student's 95% interval for the mean over seeds, which are the last axis: [2, ...]."""
    seeds = differences.shape[-1]
    half = student.ppf(0.975, seeds - 1) * differences.std(axis=-1, ddof=1) / np.sqrt(seeds)
    return np.array([differences.mean(axis=-1) - half, differences.mean(axis=-1) + half])


def verdict(differences: np.ndarray) -> Verdict:
    low, high = interval(differences)
    return "helps" if high < 0 else "harms" if low > 0 else "no evidence"


def seeds_needed(differences: np.ndarray) -> int | None:
    """The seeds that give a verdict with 80% power, at this mean and spread. None above 1,000."""
    seeds = np.arange(2, _MOST_SEEDS + 1)
    errors = student.ppf(0.975, seeds - 1) + student.ppf(0.8, seeds - 1)
    enough = seeds[errors * differences.std(ddof=1) / np.sqrt(seeds) < abs(differences.mean())]
    return int(enough[0]) if len(enough) else None


@dataclass(frozen=True)
class Curve:
    """The baseline's final loss on each seed, as a function of how long it was trained."""

    lengths: np.ndarray
    """The tokens trained, relative to the plain baseline, which comes first."""
    losses: np.ndarray
    """The losses, as [lengths, seeds]."""

    def at(self, log_length: np.ndarray) -> np.ndarray:
        """Interpolate linearly in log length, and extrapolate along the line from end to end."""
        knots = np.log(self.lengths)
        within = np.stack([np.interp(log_length, knots, seed) for seed in self.losses.T], axis=-1)
        if len(knots) == 1:
            return within
        beyond = log_length - np.clip(log_length, 0, knots[-1])
        return within + beyond[..., None] * (self.losses[-1] - self.losses[0]) / knots[-1]

    def gain(self, losses: np.ndarray) -> tuple[float, list[float | None]] | None:
        """By what share the baseline must train longer to match `losses`, with a 95% interval.

        The interval holds every length that a paired test cannot tell from them, so it includes the
        curve's own noise. An open end is None. The whole result is None unless longer runs end
        lower.
        """
        if len(self.lengths) == 1 or (np.diff(self.losses.mean(axis=1)) >= 0).any():
            return None
        differences = losses - self.at(_SIZES)
        means, (low, high) = differences.mean(axis=-1), interval(differences)
        if not means[0] < 0 < means[-1]:
            return None
        best = float(np.interp(0, means, _SIZES))
        plausible = np.append(_SIZES[(low <= 0) & (high >= 0)], best)
        ends = [(plausible.min(), _SIZES[0]), (plausible.max(), _SIZES[-1])]
        return float(np.expm1(best)), [None if a == b else float(np.expm1(a)) for a, b in ends]

    def verdict_at(self, losses: np.ndarray, time_ratios: np.ndarray) -> Verdict:
        """Judge `losses` against a baseline given the same time. "helps" is never extrapolated.

        Each seed has its own time ratio, so that the clock's noise widens the interval.
        """
        lengths = np.clip(time_ratios, 1, self.lengths[-1])
        found = verdict(losses - np.diagonal(self.at(np.log(lengths))))
        is_beyond = np.median(time_ratios) > self.lengths[-1]
        return "no evidence" if found == "helps" and is_beyond else found
