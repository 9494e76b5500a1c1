"""The first half of a draw: which source fills each slot of a batch.

Sources without weights are shuffled together through a joint epoch. With weights, each step takes
its share of each source. Both can be counted without drawing a sample.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from d3ds.order import shares
from d3ds.order.segments import Segment, Segments
from d3ds.order.shuffle import permute
from d3ds.order.source import Source
from d3ds.order.state import JointEpoch, OrderState
from d3ds_kernels.hashing import key_of

_COUNTED_AT_ONCE = 1 << 22


class ShuffledSlots:
    """Fills slots as one uniform shuffle of all due samples would."""

    def __init__(self, sources: Sequence[Source], seed: int) -> None:
        self._sources, self._seed = sources, seed

    def joint_epoch(self, state: OrderState, step: int, estimate: bool = False) -> JointEpoch:
        """Return the current joint epoch with its quotas counted, or the next if it has ended."""
        joint = state.joint
        assert joint is not None
        while joint.quotas is None or joint.drawn == sum(joint.quotas):
            ended = joint.quotas is not None
            epochs = {key: epoch + ended for key, epoch in joint.epochs.items()}
            joint = JointEpoch(*self.due(state, epochs, estimate), step)
        return joint

    def due(
        self, state: OrderState, epochs: dict[str, int], estimate: bool = False
    ) -> tuple[dict[str, int], list[int]]:
        """Count each source's due samples in its epoch. Also return `epochs`, completed."""
        epochs, counts = epochs.copy(), [0] * len(self._sources)
        for number, source in enumerate(self._sources):
            if source.is_listed:
                cursor = state.cursors[source.key]
                if source.key not in epochs:
                    epochs[source.key] = cursor.first_open_epoch(source)
                counts[number] = cursor.left(source, epochs[source.key], estimate)
        return epochs, counts

    def sources_of(self, joint: JointEpoch, count: int) -> np.ndarray:
        """Return the source of each of the next `count` slots, all within the epoch."""
        assert joint.quotas is not None
        ends = np.cumsum(joint.quotas)
        if np.count_nonzero(joint.quotas) == 1:
            return np.full(count, np.argmax(joint.quotas))
        key = key_of("sources", self._seed, joint.first_step, max(joint.epochs.values()))
        places = permute(np.arange(joint.drawn, joint.drawn + count), ends[-1], key)
        return np.searchsorted(ends, places, side="right")

    def counts(self, joint: JointEpoch, count: int) -> np.ndarray:
        """Count each source's slots among the next `count`, all within the epoch."""
        assert joint.quotas is not None
        if count == sum(joint.quotas) or np.count_nonzero(joint.quotas) == 1:
            return np.minimum(joint.quotas, count)
        counts = np.zeros(len(self._sources), np.int64)
        for done in range(0, count, _COUNTED_AT_ONCE):
            later = replace(joint, drawn=joint.drawn + done)
            slots = self.sources_of(later, min(count - done, _COUNTED_AT_ONCE))
            counts += np.bincount(slots, minlength=len(counts))
        return counts

    def skip(self, joint: JointEpoch, count: int, estimate: bool) -> tuple[np.ndarray, JointEpoch]:
        """Count each source's slots among the next `count`. Only an estimate can span epochs."""
        assert joint.quotas is not None
        beyond = max(joint.drawn + count - sum(joint.quotas), 0)
        if not estimate:
            assert not beyond
            return self.counts(joint, count), replace(joint, drawn=joint.drawn + count)
        quotas = np.array(joint.quotas, float)
        sizes = np.array([source.drawable * source.is_listed for source in self._sources])
        counts = (count - beyond) * quotas / quotas.sum() + float(beyond) * sizes / sizes.sum()
        passes = -(-beyond // int(sizes.sum()))
        return np.round(counts), JointEpoch({key: n + passes for key, n in joint.epochs.items()})


class WeightedSlots:
    """Fills each step's slots by the weights of its segment.

    Args:
        unmixed: Whether to fill whole batches, each from one source.
    """

    def __init__(
        self, sources: Sequence[Source], segments: Segments, oversample: int, unmixed: bool
    ) -> None:
        self._sources, self._segments = sources, segments
        self._oversample, self._unmixed = oversample, unmixed

    def counts(
        self,
        state: OrderState,
        steps: range,
        steered: np.ndarray | None = None,
        each_step: bool = True,
    ) -> tuple[np.ndarray, list[int]]:
        """Count each source's slots, as [steps or segments, sources]. Also return new phases."""
        size = len(self._sources)
        phases = state.phases[:] if len(state.phases) == 2 * size else shares.first_phases(2 * size)
        rows = [np.zeros((0, size), np.int64)]
        for segment, length in self._segments.between(steps.start, steps.stop):
            width = segment.batch_size * self._oversample
            unit = width if self._unmixed else 1
            ends = np.arange(length + 1) if each_step else np.array([0, length], object)
            weights = np.concatenate(self._parts(segment, state, steered))
            counts = shares.split(ends * (width // unit), weights, phases)
            rows.append(unit * np.diff(counts[:, :size] + counts[:, size:], axis=0))
        return np.concatenate(rows), phases

    def expected(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each source's expected draws in these steps: as the stage's own, and replayed."""
        draws = np.zeros((2, len(self._sources)))
        for segment, steps in self._segments.between(start, stop):
            samples = float(steps * segment.batch_size * self._oversample)
            draws += samples * np.array(self._parts(segment, OrderState(), None))
        return draws[0], draws[1]

    def _parts(
        self, segment: Segment, state: OrderState, steered: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each source's share as one of the stage's own, and as a replayed one."""
        own = segment.weights if steered is None else steered
        if not segment.replay:
            return own / own.sum(), np.zeros(len(own))
        # Steering decides how far a stage reads its sources, so the cursors' counts come first.
        earlier = expected = np.array([s.replay_weight * bool(s.drawable) for s in self._sources])
        if state.cursors:
            counted = [
                state.cursors[s.key].trained_earlier if s.is_drawn else 0 for s in self._sources
            ]
            earlier = np.where(expected > 0, counted, 0)
        earlier, share = earlier if earlier.any() else expected, float(segment.replay)
        return (1 - share) * own / own.sum(), share * earlier / earlier.sum()
