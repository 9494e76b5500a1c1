"""What the planner needs from an order, and the order that someone else has fixed."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from d3ds.errors import D3dsError
from d3ds.order.segments import Segments
from d3ds.order.state import OrderState
from d3ds.order.steering import Steering
from d3ds.window import Arrays

_EPOCHS_COUNTED = 1000


@dataclass(frozen=True)
class Draw:
    """The samples of one window, as they were drawn."""

    samples: np.ndarray
    """[steps, candidates]. With a pool, slot j of a batch of B has every B-th column from j on."""
    state: OrderState
    """The state after the draw. Its cursors have not marked these samples."""
    arrays: Arrays = field(default_factory=dict)
    """What the store should keep of the draw."""
    cache_key: str | None = None
    """Identifies the draw where its samples cannot, as they depend on rounding."""


class Order(ABC):
    """Draws the samples of one window after another, whatever the ranks and micro-batches are."""

    segments: Segments
    steps: int | None
    """The length of the stage, where it is known."""
    oversample: int = 1
    """How many samples a selector has drawn for each that is trained."""
    epoch: int | None = None
    """The number of samples in an epoch, if every sample is drawn once in each."""
    steering: Steering | None = None
    unmixed: bool = False
    """Whether each batch holds samples of one source."""

    @abstractmethod
    def draw(self, state: OrderState, start: int, stop: int, pool: int = 1) -> Draw:
        """Draw the window that begins at `start`. It may end before `stop`.

        A window has one batch size, and does not cross the end of an epoch, so that no policy can
        move a sample into another epoch. A batch that spans two epochs is a window by itself.
        """

    def begin(self, state: OrderState, step: int = 0) -> OrderState:
        """Take up these settings: as a new stage at step 0, or else as an amendment."""
        return state

    def after(self, state: OrderState, ids: np.ndarray) -> OrderState:
        """Mark these samples as trained."""
        return state

    def skip(self, state: OrderState, start: int, stop: int) -> OrderState:
        """Return the state after these steps, had they been trained as drawn, with no pool."""
        return state

    def left_in_epoch(self, state: OrderState) -> int | None:
        """Count the samples of the current epoch that are still due, if the cursors tell."""
        return None

    def count_windows(self, start: int, stop: int, length: int) -> int:
        """Count the windows of these steps. Beyond a thousand epochs it is an estimate."""
        windows = 0
        for steps in self.segments.of_one_size(start, stop):
            step, own = steps.start, 0
            for _ in range(2 * _EPOCHS_COUNTED):
                if step < steps.stop:
                    end = self._window_end(step, steps.stop, self._left_by_count(step))
                    step, own = end, own - (step - end) // length
            windows += own * len(steps) // (step - steps.start)
        return windows

    def first_window(self, length: int) -> int:
        """Return the steps in a new run's first window, of at most `length`."""
        end = self._window_end(0, length, self.epoch)
        return end if self.steering is None else min(end, self.steering.window_end(0, 0))

    def _left_by_count(self, step: int) -> int | None:
        drawn = self.segments.samples(0, step) * self.oversample
        return self.epoch and self.epoch - drawn % self.epoch

    def _window_end(self, start: int, stop: int, left_in_epoch: int | None) -> int:
        stop = self.segments.of_one_size(start, stop)[0].stop
        if left_in_epoch is None:
            return stop
        return min(stop, start + max(left_in_epoch // self._width(start), 1))

    def _width(self, step: int) -> int:
        """Return the number of samples that this step draws, not counting a pool's."""
        return self.segments.at(step).batch_size * self.oversample


@dataclass
class FixedOrder(Order):
    """An order that a function gives: a user's own, a stream's or another run's."""

    batches: Callable[[int, int], np.ndarray]
    """Maps `start` and `stop` to the sample ids of those steps, one batch to a row."""
    segments: Segments
    steps: int | None = None
    oversample: int = 1
    epoch: int | None = None

    def draw(self, state: OrderState, start: int, stop: int, pool: int = 1) -> Draw:
        end, width = self._window_end(start, stop, self._left_by_count(start)), self._width(start)
        samples = np.asarray(self.batches(start, end))
        if samples.shape[1:] != (width,) or samples.dtype.kind not in "iu" or not len(samples):
            raise D3dsError(
                f"order.batches({start}, {end}) should give {end - start} rows of {width} sample "
                f"ids, and gave {samples.dtype} of shape {samples.shape}"
            )
        return Draw(samples.astype(np.int64, copy=False), state)
