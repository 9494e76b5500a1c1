"""Finds the outlying samples of a step, whether they explain its rise, and their documents."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from d3ds.data.samples.origins import DocumentSpan
from d3ds.data.samples.prefetch import fetching_ahead
from d3ds.incident.history import StageHistory
from d3ds.incident.peers import STANDS_OUT, Comparison, Peers
from d3ds.incident.spikes import BUMP, SPIKE, Rise
from d3ds.store.losses import SLICES, unpack_slices

_MOST_TOKENS_TO_READ = 2**27
_LEAST_EXPLAINED = 1 / 3  # of the rise in the step's loss
_MORE_ODD_THAN_USUAL = 3
_REPEATED = 0.8  # the share of a sample's tokens that equal the one a period before
_FEWEST_PERIODS = 3
_GRAM = 4


@dataclass
class ExaminedStep:
    """A step with its samples' scores. The arrays are empty if the samples are not recorded."""

    stage: StageHistory
    number: int
    """The step's number in the whole run, from 1."""
    loss_height: float
    norm_height: float
    """Both heights are in robust standard deviations above the usual level."""
    curves: dict[str, Rise]
    """The whole stage's loss and gradient norm, by name."""
    compared: Comparison | None
    repeats: dict[int, np.ndarray]
    """This maps the row of each sample that repeats itself to a mask of the repeated tokens."""
    outlier_score: np.ndarray
    """Each sample's deviation from its peers. One that repeats itself has at least `STANDS_OUT`."""
    is_explained: bool = False
    """Whether the step is high, and its outlying samples account for that."""

    @property
    def height(self) -> float:
        return max(self.loss_height, self.norm_height)

    @property
    def explained_height(self) -> float:
        return self.height if self.is_explained else 0


class Suspect(NamedTuple):
    """An outlying sample or, where its documents are known, one document's piece of it."""

    step: ExaminedStep
    sample: int
    piece: DocumentSpan | None
    loss: float
    outlier_score: float
    """A piece has its share of the sample's score."""


class Examiner:
    """Examines the steps of one stage, in their order."""

    def __init__(self, stage: StageHistory, loss: Rise, norm: Rise) -> None:
        self._stage, self._loss, self._norm = stage, loss, norm
        self._peers = Peers(stage, loss)
        self._tokens_left = dict.fromkeys([False, True], _MOST_TOKENS_TO_READ)  # by being high

    def at(self, step: int) -> ExaminedStep:
        """Examine a step, which counts from 0 within the stage."""
        heights = float(self._loss.deviations[step]), float(self._norm.deviations[step])
        number, compared = self._stage.first_step + step + 1, self._peers.compare(step)
        curves = {"loss": self._loss, "gradient norm": self._norm}
        found = ExaminedStep(self._stage, number, *heights, curves, compared, {}, np.empty(0))
        if compared is None:
            return found
        found.repeats = self._repeats(compared, is_high=found.height >= BUMP)
        self._score(step, found, compared)
        if found.height >= SPIKE and not found.is_explained:  # a whole source may be the cause
            self._score(step, found, self._peers.compare(step, by_source=False) or compared)
            if not found.is_explained:
                self._score(step, found, compared)
        return found

    def _score(self, step: int, found: ExaminedStep, compared: Comparison) -> None:
        """Score the samples. A low loss counts if the gradient norm rose, as easy text can do."""
        deviations, repeats = compared.deviations, list(found.repeats)
        outlier_score = abs(deviations) if found.norm_height >= BUMP else np.maximum(deviations, 0)
        outlier_score[repeats] = np.maximum(abs(deviations[repeats]), STANDS_OUT)
        found.compared, found.outlier_score, is_odd = (
            compared,
            outlier_score,
            outlier_score >= STANDS_OUT,
        )
        if found.loss_height >= BUMP:
            targets = compared.records["targets"]
            rise = self._loss.values[step] - self._loss.usual[step]
            explained = np.maximum(compared.excess, 0)[is_odd] @ targets[is_odd] / targets.sum()
            is_infinite = np.isinf(compared.records["loss"][is_odd]).any()
            found.is_explained = bool(is_infinite or explained >= _LEAST_EXPLAINED * rise)
        elif found.norm_height >= BUMP:  # a large batch always has some odd samples
            found.is_explained = bool(is_odd.mean() > _MORE_ODD_THAN_USUAL * compared.usually_odd)

    def _repeats(self, compared: Comparison, *, is_high: bool) -> dict[int, np.ndarray]:
        """Find the samples that repeat one phrase, which can do harm whatever their loss."""
        samples = self._stage.samples
        if samples is None or self._tokens_left[is_high] <= 0:
            return {}
        self._tokens_left[is_high] -= len(compared.ids) * max(samples.longest, 1024)
        trained = np.flatnonzero(compared.records["targets"]).tolist()
        trained = [row for row in trained if not samples.is_lost(compared.ids[row])]
        rows = fetching_ahead(samples, trained, lambda row: [compared.ids[row]])
        found = {row: repeated_tokens(samples.tokens(compared.ids[row])) for row in rows}
        return {row: tokens for row, tokens in found.items() if tokens is not None}


def repeated_tokens(tokens: np.ndarray) -> np.ndarray | None:
    """If the sample mostly repeats one phrase, return a mask of the tokens that do.

    The periods to try are the distances at which the n-gram in its middle comes again.
    """
    middle, longest = len(tokens) // 2, len(tokens) // _FEWEST_PERIODS
    if longest < _GRAM:
        return None
    periods = 1 + np.flatnonzero(tokens[middle + 1 : middle + 1 + longest] == tokens[middle])
    for offset in range(1, _GRAM):
        if len(periods):
            periods = periods[tokens[middle + periods - offset] == tokens[middle - offset]]
    for period in periods[:8].tolist():
        is_same = tokens[period:] == tokens[:-period]
        if is_same.mean() >= _REPEATED:
            return np.concatenate([is_same[:period], is_same])
    return None


def suspects_in(step: ExaminedStep, row: int) -> list[Suspect]:
    """Divide an outlier's score among its documents, by the losses of their tokens.

    A document that only shares a slice with an odd one is left out: it is far less odd, in sum or
    for each token.
    """
    assert step.compared is not None
    sample, record = int(step.compared.ids[row]), step.compared.records[row]
    samples, loss, outlier_score = (
        step.stage.samples,
        float(record["loss"]),
        float(step.outlier_score[row]),
    )
    if samples is None or samples.is_lost(sample):
        return [Suspect(step, sample, None, loss, outlier_score)]
    slices = samples.positions(sample) * SLICES // samples.seq_len(sample)
    losses = unpack_slices(record["slices"])[slices]
    if (repeats := step.repeats.get(row)) is not None:
        by_token = repeats & ~np.isnan(losses[: len(repeats)])  # masked tokens did no harm
    else:
        excess = step.compared.excess[row]
        usual = loss - excess if np.isfinite(loss) else 0
        by_token = np.nan_to_num(np.sign(excess) * (losses - usual))
    pieces = samples.pieces(sample)
    sums = np.array([max(by_token[piece.start : piece.stop].sum(), 1e-9) for piece in pieces])
    if repeats is not None and sums.sum() < len(repeats) / 4:
        return []
    levels = sums / [piece.stop - piece.start for piece in pieces]
    kept = (sums >= sums.max() / 3) & (levels >= levels[sums.argmax()] / 2)
    return [
        Suspect(step, sample, pieces[n], loss, outlier_score * sums[n] / sums[kept].sum())
        for n in np.flatnonzero(kept)
    ]
