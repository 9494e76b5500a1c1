"""Taking the state that earlier settings have left into a new stage, or into an amendment."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from d3ds.console import log
from d3ds.order.cursor import Cursor
from d3ds.order.reserving import fits_reservations, release
from d3ds.order.segments import ENDLESS
from d3ds.order.source import Source
from d3ds.order.state import JointEpoch, OrderState
from d3ds.rows import samples_of
from d3ds_kernels.hashing import key_of


def cursors_for(
    sources: Sequence[Source], state: OrderState, seed: int, is_new_stage: bool, reserves: bool
) -> dict[str, Cursor]:
    """Give each source that is drawn a cursor of its cut, which knows what has been trained."""
    cursors = state.cursors.copy()
    for source in (source for source in sources if source.is_drawn):
        # The key keeps the shuffles of equally large sources apart, so a lone source needs none.
        names = [source.key] if len(sources) > 1 else []
        fresh = Cursor(seed, key_of("shuffle", seed, *names), source.size, source.cut)
        if (before := state.cursors.get(source.key)) is None:
            former = state.cursors.get(source.former_key or "")
            before = fresh if former is None else replace(former, cut=source.cut)
        before = _without_shifts_in_the_way(before, source)
        cursor = before.switched_to(fresh)
        if not (reserves and fits_reservations(cursor)):
            cursor = release(cursor, source)
        elif cursor.others and cursor.first_open_epoch(source) > cursor.epoch:
            cursor = release(cursor, source, cursor.epoch + 1)  # or the epoch would seem to be over
        shifted = _shifted_epochs(before.shifted, cursor.first_untouched_epoch(), source.shifts)
        cursors[source.key] = replace(cursor, scan=0, horizon=0, shifted=shifted)
    if is_new_stage:  # also for the other sources, which an amendment may yet have it replay
        cursors = {key: replace(own, trained_earlier=own.trained) for key, own in cursors.items()}
    return cursors


def _without_shifts_in_the_way(cursor: Cursor, source: Source) -> Cursor:
    """End a shifted epoch under another cut, or scores. Neither can tell what it has trained."""
    if cursor.cut == source.cut and not source.is_tied_to_cut:
        return cursor
    epoch = cursor.first_untouched_epoch()
    if max(cursor.epoch, cursor.shifted.start) < min(epoch, cursor.shifted.stop):
        log.warning(
            "the source '%s' begins a new epoch, as its samples were shifted in this one, and no "
            "longer can be",
            source.name,
        )
        cursor = cursor.at_epoch(epoch)
    return replace(cursor, shifted=range(0))


def _shifted_epochs(so_far: range, untouched: int, shifts: bool) -> range:
    """Start or stop shifting at the first untouched epoch, so that each keeps one set of cuts."""
    start = max(untouched, 1)
    if so_far and so_far.start < start <= so_far.stop:
        start = so_far.start
    elif not shifts:
        return so_far if so_far.stop < start else range(0)
    return range(start, ENDLESS if shifts else untouched)


def joint_epoch_for(
    sources: Sequence[Source], state: OrderState, cursors: dict[str, Cursor], is_new_stage: bool
) -> JointEpoch | None:
    """Return the epoch that sources without weights go on in, or None if they are out of step."""
    listed = [source for source in sources if source.is_listed]
    known = state.joint.epochs if state.joint else {}
    going_on = [source for source in listed if source.key in known]
    is_out_of_step = state.is_out_of_step
    if is_new_stage:
        has_begun = any(source.key in state.cursors for source in listed)
        is_out_of_step = len(listed) > 1 and has_begun and going_on != listed
    if is_out_of_step:
        return None
    has_ended = all(cursors[s.key].first_open_epoch(s) > known[s.key] for s in going_on)
    return JointEpoch({source.key: known[source.key] + has_ended for source in going_on})


def still_drawn(sources: Sequence[Source], first_ids: np.ndarray, pieces: list[int]) -> list[int]:
    """Drop the pieces of samples that are now excluded, or whose source was removed."""
    ids = np.array(pieces, np.int64)
    samples, is_kept = samples_of(ids), np.zeros(len(ids), bool)
    owners = np.searchsorted(first_ids, samples, side="right") - 1
    for number in np.unique(owners):
        source, is_own = sources[number], owners == number
        own = samples[is_own] - first_ids[number]
        is_kept[is_own] = source.is_drawn & source.is_in_subset(own) & ~source.is_excluded(own)
    return list(ids[is_kept].tolist())
