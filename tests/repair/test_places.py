"""What an amendment does to epochs and weights. tests/order/test_stateful.py has the rest."""

from collections import Counter

import pytest

from d3ds import open_run
from d3ds.errors import D3dsError
from d3ds.run.rewind import rewind
from tests.support.paper_runs import train_on_paper
from tests.support.runs import GPT2, cli, write_text

SIZES = {"a": 41, "b": 23, "c": 30, "d": 17}


@pytest.fixture
def config(tmp_path):
    paths = {n: write_text(tmp_path / f"{n}.jsonl", "abcdefgh", size) for n, size in SIZES.items()}

    def config(sources, batch_size=4, policy="balance", **train):
        """`sources` are names, or weights by name."""
        weights = sources if isinstance(sources, dict) else dict.fromkeys(sources)
        listed = [{"path": paths[name], "weight": weight} for name, weight in weights.items()]
        train = {"batch_size": batch_size, "checkpoint_every": 2, **(train or {"steps": 500})}
        return {
            "model": GPT2,
            "data": {"train": listed, "seq_len": 16},
            "train": train,
            "schedule": {"policy": policy, "window": 5},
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
    cli("store", "verify", tmp_path / "run")
