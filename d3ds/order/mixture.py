"""The order of map-style sources. `d3ds train`, `attach`, Trainer and the samplers draw here."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cache, cached_property, partial

import numpy as np

from d3ds.config.order import MixConfig, OrderConfig
from d3ds.console import log
from d3ds.order.base import Draw, Order
from d3ds.order.beginning import cursors_for, joint_epoch_for, still_drawn
from d3ds.order.by_score import Curriculum, Group, StaticOrder
from d3ds.order.reserving import release, reserve
from d3ds.order.segments import ENDLESS, ByStep, Segments
from d3ds.order.slots import ShuffledSlots, WeightedSlots
from d3ds.order.source import Source
from d3ds.order.state import JointEpoch, OrderState, Tilts
from d3ds.order.steering import Steering
from d3ds.order.weights import source_weights
from d3ds.rows import samples_of
from d3ds.store.reader import MIX_WEIGHTS


@dataclass(eq=False)
class Mixture(Order):
    """Draws from sources whose sample ids follow one another.

    A draw has two halves. `slots` finds the source of each slot of a batch. That source's cursor
    then gives a due sample for it, or several with a pool, unless scores choose among them.
    """

    sources: Sequence[Source]
    batch_sizes: ByStep[int]
    steps: int | None = None
    seed: int = 0
    oversample: int = 1
    mix: MixConfig = field(default_factory=MixConfig)
    order: OrderConfig = field(default_factory=OrderConfig)
    scores: Callable[[], np.ndarray] | None = None
    """Reads each sample's score. Only the process that draws calls it."""
    replay: ByStep[Fraction] = ((0, Fraction(0)),)
    pieces: ByStep[int] = ((0, 1),)
    unmixed: bool = False

    def __post_init__(self) -> None:
        self.first_ids = np.cumsum([0, *(source.size for source in self.sources)])
        self.size = sum(source.drawable for source in self.sources if source.is_listed)
        """The number of samples that the stage's own sources can give."""
        if not any(source.replay_weight and source.drawable for source in self.sources):
            self.replay = ((0, Fraction(0)),)
        # Unmixed, what does not fill a batch waits for the source's next one.
        unit = self.batch_sizes[-1][1] * self.oversample if self.unmixed else 1
        weights = source_weights(self.mix, self.sources, unit)
        self.segments = Segments(self.batch_sizes, weights, self.replay, self.pieces)
        has_weights = self.mix != MixConfig() or any(share for _, share in self.replay)
        has_weights |= any(s.weight is not None for s in self.sources if s.is_listed)
        self._has_weights = has_weights or self.unmixed
        self.epoch = None if self._has_weights or self.order.is_curriculum else self.size
        self._shuffled = ShuffledSlots(self.sources, self.seed)
        self._weighted = WeightedSlots(self.sources, self.segments, self.oversample, self.unmixed)
        if self.mix.steer:
            unsteered, _ = self._weighted.expected(0, self._last_step)
            self.steering = Steering(self.mix, self.sources, unsteered)

    def begin(self, state: OrderState, step: int = 0) -> OrderState:
        sources, is_new_stage, reserves = self.sources, not step, not self.order.is_curriculum
        cursors = cursors_for(sources, state, self.seed, is_new_stage, reserves)
        has_epoch = self.epoch is not None
        joint = joint_epoch_for(sources, state, cursors, is_new_stage) if has_epoch else None
        earlier = OrderState() if is_new_stage else state
        # Without a context ramp nothing may be cut, as there can be conversations.
        pieces = earlier.unfinished if len(self.pieces) > 1 else []
        state = OrderState(
            cursors,
            joint,
            is_out_of_step=has_epoch and joint is None,
            phases=earlier.phases,
            tilts=earlier.tilts or (Tilts({}, step, step) if self.mix.steer else None),
            unfinished=still_drawn(sources, self.first_ids, pieces),
        )
        if not reserves or not any(source.later_cuts for source in sources):
            return state
        counts, _ = self._count(state, step, self._last_step, estimate=True)
        return state.with_cursors({s.key: reserve(cursors[s.key], s, n) for s, n in counts.items()})

    def draw(self, state: OrderState, start: int, stop: int, pool: int = 1) -> Draw:
        """Before a source goes into its next epoch, it trains what it had reserved for later."""
        drawn = self._draw(state, start, stop, pool)
        recut = [s for s in self.sources if s.is_drawn and state.cursors[s.key].others]
        if not recut or self.order.is_curriculum:
            return drawn
        after = self.after(drawn.state, drawn.samples[:, : self._width(start)]).cursors
        joint = drawn.state.joint.epochs if drawn.state.joint else {}
        reached = {s: max(after[s.key].epoch, joint.get(s.key, 0)) for s in recut}
        ending = {s: now for s in recut if reached[s] > (now := state.cursors[s.key]).epoch}
        released = {s.key: release(now, s, reached[s]) for s, now in ending.items()}
        if any(cursor is not state.cursors[key] for key, cursor in released.items()):
            return self.draw(state.with_cursors(released).with_rest_put_back(), start, stop, pool)
        for source, cursor in ending.items():
            if cursor.shares_epoch_with_another_cut():
                log.warning(
                    "the source '%s' begins a new epoch after step %d, so text repeats: each of "
                    "its samples of this length holds a token that has been trained",
                    *(source.name, start),
                )
        return drawn

    def _draw(self, state: OrderState, start: int, stop: int, pool: int) -> Draw:
        first_state, arrays, cache_key = state, {}, None
        if state.joint is not None:
            candidates, state = self._draw_shuffled(state, start, stop, pool)
        else:
            steered, end = None, self._window_end(start, stop, None)
            if self.steering is not None:
                assert state.tilts is not None
                end = min(end, self.steering.window_end(start, state.tilts.first_step))
                steered, state = self._steer(state, start)
                arrays[MIX_WEIGHTS] = steered
                # On another number of ranks, rounding must not undo a stored window.
                cache_key = repr((self._settings_digest, self.steering.target, end))
            candidates, state = self._draw_weighted(state, range(start, end), pool, steered)
        by_slot = candidates.reshape(-1, self._width(start), pool)
        # Only `after` marks samples, since a policy may yet choose among them.
        searched = {
            key: replace(first_state.cursors[key], scan=cursor.scan, horizon=cursor.horizon)
            for key, cursor in state.cursors.items()
            if cursor is not first_state.cursors[key]
        }
        samples = by_slot.transpose(0, 2, 1).reshape(len(by_slot), -1)
        return Draw(samples, state.with_cursors(searched), arrays, cache_key)

    def after(self, state: OrderState, ids: np.ndarray) -> OrderState:
        ids = ids.ravel()[np.argsort(samples_of(ids), axis=None)]
        by_source = np.split(ids, np.searchsorted(samples_of(ids), self.first_ids[1:-1]))
        repeats = self.order.is_curriculum
        return state.with_cursors(
            {
                source.key: state.cursors[source.key].after(source, own - first_id, repeats)
                for source, first_id, own in zip(
                    self.sources, self.first_ids, by_source, strict=False
                )
                if len(own) and source.is_drawn
            }
        )

    def skip(self, state: OrderState, start: int, stop: int, estimate: bool = False) -> OrderState:
        """Draw no sample, unless scores choose them. An `estimate` takes bounded time."""
        while self.order.needs_scores and not estimate and start < stop:
            drawn = self.draw(state, start, min(stop, start + 1024))
            state, start = self.after(drawn.state, drawn.samples), start + len(drawn.samples)
        if start == stop:
            return state
        counts, state = self._count(state, start, stop, estimate)
        skipped = {s.key: state.cursors[s.key].skip(s, n, estimate) for s, n in counts.items()}
        return state.with_cursors(skipped)

    def at_epoch(self, epoch: int) -> OrderState:
        """Return the state of a new run, had it trained each sample `epoch` times."""
        state = self.begin(OrderState())
        return state.with_cursors({key: own.at_epoch(epoch) for key, own in state.cursors.items()})

    def left_in_epoch(self, state: OrderState) -> int | None:
        if state.joint is None:
            return None
        return sum(self._shuffled.due(state, state.joint.epochs)[1])

    def count_windows(self, start: int, stop: int, length: int) -> int:
        windows, first_step = 0, start
        while self.steering is not None and start < stop:
            if (end := self.steering.window_end(start, first_step)) - start >= length:
                break
            windows, start = windows + 1, self._window_end(start, min(end, stop), None)
        return windows + super().count_windows(start, stop, length)

    def expected_draws(self, start: int, stop: int) -> np.ndarray:
        """Return how many samples these steps draw from each source on average, unsteered."""
        return np.add(*self._weighted.expected(start, stop))

    def typical_ids(self, count: int, step: int = 0) -> np.ndarray:
        """Return random ids with the shares of `step`, for estimates. It reads no cursor."""
        generator, draws = np.random.default_rng(self.seed), self.expected_draws(step, step + 1)
        ids = np.empty(count, np.int64)
        for number, slots in _by_source(generator.choice(len(draws), count, p=draws / draws.sum())):
            source = self.sources[number]
            among = source.size if source.subset is None else source.drawable_samples()
            ids[slots] = self.first_ids[number] + generator.choice(among, len(slots))
        return ids

    def spaced_ids(self, count: int) -> np.ndarray:
        """Return evenly spaced ids of the sources that are drawn from."""
        sizes = np.array([source.size * source.is_drawn for source in self.sources])
        places, ends = np.linspace(0, sizes.sum() - 1, count).astype(np.int64), np.cumsum(sizes)
        numbers = np.searchsorted(ends, places, side="right")
        return places - (ends - sizes)[numbers] + self.first_ids[numbers]

    def subset_ids(self) -> np.ndarray:
        """Return the ids that `order.subset` keeps, of the sources that are drawn from."""
        kept = (
            first_id + np.flatnonzero(source.is_in_subset(np.arange(source.size)))
            for first_id, source in zip(self.first_ids, self.sources, strict=False)
            if source.is_drawn
        )
        return np.concatenate(list(kept))

    @property
    def _last_step(self) -> int:
        return self.steps or ENDLESS

    def _count(
        self, state: OrderState, start: int, stop: int, estimate: bool
    ) -> tuple[dict[Source, int], OrderState]:
        """Count each source's draws in these steps. The state it returns has the same cursors."""
        if state.joint is None:
            by_segment, phases = self._weighted.counts(state, range(start, stop), each_step=False)
            counts, state = by_segment.sum(axis=0), replace(state, phases=phases)
        else:
            wanted = self.segments.samples(start, stop) * self.oversample
            joint = self._shuffled.joint_epoch(state, start, estimate)
            counts, joint = self._shuffled.skip(joint, wanted, estimate)
            state = replace(state, joint=joint)
        return {s: int(n) for s, n in zip(self.sources, counts, strict=True) if n}, state

    def _steer(self, state: OrderState, step: int) -> tuple[np.ndarray, OrderState]:
        assert self.steering is not None and state.tilts is not None
        trained = [state.cursors[s.key].trained if s.is_drawn else 0 for s in self.sources]
        own, replayed = self._weighted.expected(step, max(self._last_step, step + 1))
        tilts, unsteered = self.steering.moved(state.tilts, step), self.segments.at(step).weights
        weights, tilts = self.steering.weights(tilts, unsteered, trained + replayed, own.sum())
        return weights, replace(state, tilts=tilts)

    def _draw_shuffled(
        self, state: OrderState, start: int, stop: int, pool: int
    ) -> tuple[np.ndarray, OrderState]:
        blocks: list[np.ndarray] = []
        wanted = None
        while wanted != 0:
            if blocks:  # the batch spans two epochs
                state = self.after(state, blocks[-1][:, 0])
            joint = self._shuffled.joint_epoch(state, start)
            left = sum(joint.quotas or ()) - joint.drawn
            if wanted is None:
                wanted = (self._window_end(start, stop, left) - start) * self._width(start)
            count = min(wanted, left)
            if self.order.needs_scores:
                rest = self.segments.samples(start, self._last_step) * self.oversample
                rest = min(max(rest - sum(map(len, blocks)), count), left)
                block, state = self._take_jointly(state, joint, count, pool, rest)
            else:
                block, state = self._take(state, self._shuffled.sources_of(joint, count), pool)
            blocks.append(block)
            state = replace(state, joint=replace(joint, drawn=joint.drawn + count))
            wanted -= count
        return np.concatenate(blocks), state

    def _draw_weighted(
        self, state: OrderState, steps: range, pool: int, steered: np.ndarray | None
    ) -> tuple[np.ndarray, OrderState]:
        counts, phases = self._weighted.counts(state, steps, steered)
        if self.order.is_curriculum:
            return self._take_by_curriculum(steps, counts, pool), replace(state, phases=phases)
        slots = np.repeat(np.tile(np.arange(len(self.sources)), len(steps)), counts.ravel())
        rest = range(steps.start, max(self._last_step, steps.stop))
        needs = cache(partial(self._weighted.counts, state, rest, steered, each_step=False))
        candidates, state = self._take(state, slots, pool, lambda: needs()[0].sum(axis=0))
        return candidates, replace(state, phases=phases)

    def _take(
        self,
        state: OrderState,
        slots: np.ndarray,
        pool: int,
        needs: Callable[[], np.ndarray] | None = None,
    ) -> tuple[np.ndarray, OrderState]:
        """Offer `pool` ids for each slot, from the source that `slots` names for it."""
        candidates, cursors = np.empty((len(slots), pool), np.int64), {}
        for number, own in _by_source(slots):
            source = self.sources[number]
            cursor = state.cursors[source.key]
            if self.order.needs_scores:
                assert needs is not None
                own_needs = partial(lambda n: needs()[[n]], number)
                candidates[own], [cursors[source.key]] = self._static.take(
                    self._group([number]), [cursor], len(own), pool, own_needs, None
                )
            else:
                samples, cursors[source.key] = cursor.take(source, len(own), pool)
                candidates[own] = np.where(samples < 0, samples, samples + self.first_ids[number])
        return candidates, state.with_cursors(cursors)

    def _take_jointly(
        self, state: OrderState, joint: JointEpoch, count: int, pool: int, rest: int
    ) -> tuple[np.ndarray, OrderState]:
        """Let a static order choose among the `rest` samples that the stage draws in this epoch."""
        numbers = [number for number, source in enumerate(self.sources) if source.is_listed]
        keys = [self.sources[number].key for number in numbers]
        candidates, cursors = self._static.take(
            self._group(numbers),
            [state.cursors[key] for key in keys],
            count,
            pool,
            lambda: self._shuffled.counts(joint, rest)[numbers],
            [joint.epochs[key] for key in keys],
        )
        return candidates, state.with_cursors(dict(zip(keys, cursors, strict=True)))

    def _take_by_curriculum(self, steps: range, counts: np.ndarray, pool: int) -> np.ndarray:
        groups = [self._group([number]) for number in range(len(self.sources))]
        if not self._has_weights:
            listed = [number for number, source in enumerate(self.sources) if source.is_listed]
            groups, counts = [self._group(listed)], counts.sum(axis=1, keepdims=True)
        return np.concatenate(
            [
                self._curriculum.take(groups[number], steps[row], counts[row, number], pool)
                for row, number in np.argwhere(counts)
            ]
        )

    def _group(self, numbers: list[int]) -> Group:
        return Group([self.sources[number] for number in numbers], self.first_ids[numbers])

    @cached_property
    def _settings_digest(self) -> str:
        """Hash all that an amendment can change of a draw."""
        scores = self.scores() if self.order.needs_scores and self.scores else None
        parts: list[object] = [self.mix, self.order, self.steps, self.batch_sizes, self.pieces]
        parts += [self.replay, self.unmixed, scores, self.expected_draws(0, self._last_step)]
        for s in self.sources:
            parts += [s.key, s.cut, s.is_listed, s.subset, s.excluded]
        state = hashlib.blake2b(digest_size=16)
        for part in parts:
            state.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode())
        return state.hexdigest()

    @cached_property
    def _static(self) -> StaticOrder:
        assert self.scores is not None
        return StaticOrder(self.scores, self.order, self.seed)

    @cached_property
    def _curriculum(self) -> Curriculum:
        assert self.scores is not None
        return Curriculum(self.scores, self.order, self.seed, self._last_step)


def _by_source(slots: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each source that `slots` names, with the indices of its slots."""
    # NumPy sorts 16-bit numbers in linear time.
    order = np.argsort(slots.astype(np.min_scalar_type(slots.max())), kind="stable")
    for own in np.split(order, np.flatnonzero(np.diff(slots[order])) + 1):
        yield int(slots[own[0]]), own
