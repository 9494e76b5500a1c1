"""`save_checkpoint` and `load_checkpoint` in a user's loop: other ranks, bytes, and bad weights."""

import pickle
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import d3ds
from d3ds.backends.ranks import rank
from tests.support.engines import (
    FP32_SUMS,
    OFFLOAD,
    Awkward,
    Setup,
    adamw,
    error_of,
    token_dataset,
    train,
    weights_of,
)
from tests.support.runs import snapshot


def momentum(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1, momentum=0.9)


def attached(setup, optimizer=adamw, seed=0):
    engine = setup.engine(Awkward(seed=seed), optimizer)
    engine.module.block[2].p = 0
    return engine, d3ds.attach(engine, token_dataset(), policy="shuffle", steps=4)


def whole_state(engine):
    """Master weights and optimizer state by parameter, through DeepSpeed's own getters."""
    from deepspeed.utils import safe_get_full_fp32_param

    trained = [p for p in engine.module.parameters() if p.requires_grad]
    return weights_of(engine), [safe_get_full_fp32_param(p).numpy().copy() for p in trained]


def save_and_go_on(setup, optimizer, folder):
    engine, scheduler = attached(setup, optimizer)
    train(engine, scheduler, until=2)
    d3ds.save_checkpoint(engine, folder, {"scheduler": scheduler.state_dict()})
    saved = whole_state(engine)
    train(engine, scheduler)
    return saved, weights_of(engine)


def load_and_go_on(setup, optimizer, folder):
    engine, scheduler = attached(setup, optimizer, seed=1)
    scheduler.load_state_dict(d3ds.load_checkpoint(engine, folder)["scheduler"])
    loaded = whole_state(engine)
    train(engine, scheduler)
    return loaded, weights_of(engine)


@pytest.mark.parametrize(
    ("setup", "optimizer", "sizes"),
    [
        (Setup(1), momentum, (2, 3)),
        (Setup(1, "bf16", more=FP32_SUMS), adamw, (2, 3)),
        (Setup(2, "bf16"), adamw, (3, 2)),
        (Setup(2, zero=OFFLOAD | {"parameter_alignment": True}), adamw, (3, 2)),
        (Setup(3, zero={"sub_group_size": 200}), adamw, (2, 3)),
        (Setup(3, "fp16", zero=OFFLOAD), adamw, (3, 2)),
        (Setup(3), momentum, (3, 2)),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_other_ranks_load_the_same_and_write_nothing(ranks, tmp_path, setup, optimizer, sizes):
    folder = tmp_path / "b[1]*?"
    saved, wanted = ranks[sizes[0]].first(save_and_go_on, setup, optimizer, folder)
    before = snapshot(tmp_path)
    loaded, found = ranks[sizes[1]].first(load_and_go_on, setup, optimizer, folder)
    np.testing.assert_equal(loaded, saved)
    assert snapshot(tmp_path) == before
    # Two more steps, which move each weight by up to 0.02, show the optimizer's state.
    distance = np.concatenate([np.abs(found[name] - wanted[name]).ravel() for name in wanted])
    assert distance.mean() < (1e-6 if setup.precision == "fp32" else 2e-4)


def resume_with_a_writer_of_deepspeed(stage, decoupled, folder):
    writer = {"type": "python", "decoupled": decoupled, "data_parallel": "replica"}
    setup = Setup(stage, more={"checkpoint": {"writer": writer}})
    # The decoupled writer's process would take seconds to start. Without it nothing is written.
    with (
        mock.patch("torch.multiprocessing.Process"),
        mock.patch("torch.multiprocessing.set_start_method"),
    ):
        return save_and_go_on(setup, adamw, folder), load_and_go_on(setup, adamw, folder)


@pytest.mark.parametrize(("stage", "decoupled"), [(1, False), (2, True), (3, True)])
def test_a_checkpoint_is_whole_whichever_writer_the_config_names(ranks, tmp_path, stage, decoupled):
    saved, loaded = ranks[2].first(resume_with_a_writer_of_deepspeed, stage, decoupled, tmp_path)
    np.testing.assert_equal(loaded, saved)


def files_opened_by_a_load(folder):
    engine, _ = attached(Setup(3))
    with mock.patch.object(torch, "load", wraps=torch.load) as load:
        d3ds.load_checkpoint(engine, folder)
    return {int(Path(call.args[0]).name.split("_")[3]) for call in load.call_args_list}


def test_a_rank_opens_only_the_files_that_overlap_its_share(ranks, tmp_path):
    ranks[3].run(save_and_go_on, Setup(3), adamw, tmp_path)
    assert ranks[2].run(files_opened_by_a_load, tmp_path) == [{0, 1}, {1, 2}]


@given(size=st.integers(1, 200), old=st.integers(1, 40), new=st.integers(1, 40))
def test_the_new_partitions_are_the_old_ones_end_to_end(size, old, new):
    from d3ds.backends.deepspeed.resharding import overlaps

    old_length, length = -(-size // old), -(-size // new)
    partitions = np.arange(old * old_length).reshape(old, old_length)
    for own in range(new):
        spans = overlaps(size, old_length, own * length, length)
        found = [value for old_rank, span in spans for value in partitions[old_rank, span]]
        assert found == list(range(size))[own * length :][:length]


def save_and_load_client_state(folder):
    engine, scheduler = attached(Setup(3))
    train(engine, scheduler, until=1)
    state = {"nested": [{"scheduler": scheduler.state_dict()}], "own": rank()}
    d3ds.save_checkpoint(engine, folder / "with", state)
    d3ds.save_checkpoint(engine, folder / "bare", {})
    assert d3ds.load_checkpoint(attached(Setup(3))[0], folder / "with") == state
    return len(pickle.dumps(state))


def test_the_schedulers_state_is_stored_once_and_each_rank_keeps_its_own(ranks, tmp_path):
    once = ranks[3].first(save_and_load_client_state, tmp_path / "b[1]")
    with_state, bare = (
        sum(path.stat().st_size for path in (tmp_path / "b[1]" / name).glob("*/*"))
        for name in ("with", "bare")
    )
    assert 0.9 * once < with_state - bare < 1.1 * once


def save_on_disks_of_their_own(folder):
    engine, _ = attached(Setup(0))
    with mock.patch("d3ds.backends.deepspeed.checkpoints._SECONDS_TO_APPEAR", 0):
        return error_of(partial(d3ds.save_checkpoint, engine, folder / str(rank()), {}))


def test_ranks_that_share_no_folder_are_refused(ranks, tmp_path):
    for error in ranks[2].run(save_on_disks_of_their_own, tmp_path):
        assert "rank 1 does not see the checkpoints of rank 0" in error
    assert not list(tmp_path.glob("*/step-00000000"))


def save_after_spoiling(setup, folder):
    engine, scheduler = attached(setup)
    train(engine, scheduler, until=1)
    save = partial(d3ds.save_checkpoint, engine, folder, {}, keep=1)
    save()
    train(engine, scheduler, until=2)
    master, state = next(iter(engine.basic_optimizer.state.items()))
    weight, errors = engine.module.embed.weight, []
    for tensor, bad in [
        (getattr(weight, "ds_tensor", weight), "nan"),
        (master, "-inf"),
        (state["exp_avg_sq"], "inf"),
    ]:
        values = tensor.data.view(-1)
        good = values[5].item()
        if rank() == 1:
            values[5] = float(bad)
        errors.append(error_of(save))
        values[5] = good
    return errors


@pytest.mark.parametrize("setup", [Setup(0), Setup(2, "bf16"), Setup(3, "bf16")], ids=str)
def test_what_is_not_finite_on_one_rank_is_never_saved(ranks, tmp_path, setup):
    for errors in ranks[2].run(save_after_spoiling, setup, tmp_path):
        master = "the master weights" if setup.stage else "the weight embed.weight"
        places = ["the weight embed.weight", master, "the optimizer's exp_avg_sq"]
        assert all(f"{p} are not finite" in e for p, e in zip(places, errors, strict=True)), errors
    assert [path.name for path in tmp_path.iterdir()] == ["step-00000001"]
