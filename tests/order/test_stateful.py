"""Any mix of features, through any kills, rewinds and amendments, against a list model.

An example follows from its number alone. To run others than CI does, or one that has failed:

    ORDER_EXAMPLES=0:10000 python -m pytest tests/order/test_stateful.py
"""

import os
import random
import re
import shutil
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from d3ds.run import manifest
from d3ds.run.branch import branch
from tests.order.entry_points import SIZES, Attach, Feed, Files, Lists, Train, sampled, shortcuts
from tests.order.list_model import CURRICULA, ListModel, Settings, Stage, Step

EXAMPLES = range(*map(int, os.environ.get("ORDER_EXAMPLES", "0:240").split(":")))
ONCE_FAILED = (1628, 2853, 3737, 4196, 5020, 9940)
METHODS = ("sort", "fold", "segment", "saw", *CURRICULA)
FIXED = ("steps", "policy", "pool", "window")
"""What no amendment changes."""


@pytest.fixture(scope="module")
def scratch():
    """In memory where there is such a disk, as stores flush every write."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as path:
        yield Path(path)


@pytest.fixture(scope="module", autouse=True)
def _shortcuts():
    with shortcuts():
        yield


@pytest.fixture(scope="module")
def files(scratch):
    return Files(scratch / "data")


@pytest.fixture
def folder(scratch):
    with tempfile.TemporaryDirectory(dir=scratch) as path:
        yield Path(path)


def any_stage(draw, entry, is_first=True, **fixed):
    """Each feature is on with its own odds."""

    def maybe(odds, value, default=None):
        return value if draw.random() < odds else default

    policy = draw.choice(["shuffle", "balance", "balance", "select"])
    policy = fixed.get("policy", "balance" if entry == "sampler" else policy)
    sources = tuple(draw.sample(list(SIZES), draw.choice([1, 1, 2, 2, 3])))
    weights, final = ({name: draw.choice([1, 2, 7]) for name in sources} for _ in range(2))
    if len(sources) > 1:
        final[sources[0]] = draw.choice([0, 1])
    size = draw.choice([2, 4] if policy == "select" else [4, 6, 6])
    steer = entry != "sampler" and len(sources) > 1 and maybe(0.25, True, False)
    values = {
        "steps": draw.randint(4, 11) if entry == "train" else draw.randint(10, 26),
        "batch_size": size,
        "weights": maybe(0.4, weights),
        "at": maybe(0.15, (draw.randint(2, 12), final)),
        "steer": steer,
        "ceiling": draw.choice([0.6, 1]) if steer and entry != "sampler" else 1,
        "method": maybe(0.3, draw.choice(METHODS), "shuffle"),
        "subset": maybe(0.2, draw.randrange(4)),
        "policy": policy,
        "pool": maybe(0.5, draw.choice([2, 3]), 1) if policy == "balance" else 1,
        "window": draw.randint(3, 7),
    }
    if values["at"]:
        values["ceiling"] = 1  # a lone source with weight could not stay below one
    if entry != "sampler":
        values["ramp"] = maybe(0.25, draw.choice([2, 6]), 0)
        values["context_ramp"] = maybe(0.25, draw.randint(3, 12), 0)
    if entry == "train":
        values["seq_len"] = draw.choice([32, 32, 48, 64])
        values["packing"] = "chat" in sources and maybe(0.5, True, False)
        values["shift_cuts"] = maybe(0.15, False, True)
        values["unmixed"] = maybe(0.15, True, False)
    if not is_first:
        values |= {"replay": maybe(0.4, draw.choice([0.25, 0.5]), 0), "blend": maybe(0.2, 3, 0)}
    return Stage(sources, **values | fixed)


def any_exclusions(draw):
    """Some neighbours, so that they also empty samples that are longer than a document."""
    firsts = [(name, draw.randrange(size - 1)) for name, size in SIZES.items()]
    return frozenset((name, n + m) for name, n in firsts for m in range(draw.randint(0, 2)))


def any_settings(draw, entry):
    count = draw.choice([1, 2, 2, 3]) if entry == "train" else 1
    stages = tuple(any_stage(draw, entry, not index) for index in range(count))
    exclude = any_exclusions(draw) if draw.random() < 0.3 else frozenset()
    return Settings(stages, exclude, seed=draw.randrange(3))


def amended(draw, entry, settings, current):
    """Change some groups of settings, of the `current` stage or a later one."""
    stages, index = list(settings.stages), draw.choice([current, len(settings.stages) - 1])
    old = stages[index]
    new = any_stage(draw, entry, not index, **{key: getattr(old, key) for key in FIXED})
    groups = [
        ("sources", "weights", "at", "steer", "ceiling", "packing"),
        ("batch_size", "ramp"),
        *(("seq_len",), ("method",), ("subset",), ("unmixed",), ("context_ramp",)),
        *(("replay", "blend"), ("shift_cuts",)),
    ]
    keys = [key for group in groups if draw.random() < 0.4 for key in group]
    stages[index] = replace(old, **{key: getattr(new, key) for key in keys})
    exclude = any_exclusions(draw) if draw.random() < 0.4 else settings.exclude
    return replace(settings, stages=tuple(stages), exclude=exclude)


class History:
    """The steps that a run's newest weights were trained on, and what its next life must repeat."""

    def __init__(self, trainer, settings, ancestors=()):
        self.trainer, self.settings, self.ancestors = trainer, settings, ancestors
        self.steps, self.may_amend = [], False

    @property
    def length(self):
        return sum(stage.steps for stage in self.settings.stages)

    @property
    def saved(self):
        return max(self.trainer.saved_steps(), default=0)

    def live(self, until, ranks=1):
        start, before = self.saved, self.steps
        print(f"steps {start} to {until} on {ranks} ranks, with {self.settings}")
        new = self.trainer.live(self.settings, until, self.may_amend, ranks)
        assert start + len(new) == max(min(until, self.length), start)
        for old, again in zip(before[start:], new, strict=False):
            if old.settings != again.settings:
                break
            assert old == again, "a step was trained again under the same settings, and differs"
        self.steps = before[:start] + new
        # A run records an amendment at once, and a user's loop in its next checkpoint.
        self.may_amend &= not new if isinstance(self.trainer, Train) else self.saved == start
        if new and (ledger := self.trainer.ledger()) is not None:
            assert ledger == [step.ids for step in self.steps], "the ledger has another past"

    def rewind(self, step):
        print("back to step", step)
        self.trainer.rewind(step)
        self.settings, self.may_amend = self.steps[step - 1].settings, True

    def amend(self, draw, entry):
        current = self.steps[self.saved - 1].stage
        self.settings, self.may_amend = amended(draw, entry, self.settings, current), True

    def branch(self, step):
        print("a branch at step", step)
        parent = self.trainer
        self.trainer = Train(parent.data, parent.folder / "branch")
        self.trainer.log = parent.log
        assert branch(parent.run, step, self.trainer.run) == step
        shutil.rmtree(parent.run)
        self.settings, self.may_amend = self.steps[step - 1].settings, True

    def child(self, step, settings):
        """Return the history of a run with this one's checkpoint as `model.checkpoint`."""
        print("a new run from step", step)
        parent = self.trainer
        checkpoint = parent.run / "checkpoints" / manifest.checkpoint_name(step)
        trainer = Train(parent.data, parent.folder / "child", checkpoint)
        trainer.log = parent.log
        return History(trainer, settings, (*self.ancestors, self.steps[:step]))

    def audit(self):
        model = ListModel(self.trainer.data.cut, self.trainer.data.spans_of)
        for steps in (*self.ancestors, self.steps):
            model.follow(steps)
        log = "\n".join(getattr(self.trainer, "log", []))
        announced = set(re.findall(r"the source '(\w+)' begins a new epoch", log))
        assert model.began_early <= announced, "text repeats early, and nothing said so"
        return model


def check_trainer(draw, entry, make, folder):
    history = History(make(folder / "first"), any_settings(draw, entry))
    may_change = draw.random() < 0.75
    for _ in range(draw.randint(1, 3)):
        history.live(history.saved + draw.randint(3, 12), draw.choice([1, 2]))
        history.audit()
        step, event = draw.choice(history.trainer.saved_steps()[-4:]), draw.random()
        if event < 0.35 or history.saved == history.length:
            history.rewind(step)
        elif entry == "train" and event < 0.45 and not history.ancestors:
            history.branch(step)
        elif entry == "train" and event < 0.55 and may_change:
            history = history.child(step, any_settings(draw, entry))
            continue
        if may_change and history.saved < history.length and draw.random() < 0.8:
            history.amend(draw, entry)
    history.live(history.length)
    history.audit()
    if not may_change:
        straight = History(make(folder / "straight"), history.settings)
        straight.live(history.length)
        assert history.steps == straight.steps, "it differs from a run that was not interrupted"


def check_sampler(draw, folder):
    settings, lists = any_settings(draw, "sampler"), Lists()
    settings = replace(settings, stages=(replace(settings.stages[0], window=draw.randint(5, 12)),))
    [stage], epochs = settings.stages, range(draw.choice([2, 2, 3]))
    print(settings)
    whole = sampled(lists, folder, settings, 1, epochs)
    first, length = draw.choice(epochs), len(whole[0])
    step = draw.randint(0, length)
    resumed = sampled(lists, folder, settings, draw.choice([1, 2]), epochs[first:], step)
    assert resumed == [whole[first][step:], *whole[first + 1 :]]

    def steps(epoch, first):
        span = (first, first + len(epoch))
        return [Step(0, n, batch, [], span, settings) for n, batch in enumerate(epoch, first)]

    if stage.has_weights or stage.pool > 1 or stage.method in CURRICULA:
        in_a_row = [step for n in epochs for step in steps(whole[n], n * length)]
        ListModel(lists.cut, lists.spans_of).follow(in_a_row)
    else:  # each epoch is a shuffle by itself
        for epoch in whole:
            ListModel(lists.cut, lists.spans_of).follow(steps(epoch, 0))


@pytest.mark.parametrize("weights", [None, {"a": 3, "b": 1}])
@pytest.mark.parametrize(
    "lengths", [(32, 64), (64, 32), (32, 48), (48, 32), (32, 48, 64), (64, 32, 48), (32, 64, 48)]
)
def test_stages_of_other_lengths_share_an_epoch(lengths, weights, files, folder):
    """Lengths that divide each other can have all the tokens between them, and others 70%."""
    tokens = 32 * 48 if set(lengths) == {32, 64} else 0.7 * 32 * 48
    if weights:
        tokens *= 4 / 3
    sources = tuple(weights or "a")
    stages = [
        Stage(sources, int(tokens / len(lengths) / length / 4), weights=weights, seq_len=length)
        for length in lengths
    ]
    assert_nothing_repeats(Train(files, folder), stages)


@pytest.mark.parametrize("packings", [(False, True), (True, False), (True, True)])
def test_and_so_do_stages_of_conversations(packings, files, folder):
    stages = [
        Stage(("chat",), 1, 2, seq_len=length, packing=packing)
        for length, packing in zip((32, 64), packings, strict=True)
    ]
    halves = [replace(stage, steps=len(files.cut("chat", stage)) // 4) for stage in stages]
    assert_nothing_repeats(Train(files, folder), halves)


def assert_nothing_repeats(trainer, stages):
    steps = trainer.live(Settings(tuple(stages)), until=10**9, amend=False, ranks=1)
    assert len(steps) == sum(stage.steps for stage in stages)
    spans = [
        (name, span)
        for step in steps
        for name, number in step.samples
        for span in trainer.data.cut(name, stages[step.stage])[number]
    ]
    assert len(spans) == len(set(spans))
    assert not any("new epoch" in line for line in trainer.log)


@pytest.mark.parametrize("number", sorted({*EXAMPLES, *ONCE_FAILED}))
def test_the_order_is_one_that_the_list_model_allows(number, files, folder):
    draw = random.Random(number)
    entry = ("train", "attach", "train", "feed", "sampler")[number % 5]
    if entry == "sampler":
        check_sampler(draw, folder)
    elif entry == "train":
        check_trainer(draw, entry, partial(Train, files), folder)
    else:
        kind = Attach if entry == "attach" else Feed
        check_trainer(draw, entry, partial(kind, Lists(), has_store=draw.random() < 0.4), folder)
