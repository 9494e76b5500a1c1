"""`d3ds train` with Muon, and with ZeRO++'s hpZ."""

import json
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest

from d3ds.config.loading import load_config
from d3ds.errors import D3dsError
from d3ds.job.job import Job
from tests.support.neighbours import isolated
from tests.support.runs import (
    GPT2,
    assert_equal_to_rounding,
    assert_identical,
    metrics_of,
    train_on_rank,
    weights_of,
    write_config,
)

NO_DROPOUT = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
STEADY_GPT2 = GPT2 | {"settings": GPT2["settings"] | NO_DROPOUT}


def config_in(folder, deepspeed="zero3", train=(), policy="shuffle", **sections):
    folder.mkdir(exist_ok=True)
    if isinstance(deepspeed, dict):
        (folder / "ds.json").write_text(json.dumps(deepspeed))
        deepspeed = str(folder / "ds.json")
    train = {"optimizer": "muon", "steps": 4, "lr_schedule": "constant"} | dict(train)
    schedule = {"policy": policy}
    return write_config(folder, deepspeed=deepspeed, train=train, schedule=schedule, **sections)


def weights_around_a_step(config):
    """Through the trainer's own loop: the first weights, and those after its one step."""
    from d3ds.backends.deepspeed.state import whole_state_dict
    from d3ds.train.engine import build_engine

    first = whole_state_dict(build_engine(Job(load_config(config), 2)))
    return {name: value.float().numpy() for name, value in first.items()}, train_on_rank(config)


@pytest.mark.parametrize(
    ("deepspeed", "precision"), [("zero0", "bf16"), ("zero1", "fp32"), ("zero3", "bf16")]
)
def test_matrices_take_an_orthogonal_step_and_embeddings_adams(
    ranks, tmp_path, deepspeed, precision
):
    from safetensors.torch import load_file

    train = {"steps": 1, "precision": precision, "weight_decay": 0, "muon_lr": 0.5}
    before, log = ranks[2].first(weights_around_a_step, config_in(tmp_path, deepspeed, train))
    assert "finished 1 steps" in log
    after = load_file(tmp_path / "run" / "model" / "model.safetensors")
    steps = {name: value.float().numpy() - before[name] for name, value in after.items()}
    singular = np.linalg.svd(steps["transformer.h.0.mlp.c_fc.weight"], compute_uv=False)
    assert 0.6 * 0.5 < singular[10] < singular[0] < 1.3 * 0.5
    # Adam's first step moves each weight by the rate. In 16 bits without ZeRO it is the second,
    # since DeepSpeed begins with one on a zero gradient.
    share = (1 + 0.95) ** 0.5 / (1 + 0.9) if deepspeed == "zero0" else 1
    for table in ("wte", "wpe"):
        moved = abs(steps[f"transformer.{table}.weight"][:15])
        assert np.median(moved) == pytest.approx(0.01 * share, rel=0.05)
    assert metrics_of(tmp_path / "run")[0]["lr"] == 0.01


def test_a_resume_is_exact_and_the_jsons_type_is_the_same_choice(ranks, tmp_path):
    in_json = {"zero_optimization": {"stage": 3}, "optimizer": {"type": "Muon"}}
    train = {"eval_every": 3}  # as the first leg does at its end
    ranks[2].run(train_on_rank, config_in(tmp_path / "whole", train=train, policy="d3"))
    config = config_in(tmp_path / "resumed", in_json, train | {"optimizer": None}, policy="d3")
    ranks[2].run(train_on_rank, config, "train.steps=3")
    ranks[2].run(train_on_rank, config)
    assert_identical(tmp_path / "resumed" / "run", tmp_path / "whole" / "run")
    changed = ranks[2].first(train_on_rank, config, "deepspeed=zero3", "train.steps=5")
    assert "the optimizer" in changed.splitlines()[-1]


@pytest.mark.parametrize("deepspeed", ["zero2", "zero3"])
def test_the_momentum_follows_to_another_number_of_ranks(ranks, tmp_path, deepspeed):
    whole, moved = (config_in(tmp_path / n, deepspeed, model=STEADY_GPT2) for n in ("a", "b"))
    ranks[2].run(train_on_rank, whole)
    for size, steps in [(2, 2), (1, 3), (2, 4)]:
        log = ranks[size].first(train_on_rank, moved, f"train.steps={steps}")
        assert f"finished {steps} steps" in log
    found, wanted = (weights_of(tmp_path / name / "run") for name in ("b", "a"))
    for name in (name for name in wanted if wanted[name].ndim == 2):
        # Newton-Schulz runs in 16 bits. A lost momentum would move a weight by 5e-3.
        np.testing.assert_allclose(found[name], wanted[name], atol=5e-4, err_msg=name)


def copies_gathered(config, as_deepspeed):
    """Train, and count the tensors that DeepSpeed gathers whole from every rank."""
    import deepspeed.comm

    own = mock.patch("d3ds.backends.deepspeed.muon.update_on_every_rank")
    with (
        own if as_deepspeed else nullcontext(),
        mock.patch.object(deepspeed.comm, "all_gather", wraps=deepspeed.comm.all_gather) as gather,
    ):
        train_on_rank(config)
    return sum(len(call.args[0]) for call in gather.call_args_list)


@pytest.mark.parametrize(
    ("size", "precision"), [(2, "bf16"), pytest.param(3, "fp32", marks=pytest.mark.variant)]
)
def test_zero3_takes_deepspeeds_steps_without_its_copies_from_every_rank(
    ranks, tmp_path, size, precision
):
    train, copies = {"steps": 3, "batch_size": 6, "precision": precision}, {}
    for name in ("ours", "theirs"):
        config = config_in(tmp_path / name, train=train)
        copies[name] = ranks[size].first(copies_gathered, config, name == "theirs")
    assert metrics_of(tmp_path / "ours" / "run") == metrics_of(tmp_path / "theirs" / "run")
    weights = (tmp_path / name / "run" / "model" / "model.safetensors" for name in copies)
    assert len({path.read_bytes() for path in weights}) == 1
    assert copies["ours"] == 0 < copies["theirs"]


def test_muon_takes_only_the_weights_of_an_adamw_checkpoint(ranks, tmp_path):
    ranks[1].run(train_on_rank, config_in(tmp_path / "a", train={"optimizer": None, "steps": 1}))
    model = GPT2 | {"checkpoint": str(tmp_path / "a" / "run")}
    config = config_in(tmp_path / "b", train={"steps": 1, "clip": 1}, model=model)
    log = ranks[1].first(train_on_rank, config)
    assert "the optimizer starts afresh" in log
    assert "ZeRO clips Muon's orthogonalised update" in log
    assert "finished 1 steps" in log


@pytest.mark.parametrize(
    ("params", "rates"),
    [
        ({}, (0.005, 0.02)),
        ({"lr": 0.005}, (0.005, 0.005)),
        ({"lr": 0.03, "adam_lr": 0.005}, (0.005, 0.03)),
        ({"lr": "auto", "muon_lr": 0.04}, (0.005, 0.04)),
    ],
)
def test_the_jsons_rates_mean_what_they_do_in_deepspeed(tmp_path, params, rates):
    config = config_in(tmp_path, {"optimizer": {"type": "muon", "params": params}}, {"lr": 0.005})
    train = Job(load_config(config), 1).config.train
    assert (train.lr, train.muon_lr, train.clip) == (*rates, 0)


@pytest.mark.parametrize(
    ("deepspeed", "override", "message"),
    [
        ("zero1", "schedule={policy: d3, estimator: adam}", "reads Adam's second moment"),
        ({"optimizer": {"type": "AdamW"}}, "", "sets optimizer.type to AdamW"),
        ({"optimizer": {"params": {"momentun": 0.9}}}, "", "momentun: unknown key"),
        ({"optimizer": {"params": {"ns_method": "grim"}}}, "", "ns_method: there is no"),
        ({"scheduler": {"type": "WarmupLR"}}, "", "would give Muon the rate of AdamW"),
        ({"zero_optimization": {"stage": 3, "reduce_scatter": True}}, "", "must be false"),
        ({"zero_optimization": {"zero_hpz_partition_size": 3}}, "", "3 does not divide 4 ranks"),
    ],
)
def test_mistakes_are_named_before_a_rank_starts(tmp_path, deepspeed, override, message):
    config = load_config(config_in(tmp_path, deepspeed), [override] if override else [])
    with pytest.raises(D3dsError, match=message):
        Job(config, 4).check()


@isolated
def train_apart(*arguments):
    return train_on_rank(*arguments)


def test_hpz_trains_and_resumes_as_plain_zero3_does(ranks, tmp_path):
    settings = {"train": {"optimizer": None}, "policy": "d3"}
    ranks[2].run(train_on_rank, config_in(tmp_path / "plain", **settings))
    zero = {"stage": 3, "zero_hpz_partition_size": 2, "stage3_param_persistence_threshold": 0}
    config = config_in(tmp_path / "hpz", {"zero_optimization": zero}, **settings)
    ranks[2].run(train_apart, config, "train.steps=3")
    ranks[2].run(train_apart, config)
    assert_equal_to_rounding(tmp_path / "hpz" / "run", tmp_path / "plain" / "run")
