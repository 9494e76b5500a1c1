"""Through any amendments, kills and rewinds, each source keeps its place."""

import random
from collections import Counter, defaultdict
from functools import partial
from itertools import accumulate

import numpy as np
import pytest

from d3ds import open_run
from d3ds.errors import D3dsError
from d3ds.run.manifest import checkpoint_step, checkpoints_in
from d3ds.run.rewind import rewind
from tests.support.paper_runs import train_on_paper
from tests.support.runs import GPT2, cli, write_text

SIZES = {"a": 41, "b": 23, "c": 30, "d": 17}


@pytest.fixture
def config(tmp_path):
    paths = {n: write_text(tmp_path / f"{n}.jsonl", "abcdefgh", size) for n, size in SIZES.items()}

    def config(sources, batch_size=4, policy="balance", pool=1, **train):
        """`sources` are names, or weights by name."""
        weights = sources if isinstance(sources, dict) else dict.fromkeys(sources)
        listed = [{"path": paths[name], "weight": weight} for name, weight in weights.items()]
        train = {"batch_size": batch_size, "checkpoint_every": 2, **(train or {"steps": 500})}
        return {
            "model": GPT2,
            "data": {"train": listed, "seq_len": 16},
            "train": train,
            "schedule": {"policy": policy, "window": 5, "pool": pool},
            "output": str(tmp_path / "run"),
        }

    return config


def trained(folder):
    """For each step, its samples as (source, number within it)."""
    run, steps = open_run(folder / "run"), []
    for stage, ids in zip(run.ledger_stages, run.ledger, strict=True):
        names, sizes = zip(*list(run._sources.values())[stage], strict=True)
        samples = [(name, n) for name, size in zip(names, sizes, strict=True) for n in range(size)]
        steps.append([samples[index] for index in ids[ids >= 0]])
    return steps


def assert_even(folder, since):
    """At each window's end, no sample has been trained twice more than another of its source.

    One that was ever lost or repeated breaks that, at the latest in its source's next epoch.
    """
    run, counts, checked = open_run(folder / "run"), Counter(), defaultdict(set)
    firsts = accumulate(np.bincount(run.ledger_stages), initial=0)
    by_stage = zip(firsts, run.stages or [None], strict=False)
    ends = {first + window.stop for first, stage in by_stage for window in run.windows(stage)}
    for step, samples in enumerate(trained(folder), 1):
        counts.update(samples)
        for name, size in SIZES.items() if step in ends and step >= since else ():
            own = [counts[name, number] for number in range(size)]
            assert max(own) - min(own) <= 1, (step, name, own)
            checked[name].add(min(own))
    assert all(len(epochs) > 2 for epochs in checked.values()) and len(checked) == len(SIZES)


def anything(generator):
    names = generator.sample(list(SIZES), generator.randint(1, 4))
    weights = {name: generator.choice([1, 2, 7]) for name in names}
    return generator.choice([names, weights]), generator.choice([2, 4, 6])


def live(folder, generator, make, lives):
    """Returns the last step. Most lives end inside a window, and after their last checkpoint."""
    step = train_on_paper(make(*anything(generator)), until=generator.randint(2, 12))
    for _ in range(lives):
        if generator.random() < 0.3:
            saved = list(map(checkpoint_step, checkpoints_in(folder / "run" / "checkpoints")))
            step, _ = rewind(folder / "run", generator.choice(saved[:6]))
        values = make(*anything(generator))
        for amend in [True, False][: generator.randint(1, 2)]:
            step = train_on_paper(values, step + generator.randint(0, 7), amend)
    return step


@pytest.mark.parametrize("seed", range(6))
def test_no_sample_is_lost_or_repeated(config, tmp_path, seed):
    step = live(tmp_path, random.Random(seed), config, lives=8)
    train_on_paper(config(SIZES, batch_size=8), step + 70, amend=True)
    assert_even(tmp_path, since=step + 25)  # by then, no sample that was put back still waits
    cli("store", "verify", tmp_path / "run")


@pytest.mark.parametrize("seed", range(2))
def test_nor_while_the_batch_ramps_up(config, tmp_path, seed):
    generator = random.Random(seed)

    def ramped(sources, batch_size):
        ramp = {"start": 1, "steps": 20 + 5 * len(sources)}
        return config(sources, batch_size, steps=500, batch_ramp=ramp)

    step = live(tmp_path, generator, ramped, lives=6)
    train_on_paper(ramped(SIZES, 8), step + 90, amend=True)
    assert_even(tmp_path, since=step + 40)
    cli("store", "verify", tmp_path / "run")


@pytest.mark.parametrize("seed", range(3))
def test_nor_from_a_pool(config, tmp_path, seed):
    pooled = partial(config, pool=3)
    step = live(tmp_path, random.Random(seed), pooled, lives=8)
    train_on_paper(pooled(SIZES, batch_size=8), step + 70, amend=True)
    assert_even(tmp_path, since=step + 25)


@pytest.mark.parametrize("seed", range(3))
def test_nor_over_stages_that_share_and_replay_sources(config, tmp_path, seed):
    def staged(sources, batch_size):
        stages = [
            {"name": "first", "train": {"steps": 11}},
            {"name": "second", "train": {"steps": 9}, "replay": 0.25, "data": config("d")["data"]},
            {"name": "third"},
        ]
        return config(sources, batch_size) | {"stages": stages}

    step = max(live(tmp_path, random.Random(seed), staged, lives=8), 20)
    train_on_paper(staged(SIZES, 8), step + 70, amend=True)
    assert_even(tmp_path, since=step + 25)  # by then, no sample that was put back still waits


@pytest.mark.parametrize("at", [2, 8, 16, 18])
def test_epochs_stay_whole_with_another_source_and_batch_size(config, tmp_path, at):
    """The first epoch has 16 steps."""
    train_on_paper(config("ab", epochs=2), until=at + 1)
    train_on_paper(config("cba", batch_size=6, epochs=2), amend=True)
    samples = [sample for step in trained(tmp_path) for sample in step]
    expected = Counter({(name, n): 2 for name in "ab" for n in range(SIZES[name])})
    expected += {("c", n): 2 if at < 16 else 1 for n in range(SIZES["c"])}
    assert 0 <= len(samples) - expected.total() < 6
    assert Counter(samples[: expected.total() // 6 * 6]) <= expected <= Counter(samples)


def test_new_weights_hold_from_the_checkpoint_on(config, tmp_path):
    train_on_paper(config({"a": 3, "b": 1}, policy="shuffle"), until=3)
    before = trained(tmp_path)
    train_on_paper(config({"c": 1, "b": 3}, policy="shuffle"), until=8, amend=True)
    after = trained(tmp_path)
    assert after[:2] == before[:2]
    assert all(Counter(name for name, _ in step) == {"b": 3, "c": 1} for step in after[2:])
    assert next(s for s in before[2] if s[0] == "b") in after[2]


def test_a_rewind_undoes_the_amendments_after_it(config, tmp_path):
    train_on_paper(config("ab"), until=14)
    whole = trained(tmp_path)
    rewind(tmp_path / "run", 8)
    train_on_paper(config({"b": 1, "c": 2}, batch_size=6), until=14, amend=True)
    with pytest.raises(D3dsError, match="Add --amend"):
        train_on_paper(config("ab"))
    rewind(tmp_path / "run", 9)
    assert open_run(tmp_path / "run").sources == ["a", "b"]
    train_on_paper(config("ab"), until=14)
    assert trained(tmp_path) == whole
