"""Following a batch size that changes, in a loop that was set up for the full size."""

from d3ds.backends.base import Backend
from d3ds.errors import D3dsError
from d3ds.order.segments import Segments


class BatchSizer:
    """Splits each step's batch into micro-batches, and tells the backend.

    A plain `for` loop may count micro-batches to find a step's end. So there their number stays
    and they shrink, where the batch divides that way. Otherwise a step takes as few as it can.
    """

    def __init__(self, backend: Backend, segments: Segments) -> None:
        self._backend, self._segments = backend, segments
        self._full = self._current = backend.batch_size, backend.micro_batch_size
        self._passes = backend.batch_size // (backend.micro_batch_size * backend.data_ranks)

    def check(self, start: int, stop: int, keeps_passes: bool) -> None:
        """Refuse a size that the ranks, or a fixed number of passes, cannot share evenly."""
        ranks = self._backend.data_ranks
        for steps in self._segments.of_one_size(start, stop):
            size = self._segments.at(steps.start).batch_size
            if size % (unit := ranks * (self._passes if keeps_passes else 1)):
                passes = f" x {self._passes} micro-batches" if unit > ranks else ""
                raise D3dsError(
                    f"batch_ramp: step {steps.start + 1} has {size} samples, which do not divide "
                    f"by {ranks} ranks{passes}. Make its start and increment multiples of {unit}"
                )

    def micro_batches(self, start: int, stop: int) -> int:
        """Count this rank's micro-batches in these steps of a plain `for` loop."""
        total = 0
        for segment, steps in self._segments.between(start, stop):
            micro = self._micro_batch_size(segment.batch_size, keeps_passes=True)
            total += steps * segment.batch_size // (micro * self._backend.data_ranks)
        return total

    def resize(self, step: int, keeps_passes: bool) -> None:
        size = self._segments.at(step).batch_size
        if self._backend.batch_size != self._current[0]:
            raise D3dsError("the engine's batch size has changed since attach; attach again")
        self._set(size, self._micro_batch_size(size, keeps_passes))

    def restore(self) -> None:
        """Leave the engine as it was set up, for whoever uses it next."""
        self._set(*self._full)

    def _set(self, size: int, micro: int) -> None:
        if (size, micro) != self._current:
            self._backend.set_batch_size(size, micro)
            self._current = size, micro

    def _micro_batch_size(self, size: int, keeps_passes: bool) -> int:
        share = size // self._backend.data_ranks
        if keeps_passes and share % self._passes == 0:
            return share // self._passes
        return next(micro for micro in range(self._full[1], 0, -1) if share % micro == 0)
