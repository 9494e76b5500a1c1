"""Measuring each sample's loss against those of its peers: its source's samples in nearby steps."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from d3ds.incident.history import StageHistory
from d3ds.incident.spikes import NORMAL_MAD, Rise

STANDS_OUT = 6.0
"""In robust standard deviations."""

_BLOCK_SAMPLES = 256  # a step's peers are its own block of steps, and the two beside it
_MOST_BLOCK_STEPS = 32
_FEWEST_PEERS = 12
_LEAST_SCALE = 0.02  # of the usual loss
_HIGHEST_LOSS = 1e4  # stands for one that is not finite


@dataclass(frozen=True)
class Comparison:
    """A step's samples beside their peers."""

    ids: np.ndarray
    records: np.ndarray
    excess: np.ndarray
    """Each one's loss above its peers', less what the whole batch has risen by."""
    deviations: np.ndarray
    """0 where the loss is not known, or the source has too few peers."""
    usually_odd: float
    """The share of the peers that stand out."""


@dataclass(frozen=True)
class _Norms:
    """What is usual around a block of steps. Losses count from the usual loss of their step."""

    by_source: np.ndarray
    """[2, sources] the centre and the scale; NaN where there are too few peers."""
    overall: tuple[float, float]
    targets: float
    odd_share: float


class Peers:
    """Of one stage. It keeps what it has just read, so ask for steps in their order."""

    def __init__(self, stage: StageHistory, loss: Rise) -> None:
        self._stage, self._usual = stage, loss.usual
        batch_size = stage.store.identity["batch_size"]
        self._size = int(np.clip(_BLOCK_SAMPLES // batch_size, 1, _MOST_BLOCK_STEPS))
        self._around = lru_cache(1)(self._read_around)

    def compare(self, step: int, *, by_source: bool = True) -> Comparison | None:
        """None if the samples' losses are not on record.

        Too large an update raises all samples, and spreads them. So unless a good part of the
        batch is as usual, a sample is measured from the rest of its batch, in units of that
        batch's spread.
        """
        steps, norms = self._around(step // self._size)
        if step not in steps or norms is None:
            return None
        ids, records = steps[step]
        by_sample = norms.by_source[:, self._stage.source_of(ids)]
        centres, scales = by_sample if by_source else norms.overall
        excess = self._above_usual(step, records) - centres
        is_short = np.maximum(norms.targets / np.maximum(records["targets"], 1), 1)
        scales = scales * np.sqrt(is_short)  # the mean of few tokens is noisier
        known = ~np.isnan(excess)
        if known.sum() > 2 and (abs(excess / scales)[known] < 2).mean() < 1 / 4:
            excess -= np.median(excess[known])
            scales *= max(1, _centre_and_scale((excess / scales)[known])[1])
        deviations = np.nan_to_num(excess / scales)
        return Comparison(ids, records, np.nan_to_num(excess), deviations, norms.odd_share)

    def _above_usual(self, step: int, records: np.ndarray) -> np.ndarray:
        return np.minimum(records["loss"], _HIGHEST_LOSS) - self._usual[step]

    def _read_around(
        self, block: int
    ) -> tuple[dict[int, tuple[np.ndarray, np.ndarray]], _Norms | None]:
        """The ids and records of each recorded step there, and what is usual among them."""
        stage = self._stage
        start, stop = max((block - 1) * self._size, 0), min((block + 2) * self._size, stage.steps)
        spanned = stage.losses.span(start, stop)
        if all(records is None for records in spanned):
            return {}, None
        both = zip(range(start, stop), stage.store.batches(start, stop), spanned, strict=True)
        steps = {
            step: (ids, records)
            for step, ids, records in both
            if records is not None and not np.isnan(records["loss"]).all()
        }
        losses = np.concatenate([[], *(self._above_usual(n, own) for n, (_, own) in steps.items())])
        if not (known := ~np.isnan(losses)).any():
            return steps, None
        ids = np.concatenate([ids for ids, _ in steps.values()])[known]
        targets = np.concatenate([records["targets"] for _, records in steps.values()])[known]
        losses, sources = losses[known], stage.source_of(ids)
        least = max(_LEAST_SCALE * abs(np.nanmedian(self._usual[start:stop])), 1e-3)
        by_source = np.full((2, max(len(stage.sources), 1)), np.nan)
        for source in np.flatnonzero(np.bincount(sources) >= _FEWEST_PEERS):
            by_source[:, source] = _centre_and_scale(losses[sources == source], least)
        centres, scales = by_source[:, sources]
        odd_share = float(np.mean(abs(losses - centres) >= STANDS_OUT * scales))
        overall = _centre_and_scale(losses, least)
        return steps, _Norms(by_source, overall, float(np.median(targets)), odd_share)


def _centre_and_scale(values: np.ndarray, least: float = 0) -> tuple[float, float]:
    centre = float(np.median(values))
    return centre, max(float(np.median(abs(values - centre))) / NORMAL_MAD, least)
