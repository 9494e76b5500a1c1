"""Keeping long samples whole for a later stage, while a stage trains on short ones.

Short samples that are drawn at random soon touch nearly every long one. So the cursor of each
coarser cut reserves its next places, and finer cuts pass over the samples that overlap those.
"""

import math
from dataclasses import replace

import numpy as np
from pyroaring import BitMap64

from d3ds.order.cursor import LONGEST_SCAN, Cursor, as_bitmap
from d3ds.order.source import Source
from d3ds_kernels.hashing import key_of


def reserve(cursor: Cursor, source: Source, count: int) -> Cursor:
    """Reserve what later cuts need, as far as a stage that draws `count` samples leaves room.

    The places lie in the epoch in which that stage ends.
    """
    if not source.later_cuts or not count:
        return cursor
    end = cursor.skip(source, count, estimate=True)
    epoch, left = end.epoch, end.left(source, end.epoch, estimate=True)
    margin = 1 if cursor.stride(estimate=True) == 1 else 1.02  # for the estimates' error
    needed = margin * (cursor.left(source, epoch, estimate=True) - left)
    share = 1.0
    while share > 0.01:
        reserving = _with_reservations(cursor, source, epoch, share)
        if reserving.left(source, epoch, estimate=True) >= needed:
            return reserving
        share *= 0.95
    return cursor


def release(cursor: Cursor, source: Source, until: float = math.inf) -> Cursor:
    """Give up the reservations in the epochs before `until`, so that any cut may train them."""

    def is_given_up(holder: Cursor) -> bool:
        return bool(holder.reserved) and holder.reserved.start < until * holder.size

    cursors = [cursor, *cursor.others]
    if not (holders := list(filter(is_given_up, cursors))):
        return cursor
    for holder in holders:
        if holder.reserved.start // holder.size == cursor.epoch:  # else none was passed over yet
            cursors = [_without_passed(each, source, holder) for each in cursors]
    own, *others = (replace(c, reserved=range(0)) if is_given_up(c) else c for c in cursors)
    return replace(own, others=tuple(others), scan=0)


def fits_reservations(cursor: Cursor) -> bool:
    """Tell whether a stage with this cursor could still release the reservations later."""
    return all(_passes_over(cursor, other) for other in cursor.others if other.reserved)


def _passes_over(cursor: Cursor, holder: Cursor) -> bool:
    """Tell whether `cursor` is known to have marked nothing when `holder` made its reservation.

    Only then can its marks on the reserved samples be taken back.
    """
    first = holder.reserved.start // holder.size * cursor.size
    is_coarser = cursor.cut > holder.cut and cursor.seed == holder.seed
    return cursor.cut < holder.cut or (is_coarser and first in cursor.reserved)


def _with_reservations(cursor: Cursor, source: Source, epoch: int, share: float) -> Cursor:
    """Reserve `share` of what each later cut needs, where no finer cut has begun `epoch`."""
    others, free = list(cursor.others), 1.0
    for cut, (size, needed) in sorted(source.later_cuts.items(), reverse=True):
        fresh = Cursor(cursor.seed, key_of(cursor.shuffle, *cut), size, cut).at_epoch(cursor.epoch)
        later = next((o for o in others if (o.cut, o.seed) == (cut, cursor.seed)), fresh)
        has_finer = any(o.cut < cut and o.has_marks(epoch) for o in (cursor, *others))
        if has_finer or later.reserved.stop > cursor.epoch * size:
            continue
        first, end = later.open_places(epoch)
        if later.has_marks(epoch):  # reserving the first place would tell `_passes_over` otherwise
            first = max(first, epoch * size + 1)
        # Coarser reservations take their share of these places too.
        count = math.ceil(share * needed / free * (1 if free == 1 else 1.1))
        reserved = range(first, min(first + count, end))
        others = [*(o for o in others if o is not later), replace(later, reserved=reserved)]
        free = max(free * (1 - len(reserved) / size), 0.01)
    return replace(cursor, others=tuple(others))


def _without_passed(cursor: Cursor, source: Source, holder: Cursor) -> Cursor:
    """Unmark the places that `cursor` has passed over because `holder` had reserved them."""
    first = cursor.epoch * cursor.size
    if not cursor.has_marks(cursor.epoch) or not _passes_over(cursor, holder):
        return cursor
    assert source.overlaps is not None
    ahead = cursor.ahead | BitMap64(range(first, max(cursor.offset, first)))
    for start in holder.reserved[::LONGEST_SCAN]:
        places = np.arange(start, min(start + LONGEST_SCAN, holder.reserved.stop))
        theirs = holder.samples_at(places, cursor.epoch)
        passed = cursor.places_of(source.overlaps(theirs, holder.cut, cursor.cut)[1], cursor.epoch)
        if cursor.cut > holder.cut:  # its own reservation came first
            passed = passed[~cursor.is_reserved(passed)]
        ahead -= as_bitmap(passed)
    return replace(cursor, offset=first, ahead=ahead)
