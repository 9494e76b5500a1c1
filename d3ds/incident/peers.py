"""Compares each sample's loss with its peers: the samples of its source in nearby steps."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from d3ds.incident.history import StageHistory
from d3ds.incident.spikes import NORMAL_MAD, Rise

STANDS_OUT = 6.0
"""A sample is an outlier from this many robust standard deviations on."""

_BLOCK_SAMPLES = 256  # a step's peers are its own block of steps, and the two beside it
_MOST_BLOCK_STEPS = 32
_FEWEST_PEERS = 12
_LEAST_SCALE = 0.02  # of the usual loss
_HIGHEST_LOSS = 1e4  # stands for one that is not finite


@dataclass(frozen=True)
class Comparison:
    """The samples of one step, measured against their peers."""

    ids: np.ndarray
    records: np.ndarray
    excess: np.ndarray
    """Each sample's loss above its peers', less what the whole batch has risen by."""
    deviations: np.ndarray
    """The excess in robust standard deviations, or 0 if the loss or enough peers are missing."""
    usually_odd: float
    """The share of the peers that stand out."""


@dataclass(frozen=True)
class _Baseline:
    """The usual losses around a block of steps, each measured from the usual loss of its step."""

    by_source: np.ndarray
    """[2, sources] each source's centre and scale, or NaN if it has too few samples."""
    overall: tuple[float, float]
    targets: float
    odd_share: float


class Peers:
    """Compares the steps of one stage. It caches the last block, so ask for steps in order."""

    def __init__(self, stage: StageHistory, loss: Rise) -> None:
        self._stage, self._usual = stage, loss.usual
        batch_size = stage.store.identity["batch_size"]
        self._size = int(np.clip(_BLOCK_SAMPLES // batch_size, 1, _MOST_BLOCK_STEPS))
        self._around = lru_cache(1)(self._read_around)

    def compare(self, step: int, *, by_source: bool = True) -> Comparison | None:
        """Compare a step's samples with their peers, or return None if their losses are missing.

        Too large an update raises all samples, and spreads them. So unless a good part of the batch
        is as usual, a sample is measured from the rest of its batch, in units of that batch's
        spread.
        """
        steps, baseline = self._around(step // self._size)
        if step not in steps or baseline is None:
            return None
        ids, records = steps[step]
        by_sample = baseline.by_source[:, self._stage.source_of(ids)]
        centres, scales = by_sample if by_source else baseline.overall
        excess = self._above_usual(step, records) - centres
        is_short = np.maximum(baseline.targets / np.maximum(records["targets"], 1), 1)
        scales = scales * np.sqrt(is_short)  # the mean of few tokens is noisier
        known = ~np.isnan(excess)
        if known.sum() > 2 and (abs(excess / scales)[known] < 2).mean() < 1 / 4:
            excess -= np.median(excess[known])
            scales *= max(1, _centre_and_scale((excess / scales)[known])[1])
        deviations = np.nan_to_num(excess / scales)
        return Comparison(ids, records, np.nan_to_num(excess), deviations, baseline.odd_share)

    def _above_usual(self, step: int, records: np.ndarray) -> np.ndarray:
        return np.minimum(records["loss"], _HIGHEST_LOSS) - self._usual[step]

    def _read_around(
        self, block: int
    ) -> tuple[dict[int, tuple[np.ndarray, np.ndarray]], _Baseline | None]:
        """Return the ids and records of the steps around a block, and their baseline."""
        stage = self._stage
        start, stop = max((block - 1) * self._size, 0), min((block + 2) * self._size, stage.steps)
        spanned = stage.losses.span(start, stop)
        unrecorded = next((n for n, records in enumerate(spanned) if records is not None), None)
        if unrecorded is None:
            return {}, None
        start, spanned = start + unrecorded, spanned[unrecorded:]  # `rewound/N` lacks their ids
        both = zip(range(start, stop), stage.store.rows(start, stop), spanned, strict=True)
        steps = {
            step: (ids, records)
            for step, ids, records in both
            if records is not None and not np.isnan(records["loss"]).all()
        }
        losses = np.concatenate(
            [[], *(self._above_usual(n, recorded) for n, (_, recorded) in steps.items())]
        )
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
        return steps, _Baseline(by_source, overall, float(np.median(targets)), odd_share)


def _centre_and_scale(values: np.ndarray, least: float = 0) -> tuple[float, float]:
    centre = float(np.median(values))
    return centre, max(float(np.median(abs(values - centre))) / NORMAL_MAD, least)
