"""`context_ramp`: every token once, the same tokens in each step, and pieces far apart."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import d3ds
from d3ds.order.context import ramped_pieces, spread
from d3ds.rows import codes_of, samples_of
from d3ds.store.contents import ledger
from tests.support.loops import VOCABULARY, Loop

LENGTH = 16
RAMP = {"start": 2, "steps": 12}


def rows(count, first=0):
    """Beside its tokens, each row has the place of each in all the text."""
    tokens = torch.randint(VOCABULARY, (count, LENGTH), generator=torch.Generator().manual_seed(0))
    places = torch.arange(first * LENGTH, (first + count) * LENGTH).view(count, LENGTH)
    return [{"input_ids": a, "number": b} for a, b in zip(tokens, places, strict=True)]


def loop(dataset, **keywords):
    return Loop(dataset, **{"context_ramp": RAMP, "policy": "balance", "window": 5} | keywords)


def places(steps):
    return [place for step in steps for row in step for place in row]


@pytest.mark.parametrize(
    ("start", "seq_len", "expected"),
    [
        (32, 512, [(0, 16), (25, 8), (50, 4), (75, 2), (100, 1)]),
        (100, 600, [(0, 4), (50, 2), (100, 1)]),
        (32, 513, [(0, 1)]),
        (512, 512, [(0, 1)]),
    ],
)
def test_the_context_doubles_at_even_intervals(start, seq_len, expected):
    assert ramped_pieces(start, seq_len, 100) == expected


@given(st.integers(1, 20), st.integers(1, 5), st.sampled_from([2, 4, 16]), st.integers(0, 99))
def test_each_piece_comes_once_and_in_a_step_of_its_own(steps, width, count, key):
    samples = np.arange(steps * width).reshape(steps, width)
    pieces = spread(samples, count, key)
    for sample in samples.flat:
        at, columns = np.nonzero(samples_of(pieces) == sample)
        assert sorted(codes_of(pieces[at, columns]) - count) == list(range(count))
        assert len(set(at)) == min(count, steps)
        assert set(columns // count) == {sample % width}


@pytest.mark.parametrize(
    "keywords",
    [
        {"policy": "shuffle"},
        {},
        {"pool": 3},
        {"policy": ["balance", "d3"], "sketch_dim": 16},
        {"micro_batch_size": 1},
        {"order": {"method": "sort", "score": np.arange(80)}},
        {"num_workers": 1},
    ],
    ids=str,
)
def test_an_epoch_has_each_token_once_and_a_resume_is_exact(keywords, tmp_path):
    trained = loop(rows(80), steps=20, store=tmp_path / "whole", **keywords).train()
    assert [len(step[0]) for step in trained] == [2] * 4 + [4] * 4 + [8] * 4 + [16] * 8
    assert {len(places([step])) for step in trained} == {4 * LENGTH}
    assert sorted(places(trained)) == list(range(80 * LENGTH))
    assert all((np.diff(step) == 1).all() for step in trained)
    for step, entry in zip(trained, ledger(tmp_path / "whole"), strict=True):
        first = np.array(entry["samples"]) * LENGTH + np.array(entry.get("pieces", 0)) * len(
            step[0]
        )
        assert first.tolist() == [row[0] for row in step]
        assert entry.get("pieces_per_sample", 1) == LENGTH // len(step[0])
    run = d3ds.open_run(tmp_path / "whole")
    assert run.ledger_pieces[5, :16].tolist() == [row[0] % LENGTH // 4 for row in trained[5]]

    resumed, saved = [], None
    for until in (2, 4, 9, None):
        again = loop(rows(80), steps=20, store=tmp_path / "parts", **keywords)
        resumed += (again.load(saved) if saved else again).train(until)
        saved = again.save()
    assert resumed == trained


@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(st.integers(1, 5), st.sampled_from([2, 4, 6]), st.integers(4, 30)), max_size=4
    ),
    st.sampled_from([1, 2]),
)
def test_no_token_is_lost_or_repeated_through_amendments(tmp_path_factory, lives, pool):
    store, data = tmp_path_factory.mktemp("run") / "store", rows(150)
    trained, saved = [], None
    for steps, batch_size, ramp in [*lives, (80, 2, 8)]:
        keywords = {"batch_size": batch_size, "context_ramp": {"start": 2, "steps": ramp}}
        life = loop(data, steps=500, store=store, pool=pool, **keywords)
        if saved:
            life.scheduler.load_state_dict(saved, amend=True)
        steps = life.train(len(trained) + steps)
        assert {len(places([step])) for step in steps} == {batch_size * LENGTH}
        trained, saved = trained + steps, json.loads(json.dumps(life.scheduler.state_dict()))
    assert sorted(places(trained)[: 150 * LENGTH]) == list(range(150 * LENGTH))
    assert [len(entry["samples"]) for entry in ledger(store)] == list(map(len, trained))


def test_an_exclusion_drops_the_pieces_that_were_still_to_come():
    first = loop(rows(80), steps=20)
    begun = first.train(1)
    bad = begun[0][0][0] // LENGTH
    second = loop(rows(80), steps=20, exclude=[bad])
    second.scheduler.load_state_dict(first.scheduler.state_dict(), amend=True)
    rest = places(second.train(19))
    assert bad not in np.array(rest) // LENGTH
    assert max(Counter(places(begun) + rest).values()) == 1


def test_weights_hold_in_each_step_and_the_batch_ramps_too():
    sources = {"a": rows(200), "b": rows(200, first=200)}
    keywords = {"mix": {"weights": {"a": 3, "b": 1}}, "batch_ramp": {"start": 4, "steps": 6}}
    trained = loop(sources, steps=14, batch_size=8, policy="shuffle", **keywords).train()
    assert [len(places([step])) // LENGTH for step in trained] == [4] * 6 + [8] * 8
    assert all((np.array(step) >= 200 * LENGTH).mean() == 0.25 for step in trained)


def test_a_default_length_stays_when_the_run_is_extended():
    first = loop(rows(200), steps=10, context_ramp={"start": 8})
    lengths = [len(step[0]) for step in first.train()]
    longer = loop(rows(200), steps=40, context_ramp={"start": 8}).load(first.save())
    assert lengths[0] == 8 and {len(step[0]) for step in longer.train()} == {16}


def test_a_stream_is_cut_too():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(rows(80))

    trained = loop(Stream(), steps=20).train()
    assert len(trained[0][0]) == 2 and sorted(places(trained)) == list(range(80 * LENGTH))


def test_packed_documents_begin_anew_in_each_piece():
    row = {"input_ids": list(range(8)), "position_ids": [0, 1, 2, 0, 1, 2, 3, 4]}
    model = torch.nn.Linear(1, 1)
    scheduler = d3ds.attach(
        model,
        [row | {"seq_lengths": [3, 5], "name": "a"}],
        optimizer=torch.optim.SGD(model.parameters()),
        batch_size=1,
        policy="shuffle",
        collate_fn=lambda pieces: pieces,
        context_ramp={"start": 4, "steps": 5},
    )
    assert next(iter(scheduler)) == [
        {
            "input_ids": [0, 1, 2, 3],
            "position_ids": [0, 1, 2, 0],
            "seq_lengths": [3, 1],
            "name": "a",
        },
        {"input_ids": [4, 5, 6, 7], "position_ids": [0, 1, 2, 3], "seq_lengths": [4], "name": "a"},
    ]


@pytest.mark.parametrize(
    ("dataset", "keywords", "message"),
    [
        ([[1] * 16, [1] * 12] * 9, {}, "rows of one length, and these have 12 and 16"),
        ([{"input_ids": [1] * 8, "labels": [-100] * 4 + [1] * 4}] * 9, {}, "never cuts conv"),
        ([{"prompt_ids": [1] * 8, "chosen_ids": [2] * 8}] * 9, {}, "context_ramp cuts rows of"),
        ([[1] * 15] * 9, {}, "rows of 15 tokens do not halve"),
        (rows(9), {"context_ramp": {}}, "needs its steps or tokens"),
        (rows(9), {"context_ramp": {"steps": 1, "tokens": 9}}, "either steps or tokens"),
    ],
)
def test_refusals(dataset, keywords, message):
    with pytest.raises(d3ds.D3dsError, match=message):
        loop(dataset, **keywords)
