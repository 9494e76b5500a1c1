"""The cursors of a scheduler's state from before version 3, which held none.

Those releases drew by random access, so the step tells what was drawn. This repeats their draws and
marks them. It serves `attach` and Trainer, whose runs could not be amended and may have no store.
"""

import base64
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from math import floor
from typing import Any

import numpy as np
from numcodecs import Zstd

from d3ds.config.order import MixConfig
from d3ds.order.mixture import Mixture
from d3ds.order.shuffle import shuffled
from d3ds.order.state import JointEpoch, OrderState, Tilts
from d3ds.order.static import arrange
from d3ds.order.weights import weights_by_step
from d3ds_kernels.hashing import key_of

_DRAWS_AT_ONCE = 1 << 22


def order_state(order: Mixture, saved: dict[str, Any]) -> OrderState:
    """Return the state of `order` with all marked that the `saved` state has trained."""
    window, step = saved["position"]["window"], saved["position"]["step"]
    first, rows = window["first_step"], window["samples"]
    state = order.begin(OrderState())
    if saved.get("pool"):  # it counted each sample's turns before the window
        turns = np.frombuffer(Zstd().decode(base64.b64decode(saved["pool"]["turns"])), np.int8)
        for number, total in enumerate(saved["pool"]["totals"]):
            source = order.sources[number]
            ids = order.first_ids[number] + source.drawable_samples()
            epoch = total // max(len(ids), 1)
            is_ahead = turns[ids] != np.array(epoch).astype(np.int8)
            cursor = state.cursors[source.key].skip(source, epoch * len(ids))
            state = order.after(state.with_cursors({source.key: cursor}), ids[is_ahead])
        state = order.after(state, np.array(rows[: step - first], np.int64))
    elif not order.order.is_curriculum:
        # The window's untrained samples are marked as they are trained.
        untrained = np.array(rows[step - first :], np.int64)
        for ids in _less(_drawn(order, window, first + len(rows)), untrained):
            state = order.after(state, ids)
    return with_tilts(order, with_joint_epoch(order, state), window["memory"])


def with_joint_epoch(order: Mixture, state: OrderState) -> OrderState:
    """Find the joint epoch of cursors that were rebuilt from trained samples."""
    if state.joint is None:
        return state
    listed = [source for source in order.sources if source.is_listed]
    latest = max(state.cursors[source.key].epoch for source in listed)
    epochs = {s.key: min(state.cursors[s.key].first_open_epoch(s), latest) for s in listed}
    return replace(state, joint=JointEpoch(epochs))


def with_tilts(
    order: Mixture, state: OrderState, memory: dict[str, Any], amended_at: Sequence[int] = ()
) -> OrderState:
    """Take over what steering has learnt, which those releases kept in a window's `memory`."""
    if order.steering is None or "mix_log_weights" not in memory:
        return state
    shares = order.segments.at(0).weights / order.segments.at(0).weights.sum()
    triples = zip(order.sources, memory["mix_log_weights"], shares, strict=False)
    logs = {source.key: log - np.log(share) for source, log, share in triples if share}
    last_move = int(memory["mix_since"][0])
    began = max(step for step in (0, *amended_at) if step <= last_move)  # anew at an amendment
    return replace(state, tilts=Tilts(logs, began, last_move))


def _less(pieces: list[Iterator[np.ndarray]], ids: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the pieces, with one occurrence of each of `ids` taken out."""
    for piece in (piece for own in pieces for piece in own):
        left, counts = np.unique(ids, return_counts=True)
        found, turns = np.unique(piece, return_counts=True)
        _, here, there = np.intersect1d(found, left, assume_unique=True, return_indices=True)
        shared = np.minimum(turns[here], counts[there])
        turns[here] -= shared
        counts[there] -= shared
        ids = np.repeat(left, counts)
        yield np.repeat(found, turns)


def _drawn(order: Mixture, window: dict[str, Any], steps: int) -> list[Iterator[np.ndarray]]:
    """Return all that was drawn in the first `steps` steps, in pieces."""
    width = order.segments.at(0).batch_size * order.oversample
    if not order.order.needs_scores:
        return _unarranged(order, window, steps * width)
    # A static order arranged the draws of each epoch, or with weights those of the whole run.
    assert order.scores is not None
    total = (order.steps or 2**40) * width
    sizes, blocks = _sizes_and_weights(order)
    length = sum(sizes) if [weights for _, weights in blocks] == [sizes] else total
    epoch, count = divmod(steps * width, length)
    ids = _in_drawn_order(order, epoch * length, min((epoch + 1) * length, total))
    arranged = ids[arrange(order.scores()[ids], order.order, key_of("order", order.seed, epoch))]
    return [*_unarranged(order, window, epoch * length), iter([arranged[:count]])]


def _unarranged(order: Mixture, window: dict[str, Any], draws: int) -> list[Iterator[np.ndarray]]:
    if _was_one_shuffle(order):
        return [(_from_shuffle(order, piece) for piece in _pieces(draws))]
    counts = window["memory"].get("mix_drawn") or _counts(order, draws)
    return [map(partial(_from_source, order, n), _pieces(count)) for n, count in enumerate(counts)]


def _in_drawn_order(order: Mixture, start: int, stop: int) -> np.ndarray:
    if _was_one_shuffle(order):
        return _from_shuffle(order, np.arange(start, stop))
    width = order.segments.at(0).batch_size * order.oversample
    steps = range(start // width, -(-stop // width) + 1)
    counts = np.array([_counts(order, step * width) for step in steps]).T
    ids = [_from_source(order, n, np.arange(own[0], own[-1])) for n, own in enumerate(counts)]
    rows = [np.repeat(steps[:-1], np.diff(own)) for own in counts]
    by_step = np.concatenate(ids)[np.argsort(np.concatenate(rows), kind="stable")]
    return by_step[start % width :][: stop - start]


def _was_one_shuffle(order: Mixture) -> bool:
    return order.mix == MixConfig() and order.sources[0].subset is None


def _from_shuffle(order: Mixture, draws: np.ndarray) -> np.ndarray:
    return shuffled(draws, int(order.first_ids[-1]), key_of("shuffle", order.seed))


def _from_source(order: Mixture, number: int, draws: np.ndarray) -> np.ndarray:
    source = order.sources[number]
    places = shuffled(draws, max(source.drawable, 1), key_of("stream", order.seed, source.key))
    samples = places if source.subset is None else np.flatnonzero(source.subset)[places]
    return np.asarray(order.first_ids[number] + samples)


def _sizes_and_weights(order: Mixture) -> tuple[list[int], list[tuple[int, list[float]]]]:
    """Return the samples that each source could give, and the weights by step."""
    sizes = [source.drawable for source in order.sources]
    blocks = weights_by_step(order.mix, [source.name for source in order.sources], sizes)
    return sizes, [
        (step, [weight if size else 0 for weight, size in zip(weights, sizes, strict=True)])
        for step, weights in blocks
    ]


def _counts(order: Mixture, draws: int) -> list[int]:
    """Count each source's samples among the first `draws`."""
    width, (_, blocks) = (
        order.segments.at(0).batch_size * order.oversample,
        _sizes_and_weights(order),
    )
    ends = [min(step * width, draws) for step, _ in blocks[1:]]
    by_block = [
        _apportion(end - start, weights)
        for (_, weights), start, end in zip(blocks, [0, *ends], [*ends, draws], strict=True)
    ]
    return list(map(sum, zip(*by_block, strict=True)))


def _apportion(total: int, weights: Sequence[float]) -> list[int]:
    if len(weights) == 1 or total == 0:
        return [total] + [0] * (len(weights) - 1)
    half = len(weights) // 2
    left, right = Fraction(sum(weights[:half])), Fraction(sum(weights[half:]))
    to_left = floor(total * left / (left + right) + Fraction(1, 2))
    return _apportion(to_left, weights[:half]) + _apportion(total - to_left, weights[half:])


def _pieces(count: int) -> Iterator[np.ndarray]:
    for start in range(0, count, _DRAWS_AT_ONCE):
        yield np.arange(start, min(start + _DRAWS_AT_ONCE, count))
