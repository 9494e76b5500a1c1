"""The order of map-style sources. `d3ds train`, `attach`, Trainer and the samplers draw here."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cache, cached_property, partial

import numpy as np

from d3ds.config.order import MixConfig, OrderConfig
from d3ds.console import log
from d3ds.errors import D3dsError
from d3ds.order.base import Draw, Order
from d3ds.order.by_score import Curriculum, Group, StaticOrder
from d3ds.order.cursor import Cursor
from d3ds.order.segments import ENDLESS, ByStep, Segments
from d3ds.order.slots import ShuffledSlots, WeightedSlots
from d3ds.order.source import Source
from d3ds.order.state import JointEpoch, OrderState, Tilts
from d3ds.order.steering import Steering
from d3ds.order.weights import weights_by_step
from d3ds.pieces import samples_of
from d3ds.store.reader import MIX_WEIGHTS
from d3ds_kernels.hashing import key_of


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
        self.segments = Segments(
            self.batch_sizes, self._weights_by_step(), self.replay, self.pieces
        )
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
        cursors = {s.key: self._cursor_for(s, state, step) for s in self.sources if s.is_drawn}
        listed = [source for source in self.sources if source.is_listed]
        known = state.joint.epochs if state.joint else {}
        is_out_of_step = state.is_out_of_step and self.epoch is not None
        if not step:
            are_fresh = not any(source.key in state.cursors for source in listed)
            have_epoch = known.keys() >= {source.key for source in listed}
            is_out_of_step = self.epoch is not None and len(listed) > 1
            is_out_of_step &= not (are_fresh or have_epoch)
        joint = None
        if self.epoch is not None and not is_out_of_step:
            going_on = [source for source in listed if source.key in known]
            has_ended = all(cursors[s.key].first_open_epoch(s) > known[s.key] for s in going_on)
            joint = JointEpoch({s.key: known[s.key] + has_ended for s in going_on})
        phases, tilts = (state.phases, state.tilts) if step else ([], None)
        if self.mix.steer:
            tilts = tilts or Tilts({}, step, step)
        unfinished = self._still_drawn(state.unfinished) if step else []
        state = OrderState(
            state.cursors | cursors, joint, is_out_of_step, phases, tilts, unfinished
        )
        return self._reserving(state, step)

    def draw(self, state: OrderState, start: int, stop: int, pool: int = 1) -> Draw:
        """Before a source goes into its next epoch, it trains what it had reserved for later."""
        drawn = self._draw(state, start, stop, pool)
        recut = [s for s in self.sources if s.is_drawn and state.cursors[s.key].others]
        if not recut or self.order.is_curriculum:
            return drawn
        after = self.after(drawn.state, drawn.samples[:, : self._width(start)]).cursors
        ending = {s: now for s in recut if after[s.key].epoch > (now := state.cursors[s.key]).epoch}
        released = {s.key: new for s, now in ending.items() if (new := now.released(s)) is not now}
        if released:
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
        ids = np.sort(ids, axis=None)
        by_source = np.split(ids, np.searchsorted(ids, self.first_ids[1:-1]))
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
        return state.with_cursors(
            {
                source.key: state.cursors[source.key].skip(source, int(count), estimate)
                for source, count in zip(self.sources, counts, strict=True)
                if count
            }
        )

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

    def _weights_by_step(self) -> list[tuple[int, np.ndarray]]:
        numbers = [number for number, source in enumerate(self.sources) if source.is_listed]
        listed = [self.sources[number] for number in numbers]
        sizes = np.array([source.drawable for source in listed])
        if self.unmixed:  # what does not fill a batch waits for the source's next one
            sizes = np.maximum(sizes // (self.batch_sizes[-1][1] * self.oversample), sizes > 0)
        default = [n if s.weight is None else s.weight for s, n in zip(listed, sizes, strict=True)]
        by_step = []
        for step, given in weights_by_step(self.mix, [source.name for source in listed], default):
            weights = np.zeros(len(self.sources))
            weights[numbers] = np.where(sizes > 0, given, 0)
            if not weights.any():
                raise D3dsError(
                    "order.subset and exclude leave no sample of the sources that have weight"
                )
            by_step.append((step, weights))
        return by_step

    def _cursor_for(self, source: Source, state: OrderState, step: int) -> Cursor:
        # The key keeps the shuffles of equally large sources apart, so a lone source needs none.
        names = [source.key] if len(self.sources) > 1 else []
        fresh = Cursor(self.seed, key_of("shuffle", self.seed, *names), source.size, source.cut)
        if (cursor := state.cursors.get(source.key)) is None:
            former = state.cursors.get(source.former_key or "")
            cursor = fresh if former is None else replace(former, cut=source.cut)
        # Another run has reserved for its own stages, and a curriculum heeds no reservation.
        if cursor.seed != self.seed or self.order.is_curriculum:
            cursor = cursor.switched_to(fresh).without_reservations(source)
        earlier = cursor.trained_earlier if step else cursor.trained
        return replace(cursor.switched_to(fresh), scan=0, horizon=0, trained_earlier=earlier)

    def _still_drawn(self, pieces: list[int]) -> list[int]:
        """Drop the pieces of samples that are now excluded, or whose source was removed."""
        ids = np.array(pieces, np.int64)
        samples, is_kept = samples_of(ids), np.zeros(len(ids), bool)
        owners = np.searchsorted(self.first_ids, samples, side="right") - 1
        for number, own in _by_source(owners) if pieces else ():
            source, indices = self.sources[number], samples[own] - self.first_ids[number]
            is_kept[own] = (
                source.is_drawn & source.is_in_subset(indices) & ~source.is_excluded(indices)
            )
        return list(ids[is_kept].tolist())

    def _reserving(self, state: OrderState, step: int) -> OrderState:
        if self.order.is_curriculum or not any(source.later_cuts for source in self.sources):
            return state
        counts, _ = self._count(state, step, self._last_step, estimate=True)
        return state.with_cursors(
            {
                source.key: state.cursors[source.key].reserving(source, int(count))
                for source, count in zip(self.sources, counts, strict=True)
                if count
            }
        )

    def _count(
        self, state: OrderState, start: int, stop: int, estimate: bool
    ) -> tuple[np.ndarray, OrderState]:
        """Count each source's draws in these steps. The state it returns has the same cursors."""
        if state.joint is None:
            counts, phases = self._weighted.counts(state, range(start, stop), each_step=False)
            return counts.sum(axis=0), replace(state, phases=phases)
        wanted = self.segments.samples(start, stop) * self.oversample
        joint = self._shuffled.joint_epoch(state, start, estimate)
        assert joint.quotas is not None
        count = min(wanted, sum(joint.quotas) - joint.drawn)
        if not estimate:
            assert count == wanted, "exact counts end with the epoch"
            moved = replace(joint, drawn=joint.drawn + count)
            return self._shuffled.counts(joint, count), replace(state, joint=moved)
        sizes = np.array([source.drawable * source.is_listed for source in self.sources])
        shares = count * np.array(joint.quotas, float) / sum(joint.quotas)
        passes = -(-(wanted - count) // self.size)
        moved = JointEpoch({key: epoch + passes for key, epoch in joint.epochs.items()})
        return np.round(shares + float(wanted - count) * sizes / self.size), replace(
            state, joint=moved
        )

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
            state, wanted = (
                replace(state, joint=replace(joint, drawn=joint.drawn + count)),
                wanted - count,
            )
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
    order = np.argsort(slots, kind="stable")
    for own in np.split(order, np.flatnonzero(np.diff(slots[order])) + 1):
        yield int(slots[own[0]]), own
