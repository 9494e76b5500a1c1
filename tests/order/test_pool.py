"""`schedule.pool`: what is passed over is recorded, returns in time, and is no special kind."""

import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ttest_ind

import d3ds
from d3ds.order.cursor import ABSENT
from d3ds.order.state import OrderState
from d3ds.store.contents import ledger
from tests.policies.test_balance import noise, texts
from tests.support.loops import Loop, numbered
from tests.support.orders import batches, mixture
from tests.support.paper_runs import train_on_paper
from tests.support.runs import GPT2, cli, write_text

POOLED = {"policy": "balance", "pool": 4, "window": 6}


@given(
    st.lists(st.tuples(st.integers(1, 30), st.integers(1, 5)), min_size=1, max_size=3),
    st.integers(2, 5),
    st.lists(st.integers(1, 9), min_size=1, max_size=12),
)
def test_whatever_is_chosen_no_sample_gets_two_turns_ahead(sources, size, windows):
    sizes, weights = zip(*sources, strict=True)
    order, firsts = mixture(sizes, 3, weights=weights), np.cumsum([0, *sizes])
    state, slots = order.begin(OrderState()), batches(order, sum(windows))
    turns, start, generator = np.zeros(firsts[-1], int), 0, np.random.default_rng(0)
    for steps in windows:
        drawn = order.draw(state, start, start + steps, size)
        offered = drawn.samples.reshape(steps, size, 3).transpose(0, 2, 1)
        chosen = [generator.choice(own[own != ABSENT]) for own in offered.reshape(-1, size)]
        unpooled, start = slots[start : start + steps].ravel(), start + steps
        np.testing.assert_equal(*(np.searchsorted(firsts, x, "right") for x in (chosen, unpooled)))
        np.add.at(turns, chosen, 1)
        assert all(np.ptp(own) <= 1 for own in np.split(turns, firsts[1:-1]))
        state = order.after(drawn.state, np.array(chosen))
        state = OrderState.from_json(json.loads(json.dumps(state.to_json())))


def test_what_is_passed_over_is_recorded_and_returns_before_anything_repeats(tmp_path):
    trained = Loop(numbered(200), steps=100, store=tmp_path / "store", **POOLED).train()
    for epoch in np.reshape(trained, (2, -1)):
        assert sorted(epoch) == list(range(200))
    entries = list(ledger(tmp_path / "store"))
    assert [entry["samples"] for entry in entries] == trained
    offered = [n for entry in entries[:12] for n in entry["samples"] + entry["left_out"]]
    assert len(offered) == len(set(offered)) == 12 * 4 * 4
    assert entries[49]["left_out"] == []  # an epoch's last samples have no rivals


@pytest.mark.parametrize("has_store", [True, False])
def test_a_resume_gives_the_same_order(tmp_path, has_store):
    expected = Loop(numbered(90), steps=60, **POOLED).train()
    store, trained, saved = tmp_path / "store" if has_store else None, [], None
    for until in (3, 6, 17, 22, 23, 40, None):
        loop = Loop(numbered(90), steps=60, store=store, **POOLED)
        trained += (loop.load(saved) if saved else loop).train(until)
        saved = loop.save()
    assert trained == expected


def test_weights_and_a_subset_hold():
    sources = {"a": numbered(400), "b": numbered(50, first=400)}
    settings = {"mix": {"weights": {"a": 1, "b": 3}}, "order": {"subset": np.arange(450) % 2 == 0}}
    trained = np.ravel(Loop(sources, steps=30, **settings, **POOLED).train())
    assert not (trained % 2).any()
    assert (trained.reshape(5, -1) >= 400).sum(axis=1).tolist() == [18] * 5
    assert set(Counter(trained[trained >= 400]).values()) == {3, 4}


def test_a_sampler_resumes_within_and_across_epochs():
    sampler = d3ds.BalancedBatchSampler(texts(120), 4, pool=3, window=7)
    first = list(sampler)
    sampler.set_epoch(1)
    second = list(sampler)
    assert sorted(np.ravel(first)) == sorted(np.ravel(second)) == list(range(120))
    sampler.set_epoch(1, 11)
    assert list(sampler) == second[11:] != first[11:]


def test_it_cancels_more_noise_and_favours_no_length_or_topic():
    dataset = texts(13_000, longest=60)
    kept = {}
    for pool in (1, 8):
        steps = iter(d3ds.BalancedBatchSampler(dataset, 8, pool=pool, window=184))
        kept[pool] = np.array([next(steps) for _ in range(200)])
    assert noise(dataset, kept[8], 0.99) < noise(dataset, kept[1], 0.99) / 2
    is_kept = np.isin(np.arange(len(dataset)), kept[8])
    for trait in (len, np.median, lambda tokens: len(set(tokens))):
        values = np.array([trait(tokens) for tokens in dataset])
        assert ttest_ind(values[is_kept], values[~is_kept]).pvalue > 0.01


@pytest.mark.parametrize(
    ("dataset", "keywords", "message"),
    [
        (iter(numbered(99)), {}, "pool"),
        (numbered(99), {"shadow": True}, "cannot be a shadow"),
        (numbered(99), {"pool": 0}, "pool: should be greater"),
    ],
)
def test_refusals(dataset, keywords, message):
    with pytest.raises(d3ds.D3dsError, match=message):
        Loop(dataset, steps=5, **POOLED | keywords)


def test_it_chooses_among_the_next_samples_of_a_static_order():
    order = {"method": "sort", "score": np.arange(200)}
    trained = np.array(Loop(numbered(200), steps=50, order=order, **POOLED).train())
    assert sorted(trained.flat) == list(range(200))
    assert 24 <= trained[:6].max() < 4 * 24


def test_another_policy_says_that_it_has_no_pool():
    with pytest.warns(UserWarning, match="pool has no effect"):
        assert len(Loop(numbered(40), policy="shuffle", pool=4).train()) == 10


def test_a_config_is_exported_as_it_trains_through_a_ramp(tmp_path):
    files = [write_text(tmp_path / f"{name}.jsonl", "abcdefgh", 40) for name in "ab"]
    values = {
        "model": GPT2,
        "data": {"train": files, "seq_len": 16},
        "train": {"steps": 30, "batch_size": 4, "batch_ramp": {"start": 2, "steps": 9}},
        "schedule": POOLED,
        "output": str(tmp_path / "run"),
    }
    (tmp_path / "run.yaml").write_text(json.dumps(values))
    assert "from a pool of 4" in cli("check", tmp_path / "run.yaml")
    cli("export", tmp_path / "run.yaml", "--index", tmp_path / "index.npy")
    train_on_paper(values, 30)
    trained = [n for entry in ledger(tmp_path / "run") for n in entry["samples"]]
    assert trained == np.load(tmp_path / "index.npy").tolist()


def test_a_later_stage_goes_on_with_what_a_pool_has_left(tmp_path):
    data = {"train": write_text(tmp_path / "a.jsonl", "abcdefgh", 40), "seq_len": 16}
    stages = [{"name": "one", "schedule": POOLED}, {"name": "two"}]
    train = {"steps": 5, "batch_size": 4}
    run, values = tmp_path / "run", {"model": GPT2, "data": data, "train": train, "stages": stages}
    train_on_paper(values | {"output": str(run)})
    trained = [n for entry in ledger(run) for n in entry["samples"]]
    assert len(set(trained)) == len(trained) == 40
