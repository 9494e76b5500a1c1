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


def release(cursor: Cursor, source: Source) -> Cursor:
    """Give up what is still reserved in the current epoch, so that any cut may train it."""
    holders = [o for o in cursor.others if o.reserved.stop > o.offset and _reserves_now(o)]
    if not holders:
        return cursor
    cursors = [cursor, *cursor.others]
    for holder in holders:
        cursors = [_without_passed(each, source, holder) for each in cursors]
    return replace(cursors[0], others=tuple(cursors[1:]), scan=0)


def release_all(cursor: Cursor, source: Source) -> Cursor:
    """Also give up the reservations in later epochs, which no cursor has passed over yet."""
    cursor = release(cursor, source)
    others = (o if _reserves_now(o) else replace(o, reserved=range(0)) for o in cursor.others)
    return replace(cursor, others=tuple(others))


def _reserves_now(cursor: Cursor) -> bool:
    return cursor.reserved.start // cursor.size == cursor.epoch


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
        # Coarser reservations take their share of these places too.
        count = math.ceil(share * needed / free * (1 if free == 1 else 1.1))
        reserved = range(first, min(first + count, end))
        others = [*(o for o in others if o is not later), replace(later, reserved=reserved)]
        free = max(free * (1 - len(reserved) / size), 0.01)
    return replace(cursor, others=tuple(others))


def _without_passed(cursor: Cursor, source: Source, holder: Cursor) -> Cursor:
    """Unmark the places that `cursor` has passed over because `holder` had reserved them."""
    kept = range(holder.reserved.start, max(holder.offset, holder.reserved.start))
    if (cursor.cut, cursor.seed) == (holder.cut, holder.seed):
        return replace(cursor, reserved=kept or range(0))
    first = cursor.epoch * cursor.size
    if cursor.cut >= holder.cut or cursor.offset <= first:
        return cursor
    assert source.overlaps is not None
    ahead = cursor.ahead | BitMap64(range(first, cursor.offset))
    for start in range(kept.stop, holder.reserved.stop, LONGEST_SCAN):
        places = np.arange(start, min(start + LONGEST_SCAN, holder.reserved.stop))
        _, samples = source.overlaps(
            holder.samples_at(places, cursor.epoch), holder.cut, cursor.cut
        )
        ahead -= as_bitmap(cursor.places_of(samples, cursor.epoch))
    return replace(cursor, offset=first, ahead=ahead)
