"""`layout: auto` puts samples with a common prefix into one pass, and prices what is computed."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import d3ds
from d3ds.data.samples.conversations import ChatDataset
from d3ds.loading.datasets import size_of
from d3ds.loading.layout import Layout
from tests.loading.test_layout import alone, attach, network
from tests.loading.test_sharing import WIDE, assert_same_gradients, counting_positions
from tests.support.runs import (
    assert_equal_to_rounding,
    cli,
    train_on_rank,
    write_config,
    write_records,
)
from tests.train.test_compile import compare
from tests.train.test_context_parallel import WINDOWED, assert_close
from tests.train.test_training import assert_matches_plain_training

SHARING = Layout("unpadded", 64, shares_prefixes=True)


def families(seed, count, members, stem=(20, 60), tail=(1, 20)):
    """Each family of samples has a stem of its own. They come in random order."""
    generator = np.random.default_rng(seed)

    def tokens(bounds):
        return generator.integers(1, 30, generator.integers(*bounds))

    stems = [tokens(stem) for _ in range(count)]
    rows = [np.append(each, tokens(tail)) for each in stems for _ in range(members)]
    return [rows[n] for n in generator.permutation(len(rows))]


def sizes_of(rows):
    return np.array([size_of(row, signed=True) for row in rows])


def distinct(rows, parts):
    return sum(
        len({rows[n][:end].tobytes() for n in part for end in range(1, len(rows[n]) + 1)})
        for part in parts
    )


@given(
    *(st.integers(0, 99), st.integers(1, 5), st.integers(1, 6), st.integers(1, 4)),
    *(st.integers(1, 6), st.sampled_from([None, 80, 200]), st.sampled_from([1, 1 / 8])),
)
def test_grouping_keeps_the_bounds_and_never_promises_more_than_it_saves(
    seed, count, members, ranks, micro, bound, room
):
    rows = families(seed, count, members)
    layout = Layout("unpadded", 64, bound, shares_prefixes=True, room_of_repeat=room)
    sizes = sizes_of(rows)
    passes = layout.arrange(sizes, ranks, micro)
    parts, work = [part for each in passes for part in each], layout.work(sizes, passes)
    assert sorted(np.concatenate(parts)) == list(range(len(rows)))
    assert work.tokens - work.shared >= distinct(rows, parts)
    for part in parts if bound else ():
        computed = distinct(rows, [part])
        assert computed + room * (sizes[part, 0].sum() - computed) <= bound
    assert bound or len(passes) == -(-len(rows) // (ranks * micro))
    blind = Layout("unpadded", 64, bound).arrange(sizes, ranks, micro)
    assert work.cost_of_slowest <= layout.work(sizes, blind).cost_of_slowest * (1 + 1e-9)


@pytest.mark.parametrize(("count", "ranks"), [(8, 1), (8, 4), (1, 4), (2, 8)])
def test_long_prefixes_are_computed_about_as_seldom_as_the_passes_allow(count, ranks):
    rows = families(0, count, 64 // count, stem=(400, 440), tail=(20, 60))
    passes = SHARING.arrange(sizes_of(rows), ranks, 8)
    parts = [part for each in passes for part in each]
    stems = sum(len({rows[n][:20].tobytes() for n in part}) for part in parts)
    assert stems <= 9 and len(parts) == 8
    assert SHARING.work(sizes_of(rows), passes).ratios()["waiting"] < 1.25


def test_a_samples_own_documents_share_too():
    stem = np.arange(1, 41)
    positions = np.concatenate([np.arange(40), np.arange(35)])
    sizes = size_of({"input_ids": np.append(stem, stem[:35]), "position_ids": positions}, True)[
        None
    ]
    assert SHARING.work(sizes, SHARING.arrange(sizes, 1, 1)).shared == 35


@pytest.mark.parametrize("keywords", [{}, {"micro_batch_tokens": 300}, {"watch": True}])
@pytest.mark.parametrize("is_even", [False, True])
def test_attach_shares_and_has_the_gradient_of_each_sample_by_itself(tmp_path, keywords, is_even):
    rows = families(1, 3, 4, *([(40, 41), (9, 10)] if is_even else [(40, 50), (5, 15)]))
    data = [{"input_ids": row, "labels": row} for row in map(torch.from_numpy, rows)]
    model, reference = d3ds.share_prefixes(network("llama", **WIDE)), network("llama", **WIDE)
    tokens = sum(map(len, rows))
    sum(alone(reference, s) * (len(s["labels"]) - 1) / (tokens - 12) for s in data).backward()
    scheduler = attach(model, data, store=tmp_path, **keywords)
    steps = scheduler.by_step()
    batches = next(steps)
    with counting_positions(model) as seen:
        for batch, weight in zip(batches, scheduler.loss_weights, strict=True):
            (model(**batch).loss * weight / len(batches)).backward()
    assert_same_gradients(model, reference)
    if "watch" in keywords:
        assert (sum(seen), scheduler.work.shared) == (tokens, 0)
    else:
        assert sum(seen) == distinct(rows, [part.ids for part in scheduler.micro_batches])
        assert sum(seen) <= tokens - scheduler.work.shared < 0.55 * tokens


def with_system_prompts(folder, **sections):
    systems = [
        "Answer in a word or two, and never in more. " * 2,
        "You add numbers. Show no work. " * 2,
    ]
    records = [
        {"system": systems[n % 2], "prompt": f"{n} + {n * n}?", "completion": f"It is {n + n * n}."}
        for n in range(32)
    ]
    data = {"train": write_records(folder / "chats.jsonl", records), "valid": [], "seq_len": 200}
    train = {"steps": 3, "batch_size": 8, "micro_batch_size": 2, "checkpoint_every": 3, "lr": 1e-3}
    model = WINDOWED | {"settings": WINDOWED["settings"] | {"sliding_window": 70}}
    return write_config(folder, **{"model": model, "data": data, "train": train} | sections)


def train_and_note_reads(config, *overrides):
    read, original = set(), ChatDataset.__getitem__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ChatDataset, "__getitem__", lambda s, n: read.add(n) or original(s, n))
        assert "finished 3" in train_on_rank(config, *overrides) or torch.distributed.get_rank()
    return read


def test_a_run_shares_as_check_predicts_and_trains_as_plain_pytorch(ranks, tmp_path):
    config = with_system_prompts(tmp_path, schedule={"policy": "shuffle"}, deepspeed="zero3")
    predicted = cli("check", config, "--ranks", 2).split("prefixes save at least ")[1]
    reads = ranks[2].run(train_and_note_reads, config)
    assert_matches_plain_training(config, tmp_path / "run")
    saved = 1 - json.loads((tmp_path / "run/summary.json").read_text())["computed"]
    assert saved > 0.2 and saved == pytest.approx(int(predicted.split("%")[0]) / 100, abs=0.07)
    trained = set(np.concatenate(d3ds.open_run(tmp_path / "run").ledger).tolist())
    assert reads[0] & reads[1] == {0}  # which each rank reads to see the fields
    assert reads[0] ^ reads[1] == trained - {0}


@pytest.mark.parametrize(
    "change",
    [
        "train.micro_batch_tokens=260",
        pytest.param("train.context_parallel=2", marks=pytest.mark.variant),
    ],
)
def test_sharing_changes_no_samples_loss_and_no_sketch(ranks, tmp_path, change):
    config = with_system_prompts(tmp_path, schedule={"policy": "d3", "window": 3})
    ranks[1].first(train_on_rank, config, "train.layout=fixed", f"output={tmp_path / 'plain'}")
    ranks[2].first(train_on_rank, config, change)
    assert json.loads((tmp_path / "run/summary.json").read_text())["computed"] < 0.8
    assert_equal_to_rounding(tmp_path / "run", tmp_path / "plain")
    found, wanted = (d3ds.open_run(tmp_path / name) for name in ("run", "plain"))
    assert_close(found.metrics["grad_norm"], wanted.metrics["grad_norm"], "grad_norm")
    assert_close(found.sample_losses, wanted.sample_losses, "losses")
    assert_close(found.sketches(), wanted.sketches(), "sketches")


@pytest.mark.variant
def test_compiled_blocks_take_any_tree_with_no_break(ranks, tmp_path):
    config = with_system_prompts(tmp_path, schedule={"policy": "shuffle"})
    assert compare(ranks[1], config, "train.micro_batch_size=4") == (1, 0)
