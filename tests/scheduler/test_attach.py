"""`d3ds.attach` in a user's loop: epochs, state, fall-backs and refusals."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import zarr

import d3ds
from d3ds.backends.choose import backend_for
from d3ds.backends.ownership import check_one_owner
from d3ds.order.shuffle import shuffled_batches
from d3ds.store.contents import ledger
from tests.support.engines import (
    Awkward,
    Setup,
    error_of,
    logged_messages,
    scheduled_run,
    token_dataset,
    train,
    weights_of,
)

SETTINGS = {"policy": "d3", "window": 3, "sketch_dim": 50}


def rows_seen_in_two_loops(store):
    engine, data = Setup(2).engine(), token_dataset(21)
    numbered = [sample | {"id": index} for index, sample in enumerate(data)]
    scheduler = d3ds.attach(
        engine, numbered, store=store, loss_fn=lambda e, b: e(b["tokens"]), **SETTINGS
    )
    seen, lengths = [], []
    for _ in range(2):
        lengths.append(len(scheduler))
        for batch in scheduler:
            engine.backward(engine(batch["tokens"]))
            engine.step()
            seen += batch["id"].tolist()
    return seen, lengths


def test_a_loop_is_an_epoch_and_the_ledger_is_what_the_ranks_trained_on(ranks, tmp_path):
    (first, lengths), (second, _) = ranks[2].run(rows_seen_in_two_loops, tmp_path)
    trained = np.stack([first, second], axis=1).ravel().tolist()
    assert lengths == [4 * 3, 3 * 3]
    assert trained == [sample for entry in ledger(tmp_path) for sample in entry["samples"]]
    assert sorted(trained[:21]) == sorted(trained[21:]) == list(range(21))


def run_with_checkpoints(setup, folder, until, model_seed=0):
    engine = setup.engine(Awkward(seed=model_seed))
    engine.module.block[2].p = 0
    torch.manual_seed(100 + dist.get_rank())
    scheduler = d3ds.attach(engine, token_dataset(), store=folder / "store", steps=8, **SETTINGS)
    saved = d3ds.load_checkpoint(engine, folder / "checkpoints")
    if saved is not None:
        scheduler.load_state_dict(json.loads(saved["scheduler"]))
    train(engine, scheduler, until)
    state = {"scheduler": json.dumps(scheduler.state_dict())}
    d3ds.save_checkpoint(engine, folder / "checkpoints", state)
    return weights_of(engine), list(ledger(folder / "store"))


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_another_world_size_restores_tied_and_frozen_weights(ranks, tmp_path, stage):
    """The resuming process starts from other weights, so all must come from the checkpoint."""
    weights, entries = ranks[1].first(run_with_checkpoints, Setup(stage), tmp_path / "a", 8)
    ranks[2].run(run_with_checkpoints, Setup(stage), tmp_path, 4)
    found = ranks[3].first(run_with_checkpoints, Setup(stage), tmp_path, 8, model_seed=1)
    assert found[1] == entries
    for name, value in weights.items():
        np.testing.assert_allclose(found[0][name], value, atol=2e-5, err_msg=name)


def resume_from_version_1(store):
    engine = Setup(0, micro=6).engine()
    scheduler = d3ds.attach(engine, FixedData(), store=store, steps=7, window=3, sketch_dim=8)
    scheduler.load_state_dict(json.loads(Path(__file__).with_name("state-1.json").read_text()))
    return [row for batch in scheduler for row in [batch["tokens"][:, 0].tolist()]]


class FixedData:
    fingerprint = "the same in every release"

    def __len__(self):
        return 23

    def __getitem__(self, index):
        return {"tokens": (index + torch.arange(9) ** 2 * index) % 23}


def test_a_state_and_store_of_version_1_resume(ranks, tmp_path):
    """The state was saved after step 4, and the store had gone on to step 7."""
    store = shutil.copytree(Path(__file__).parents[1] / "store" / "version-1.zarr", tmp_path / "s")
    stored = [entry["samples"] for entry in ledger(store)]
    resumed = ranks[1].first(resume_from_version_1, store)
    assert sorted(resumed) == sorted(stored[4:])  # its later windows are ordered again


def run_with_a_poisoned_probe(store, estimator):
    engine, passes = Setup(3, micro=3).engine(), []
    poisoned = (4 if estimator == "secant" else 2, 1)  # a pass that takes a batch's gradient
    settings = SETTINGS | {"estimator": estimator}

    def loss_fn(engine, batch):
        passes.append(None)
        return engine(**batch) * (torch.nan if (len(passes), dist.get_rank()) == poisoned else 1)

    with logged_messages() as messages:
        scheduler = d3ds.attach(
            engine, token_dataset(), store=store, steps=6, loss_fn=loss_fn, **settings
        )
        return train(engine, scheduler), messages


@pytest.mark.parametrize("estimator", ["secant", "hutchinson"])
def test_a_non_finite_probe_on_one_rank_keeps_the_shuffled_order(ranks, tmp_path, estimator):
    (losses, messages), _ = ranks[2].run(run_with_a_poisoned_probe, tmp_path, estimator)
    assert messages == ["window 0 keeps its shuffled order: the probe's gradient is not finite"]
    assert np.isfinite(losses).all()
    shuffled = shuffled_batches(60, 6, 3, seed=0).tolist()
    assert [entry["samples"] for entry in ledger(tmp_path)][:3] == shuffled
    assert np.isfinite(zarr.open_group(tmp_path, mode="r")["advantage"][1]).all()


def attach_errors(folder):
    engine, data = Setup(2).engine(), token_dataset()
    sgd = Setup(0).engine(optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.1))
    quantized = Setup(0).engine()
    quantized.config["zero_optimization"]["zero_quantized_weights"] = True
    scheduler = d3ds.attach(engine, data, **SETTINGS)
    state, batches = scheduler.state_dict(), iter(scheduler)
    next(batches)
    return [
        error_of(d3ds.attach, engine, data, windw=3),
        error_of(d3ds.attach, engine, data, estimator="newton"),
        error_of(d3ds.attach, engine.module, data),
        error_of(d3ds.attach, engine, 7),
        error_of(d3ds.attach, engine, data, batch_size=4),
        error_of(d3ds.attach, engine, data[:5]),
        error_of(d3ds.attach, engine, data[dist.get_rank() :: 2]),
        error_of(d3ds.attach, sgd, data, estimator="adam"),
        error_of(d3ds.attach, quantized, data, policy="d3"),
        error_of(d3ds.attach, engine, data, store=folder),
        error_of(scheduler.state_dict),
        error_of(d3ds.attach(engine, token_dataset(seed=1), **SETTINGS).load_state_dict, state),
        error_of(scheduler.load_state_dict, state | {"format_version": 99}),
    ]


def test_refusals_name_their_cause_on_every_rank(ranks, tmp_path):
    (tmp_path / "notes.txt").touch()
    causes = [
        "windw: unknown key; did you mean 'window'?",
        "estimator: should be 'secant', 'hutchinson'",
        "optimizer and batch_size are needed",
        "map-style or an iterable dataset",
        "batch_size is 4, but the engine's config says 6",
        "5 samples, and one batch needs 6",
        "the same whole dataset",
        "which SGD does not keep",
        "zero_quantized_weights: d3ds does not support ZeRO++",
        "it holds notes.txt",
        "not in the middle of one",
        "the dataset 'data' has changed",
        "format version 99",
    ]
    for errors in ranks[2].run(attach_errors, tmp_path):
        for cause, error in zip(causes, errors, strict=True):
            assert cause in error


def ownership_error(shift):
    backend = backend_for(Setup(3).engine())
    if dist.get_rank() == 1:
        shard = backend.shards[0]
        backend.shards[0] = dataclasses.replace(
            shard, start=shard.start + shift, stop=shard.stop + shift
        )
    return error_of(check_one_owner, backend)


def test_a_misplaced_shard_is_found_though_the_count_is_right(ranks):
    assert ranks[2].run(ownership_error, 0) == [None, None]
    assert all("embed.weight" in error for error in ranks[2].run(ownership_error, -1))


def test_a_rerun_with_the_same_first_weights_reuses_every_window(ranks, tmp_path):
    ranks[2].run(scheduled_run, Setup(1), tmp_path, steps=6, **SETTINGS)
    log = (tmp_path / "log" / "commits.jsonl").read_bytes()
    ranks[1].run(scheduled_run, Setup(3), tmp_path, steps=6, loss_fn=pytest.fail, **SETTINGS)
    assert (tmp_path / "log" / "commits.jsonl").read_bytes() == log
