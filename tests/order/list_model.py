"""What an order must do, in plain lists and sets. It imports nothing of d3ds.

It is shown the steps that were trained, and asserts that the settings allowed them. A source is a
row of spans: runs of 16 tokens, or conversations. A sample is the set of its spans.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import groupby, zip_longest

CURRICULA = ("easy_to_hard", "hard_to_easy")


@dataclass(frozen=True)
class Stage:
    sources: tuple
    steps: int
    batch_size: int = 4
    weights: dict | None = None
    at: tuple | None = None
    """A step, and the weights to reach by then."""
    steer: bool = False
    ceiling: float = 1
    method: str = "shuffle"
    subset: int | None = None
    """It leaves out the samples whose number has this remainder by 4."""
    ramp: int = 0
    """Steps in which the batch grows by 2 at a time."""
    context_ramp: int = 0
    """Steps in which samples are cut into pieces."""
    seq_len: int = 32
    packing: bool = False
    shift_cuts: bool = True
    unmixed: bool = False
    replay: float = 0
    blend: int = 0
    policy: str = "shuffle"
    """Also `balance`, or `select`, which draws two batches for each step."""
    pool: int = 1
    window: int = 4

    def size_at(self, step):
        sizes = list(range(2, self.batch_size, 2))
        is_ramping = sizes and step < self.ramp
        return sizes[step * len(sizes) // self.ramp] if is_ramping else self.batch_size

    def keeps(self, number):
        return number % 4 != self.subset

    @property
    def names_samples(self):
        return self.method != "shuffle" or self.subset is not None or self.policy == "select"

    @property
    def has_weights(self):
        return bool(self.weights or self.at or self.steer or self.unmixed)


@dataclass(frozen=True)
class Settings:
    stages: tuple
    exclude: frozenset = frozenset()
    """Pairs of a source and one of its documents."""
    seed: int = 0

    def replayed(self, index):
        """The sources that this stage replays, in the order of their first mention."""
        stage = self.stages[index]
        earlier = (name for before in self.stages[:index] for name in before.sources)
        return list(dict.fromkeys(earlier)) if stage.replay or stage.blend else []


@dataclass(frozen=True)
class Step:
    """A step that was trained. Its samples are pairs of a source and a number in it."""

    stage: int
    number: int
    """Counted from 0, within the stage."""
    samples: list
    left_out: list
    """What a selector drew besides."""
    window: tuple
    """The first step of its window, and the step after its last, as it was planned."""
    settings: Settings = field(compare=False, repr=False)
    ids: list = field(default=(), compare=False, repr=False)
    """Its samples as the ledger numbers them."""
    pieces: int = 1
    """How many pieces a sample is cut into. Each has an entry in `samples`, and its own id."""
    planned: list = field(default=(), compare=False, repr=False)
    """With pieces: for each step of its window, the id, sample and shift of each that it draws."""
    shifts: list = ()
    """The shift of each of `samples` and `left_out`, from 1 to 15, or 0 for none."""

    @property
    def drawn(self):
        return list(zip_longest(self.samples + self.left_out, self.shifts, fillvalue=0))


class ListModel:
    """Follows one run, and any that start from its checkpoints.

    Args:
        cut: `cut(source, stage)` lists that source's samples in that stage.
        spans_of: `spans_of(source, document)` is the set of that document's spans.
    """

    def __init__(self, cut, spans_of):
        self._cut, self._spans_of = cut, spans_of
        self._epochs = defaultdict(lambda: [_Epoch()])
        """By source, its current epoch and any later one that has begun."""
        self._last_shift = {}
        """By source, the shift of the last epoch that another cut has ended."""
        self._ended = {}
        """By source, the epoch before. It may yet train what it seemed to have passed over."""
        self.began_early = set()
        """The sources that ended an epoch with untrained tokens, as samples had another length."""

    def follow(self, steps):
        """Take all steps of one run."""
        if not self._epochs:
            _check_joint_epochs(steps, self._drawable)
        by_stage, errors, before = defaultdict(Counter), Counter(), None
        waiting = defaultdict(Counter)
        for (index, (_, end)), window in groupby(steps, lambda step: (step.stage, step.window)):
            window = list(window)
            settings, is_whole = window[-1].settings, window[-1].number + 1 == end
            stage = settings.stages[index]
            if before and before[0] != index and before[1] != settings:
                ended = settings.stages[before[0]]  # it may have been amended after its last step
                for name in [*ended.sources, *settings.replayed(before[0])]:
                    samples = list(self._drawable(name, ended, settings).values())
                    self._train(name, [], samples, ended, settings, False)
            names = dict.fromkeys([*stage.sources, *settings.replayed(index)])
            drawable = {name: self._drawable(name, stage, settings) for name in names}
            drawn = [each for step in window for each in step.drawn]
            has_shares = is_whole
            if window[0].pieces > 1:  # its samples count as trained from its first step on
                has_shares &= not waiting[index]
                drawn, is_whole = _samples_begun(window, waiting[index]), True
            else:
                waiting[index].clear()
            for step in window:
                self._check_batch(step, stage, drawable)
            for name, samples in drawable.items():
                own = [(samples[n], shift) for (source, n), shift in drawn if source == name]
                self._train(name, own, list(samples.values()), stage, settings, is_whole)

            if (index, settings) != before:
                errors, before = Counter(), (index, settings)
            earlier = sum((by_stage[n] for n in range(index)), Counter())
            earlier = {name: earlier[name] for name in settings.replayed(index)}
            if has_shares:
                _check_shares(window, stage, drawable, earlier, errors)
            else:
                errors.clear()
            by_stage[index].update(name for (name, _), _ in drawn)

    def _excluded(self, name, settings):
        documents = (document for source, document in settings.exclude if source == name)
        return {span for document in documents for span in self._spans_of(name, document)}

    def _drawable(self, name, stage, settings):
        excluded, samples = self._excluded(name, settings), enumerate(self._cut(name, stage))
        return {n: spans for n, spans in samples if stage.keeps(n) and spans - excluded}

    def _check_batch(self, step, stage, drawable):
        size, drawn = stage.size_at(step.number) * step.pieces, step.samples + step.left_out
        assert len(step.samples) == size, f"{step} should have {size} samples"
        assert len(step.left_out) == size * (stage.policy == "select")
        for name, number in drawn:
            assert number in drawable.get(name, ()), f"{name, number} may not be drawn in {step}"
        if stage.unmixed and stage.policy != "balance":  # which regroups a window
            assert len({name for name, _ in step.samples}) == 1, f"{step} is mixed"

    def _train(self, name, trained, drawable, stage, settings, is_whole):
        """A policy may reorder a window, so only a whole one must end an epoch before the next."""
        epochs, cut, excluded = (
            self._epochs[name],
            self._cut(name, stage),
            self._excluded(name, settings),
        )
        if any(e.shift and (stage.names_samples or e.cuts[-1:] not in ([], [cut])) for e in epochs):
            if epochs[-1].due(drawable, True):
                self.began_early.add(name)
            self._last_shift[name] = epochs[-1].shift
            epochs[:] = [_Epoch()]
            self._ended.pop(name, None)
        reached, now = epochs[0], epochs[0].shift or self._last_shift.get(name) or 1
        plain = 15 if epochs[0].shift else -1  # unshifted epochs come before or after the others
        for spans, shift in sorted(
            trained, key=lambda row: (row[1] - now) % 15 if row[1] else plain
        ):
            assert not (shift and stage.names_samples)
            ended = self._ended.get(name)
            if ended and not spans & ended.trained and ended.shift == shift:
                ended.trained |= spans
                epochs[0].excluded |= spans
                epochs[0].in_doubt |= spans
                continue
            while shift and epochs[-1].shift and all(e.shift != shift for e in epochs):
                epochs.append(_Epoch(shift=epochs[-1].shift % 15 + 1))
            fits = (not spans & e.trained and e.shift in (None, shift) for e in epochs)
            first = next((n for n, does_fit in enumerate(fits) if does_fit), len(epochs))
            if first and stage.method in CURRICULA:
                continue
            if first == len(epochs):
                assert not shift or shift != epochs[-1].shift, "two epochs have the same cuts"
                epochs.append(_Epoch())
            epochs[first].shift = shift
            if not epochs[first].due([spans], True):
                epochs[first].in_doubt |= spans
            epochs[first].trained |= spans
            reached = max(reached, epochs[first], key=epochs.index)
        for epoch in epochs if trained else ():
            epoch.excluded |= excluded
            epoch.cuts += [cut] * (cut not in epoch.cuts)
        while trained and len(epochs) > 1 and not epochs[0].due(drawable, is_whole):
            ended = self._ended[name] = epochs.pop(0)
            epochs[0].excluded |= ended.in_doubt
            epochs[0].in_doubt |= ended.in_doubt
            if any(spans - ended.trained - ended.excluded for spans in drawable):
                self.began_early.add(name)
        if is_whole and reached in epochs[1:]:
            due = list(map(sorted, epochs[0].due(drawable, True)))
            raise AssertionError(f"'{name}' repeats text, and has not had {due} in this epoch")


@dataclass(eq=False)
class _Epoch:
    shift: int | None = None
    trained: set = field(default_factory=set)
    excluded: set = field(default_factory=set)
    """The spans that were excluded at some time in it."""
    in_doubt: set = field(default_factory=set)
    """Trained spans that it may have passed over, so that their turn was in the next epoch."""
    cuts: list = field(default_factory=list)
    """The lists of samples that it was drawn from."""

    def due(self, samples, may_have_passed):
        """List the samples that have no trained span.

        A sample that could not be drawn at its turn may have been passed over. Its other spans
        then wait for the next epoch, also when they come to lie in a sample that can be drawn.
        """
        passed = [spans for cut in self.cuts for spans in cut if may_have_passed]
        gone = self.trained.union(*(spans for spans in passed if spans <= self.excluded))
        held = gone.union(*(spans for spans in passed if spans & gone))
        return [spans for spans in samples if not spans & held]


def _samples_begun(window, waiting):
    """Return the samples that a window of pieces begins, and update the `waiting` pieces.

    Those are the rest of a window that an amendment cut short. They come before any new sample.
    """
    rows = window[0].planned
    planned = Counter(piece for row in rows for piece in row)
    new, rest = planned - waiting, waiting - planned
    waiting.clear()
    waiting.update({} if new else rest)
    waiting.update(piece for row in rows[len(window) :] for piece in row)
    turns = defaultdict(list)
    for (_, sample, shift), count in new.items():
        turns[sample, shift].append(count)
    for sample, counts in turns.items():
        assert counts == counts[:1] * window[0].pieces, f"{sample} has its pieces {counts} times"
    return [sample for sample, counts in turns.items() for _ in range(counts[0])]


def _check_shares(window, stage, drawable, earlier, errors):
    """`errors` adds up by how much each source has missed its share since the settings changed."""
    earlier = _shares({name: count for name, count in earlier.items() if drawable[name]})
    if not (stage.has_weights or earlier):
        return
    if not earlier and (stage.replay or stage.blend) and window[0].stage:
        return  # nothing that it replays was trained, so the shares are estimates
    sizes = {name: len(drawable[name]) for name in stage.sources}
    width = 2 if stage.policy == "select" else 1
    if stage.unmixed:
        sizes = {name: size // (stage.batch_size * width) for name, size in sizes.items()}
    for step in window:
        own = _shares(stage.weights or sizes)
        if stage.at:
            way, final = min((step.number + 0.5) / stage.at[0], 1), _shares(stage.at[1])
            own = {name: (1 - way) * own[name] + way * final[name] for name in own}
        if stage.steer:
            own = dict.fromkeys(own, stage.ceiling)
        way = min((step.number + 0.5) / stage.blend, 1) if stage.blend else 1
        replay = 1 - (1 - stage.replay) * way if earlier else 0
        drawn = Counter(name for name, _ in step.samples + step.left_out)
        for name in drawable:
            share = (1 - replay) * own.get(name, 0) + replay * earlier.get(name, 0)
            assert share or not drawn[name] or stage.policy != "shuffle" or step.pieces > 1, (
                f"{name} in {step}"
            )
            errors[name] += (drawn[name] - share * drawn.total()) / step.pieces
    # Each split between two shares rounds by less than one sample, or one unmixed batch.
    slack = (len(sizes) + len(earlier) - 1) * (stage.batch_size * width if stage.unmixed else 1)
    for name, error in errors.items():
        miss = error if stage.steer else abs(error)
        assert miss <= slack + 1e-6, (
            f"'{name}' is {error:.1f} samples off its share by {window[-1]}"
        )


def _check_joint_epochs(steps, drawable):
    """Without weights, a new run goes through all samples of all sources before it repeats one."""
    counts = Counter()
    for step in steps:
        settings, stage = step.settings, step.settings.stages[0]
        if step.stage or settings != steps[0].settings:
            return
        if stage.has_weights or stage.method in CURRICULA:
            return
        for sample in step.samples + step.left_out:
            counts[sample] += 1 / step.pieces
        if step.number + 1 == step.window[1]:
            each = [counts[s, n] for s in stage.sources for n in drawable(s, stage, settings)]
            assert max(each) - min(each) <= 1, f"an epoch is not whole by {step}"


def _shares(weights):
    total = sum(weights.values())
    return {name: weight / total for name, weight in weights.items()} if total else {}
