"""What an order is, and how it is cut into windows."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np


class Order(Protocol):
    """Maps a step to sample ids by random access, whatever the ranks and micro-batches are."""

    @property
    def epoch(self) -> int | None:
        """After how many samples each has been drawn once, where that is so."""

    def batches(self, start: int, stop: int) -> np.ndarray:
        """The sample ids [stop - start, batch size] of these steps, counted from 0."""


@dataclass(frozen=True)
class From:
    """Another order from step `first` on, with no regard for its epochs."""

    order: Order
    first: int
    epoch = None

    def batches(self, start: int, stop: int) -> np.ndarray:
        return self.order.batches(self.first + start, self.first + stop)


def window_end(start: int, length: int, batch_size: int, epoch: int | None, offset: int = 0) -> int:
    """The step after the window that begins at `start`.

    No window crosses the end of an epoch, so no order can move a sample into another epoch.
    A batch that spans two epochs is a window by itself. Epochs end at draw -`offset`, and every
    `epoch` draws from there.
    """
    if epoch is None:
        return start + length
    epoch_end = ((start * batch_size + offset) // epoch + 1) * epoch - offset
    return min(start + length, max(epoch_end // batch_size, start + 1))


def count_windows(
    start: int, stop: int, length: int, batch_size: int, epoch: int | None, offset: int = 0
) -> int:
    windows = 0
    while start < stop:
        stretch = window_end(start, stop - start, batch_size, epoch, offset) - start
        windows, start = windows + -(-stretch // length), start + stretch
    return windows
