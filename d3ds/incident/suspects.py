"""Which samples of a step stand out, and which of their documents make them do so."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from d3ds.data.origins import Piece
from d3ds.incident.history import StageHistory
from d3ds.incident.spikes import NORMAL_MAD, Rise
from d3ds.store.losses import SLICES, unpack_slices

STANDS_OUT = 6.0
"""In robust standard deviations, from the samples of the same source in the steps around."""

_PEERS = 512
_FEWEST_PEERS = 12
_MOST_STEPS_AROUND = 32
_LEAST_SCALE = 0.02  # of the step's usual loss
_GRAM = 4
_REPETITIVE = 0.85  # the share of n-grams that a sample has had before


class Suspect(NamedTuple):
    """A sample that stands out; or, where its documents are known, one document's piece of it."""

    sample: int
    piece: Piece | None
    loss: float
    weight: float
    """How much of the step's oddness it holds. Only ratios within a step mean anything."""


@dataclass(frozen=True)
class Comparison:
    """A step's samples beside their peers."""

    ids: np.ndarray
    records: np.ndarray
    excess: np.ndarray
    """Each one's loss above its peers', less what the whole batch has risen by."""
    deviations: np.ndarray


def compare_samples(stage: StageHistory, step: int, loss: Rise) -> Comparison | None:
    """None if the samples' losses are not on record.

    A step that is too large raises all samples, and spreads them. So a sample is measured from
    the rest of its own batch, in units of that batch's spread or its peers', whichever is larger.
    """
    records = stage.losses.samples(step)
    if records is None or np.isnan(records["loss"]).all():
        return None
    radius = int(np.clip(_PEERS // (2 * len(records)), 1, _MOST_STEPS_AROUND))
    first, stop = max(step - radius, 0), min(step + radius + 1, stage.steps)
    batches = list(stage.store.batches(first, stop))
    ids, usual = batches[step - first], np.nan_to_num(loss.usual[first:stop])
    peer_ids, peer_losses = [np.empty(0, int)], [np.empty(0)]
    for number, batch in enumerate(batches):
        if first + number != step and (found := stage.losses.samples(first + number)) is not None:
            known = np.isfinite(found["loss"])
            peer_ids.append(batch[known])
            peer_losses.append(found["loss"][known] - usual[number])
    peers, peer_sources = np.concatenate(peer_losses), stage.source_of(np.concatenate(peer_ids))
    if not len(peers):
        return None
    excess = np.minimum(records["loss"], 1e6) - usual[step - first]
    scales, sources = np.empty(len(ids)), stage.source_of(ids)
    for source in np.unique(sources):
        own = peers[peer_sources == source]
        centre, scale = _centre_and_scale(own if len(own) >= _FEWEST_PEERS else peers)
        excess[sources == source] -= centre
        scales[sources == source] = max(scale, _LEAST_SCALE * abs(usual[step - first]), 1e-6)
    known = ~np.isnan(excess)
    if known.sum() > 2:
        excess -= np.median(excess[known])
        scales *= max(1, _centre_and_scale((excess / scales)[known])[1])
    excess = np.nan_to_num(excess)
    return Comparison(ids, records, excess, excess / scales)


def odd_losses(stage: StageHistory, found: Comparison, *, low_too: bool) -> list[Suspect]:
    """`low_too` is for a spike of the gradient norm, which very easy text can cause as well."""
    deviations = abs(found.deviations) if low_too else found.deviations
    suspects = []
    for place in np.flatnonzero(deviations >= STANDS_OUT):
        sample, record, excess = int(found.ids[place]), found.records[place], found.excess[place]
        weight = float(abs(excess) * record["targets"])
        if stage.samples is None:
            suspects.append(Suspect(sample, None, float(record["loss"]), weight))
            continue
        seq_len = stage.samples.seq_len
        by_token = unpack_slices(record["slices"])[np.arange(seq_len) * SLICES // seq_len]
        oddness = np.nan_to_num(np.sign(excess) * (by_token - (record["loss"] - excess)))
        suspects += _share(sample, stage.samples.pieces(sample), oddness, record, weight)
    return suspects


def repeats(stage: StageHistory, found: Comparison) -> list[Suspect]:
    """Samples that say one thing over and over: their gradient is large, whatever their loss."""
    if stage.samples is None:
        return []
    repeated = [_is_repeat(stage.samples.tokens(sample)) for sample in found.ids.tolist()]
    shares = np.array([each.mean() for each in repeated])
    suspects = []
    for place in np.flatnonzero(shares >= max(_REPETITIVE, (1 + np.median(shares)) / 2)):
        sample, own = int(found.ids[place]), repeated[place]
        pieces = stage.samples.pieces(sample)
        suspects += _share(sample, pieces, own, found.records[place], float(own.sum()))
    return suspects


def _is_repeat(tokens: np.ndarray) -> np.ndarray:
    """For each token, whether the n-gram that ends with it has come before."""
    is_repeat = np.arange(len(tokens)) >= _GRAM - 1
    if len(tokens) >= _GRAM:
        keys = sliding_window_view(tokens, _GRAM) @ 1_000_003 ** np.arange(_GRAM)
        is_repeat[np.unique(keys, return_index=True)[1] + _GRAM - 1] = False
    return is_repeat


def _share(
    sample: int, pieces: list[Piece], oddness: np.ndarray, record: np.void, weight: float
) -> list[Suspect]:
    """Divide a sample's weight among its documents, by the oddness of their tokens.

    A document that only shares a slice with an odd one is left out: it is far less odd, in sum or
    for each token.
    """
    sums = np.array([max(oddness[piece.start : piece.stop].sum(), 1e-9) for piece in pieces])
    levels = sums / [piece.stop - piece.start for piece in pieces]
    kept = (sums >= sums.max() / 3) & (levels >= levels[sums.argmax()] / 2)
    return [
        Suspect(sample, pieces[n], float(record["loss"]), weight * sums[n] / sums[kept].sum())
        for n in np.flatnonzero(kept)
    ]


def _centre_and_scale(values: np.ndarray) -> tuple[float, float]:
    centre = float(np.median(values))
    return centre, float(np.median(abs(values - centre))) / NORMAL_MAD
