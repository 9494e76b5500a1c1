"""`d3ds train` sums 16-bit gradients in fp32, unless its run began without."""

import json
from unittest import mock

import pytest
import torch

from d3ds.backends.choose import backend_for
from d3ds.config.loading import load_config
from d3ds.job.job import Job
from d3ds.run import manifest
from tests.support.runs import LLAMA, metrics_of, train_on_rank, write_config

PASSES = 16
IN_16_BITS = {"data_types": {"grad_accum_dtype": "bf16"}, "communication_data_type": "bf16"}
variant = pytest.mark.variant


def config_in(folder, stage, settings=(), **train):
    folder.mkdir(exist_ok=True)
    own = {"zero_optimization": {"stage": stage}, "fp16": {"loss_scale": 1}} | dict(settings)
    (folder / "ds.json").write_text(json.dumps(own))
    train = {"steps": 3, "precision": "bf16", "lr_schedule": "constant", "eval_every": 1} | train
    sections = {"train": train, "schedule": {"policy": "shuffle"}, "model": LLAMA}
    return write_config(folder, deepspeed=str(folder / "ds.json"), **sections)


def error_of_the_sum(config):
    """Against the mean, in float64, of the gradients that autograd gives for each pass."""
    from d3ds.backends.ranks import from_all_ranks, rank
    from d3ds.train.engine import build_engine

    engine = build_engine(Job(load_config(config), 2))
    head, seen = engine.module.lm_head.weight, []
    head.register_hook(lambda gradient: seen.append(gradient.double().flatten()))
    rows = torch.randint(256, (PASSES, 1, 16), generator=torch.Generator().manual_seed(rank()))
    backend = backend_for(engine)
    with backend.probing():
        backend.backward(lambda model, ids: model(ids, labels=ids).loss, rows, [1.0] * PASSES)
        wanted = sum(from_all_ranks(sum(seen))) / 2
        errors = [
            float((found - shard.of(wanted)).norm() / shard.of(wanted).norm())
            for shard, found in zip(backend.shards, backend.gradients(), strict=True)
            if shard.parameter is head
        ]
    engine.destroy()
    return errors


@pytest.mark.parametrize(
    ("stage", "precision", "settings"),
    [
        *((stage, "bf16", {}) for stage in (1, 2, 3)),
        *(pytest.param(stage, "fp16", {}, marks=variant) for stage in (1, 2, 3)),
        (3, "bf16", IN_16_BITS),
    ],
)
def test_a_steps_gradient_is_the_exact_sum(ranks, tmp_path, stage, precision, settings):
    config = config_in(tmp_path, stage, settings, precision=precision)
    error = max(error for errors in ranks[2].run(error_of_the_sum, config) for error in errors)
    assert error > 1e-3 if settings else error < 1e-6


def train_as_the_releases_did(config, *overrides):
    with mock.patch("d3ds.job.sums._recorded", lambda run: []):
        return train_on_rank(config, *overrides)


def forget_the_sums(run):
    for checkpoint in manifest.checkpoints_in(run / "checkpoints"):
        content = manifest.read_manifest(checkpoint)
        assert content["layout"].pop("fp32_sums") == []
        manifest.write_manifest(checkpoint, content)


@pytest.mark.parametrize("stage", [1, pytest.param(3, marks=variant)])
def test_a_run_goes_on_as_it_began(ranks, tmp_path, stage):
    config = config_in(tmp_path, stage, micro_batch_size=1)
    for name, begin in [("old", train_as_the_releases_did), ("new", train_on_rank)]:
        ranks[2].run(begin, config, f"output={tmp_path / name}-whole")
        ranks[2].run(begin, config, f"output={tmp_path / name}", "train.steps=1")
        if name == "old":
            forget_the_sums(tmp_path / name)
        for steps in (2, 3):
            ranks[2].run(train_on_rank, config, f"output={tmp_path / name}", f"train.steps={steps}")
        assert metrics_of(tmp_path / name) == metrics_of(tmp_path / f"{name}-whole")
    assert metrics_of(tmp_path / "old") != metrics_of(tmp_path / "new")


@variant
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("settings", [(IN_16_BITS, {}), ({}, IN_16_BITS)], ids=["to", "from"])
def test_zero_1_loads_the_optimizer_of_its_other_class(ranks, tmp_path, size, settings):
    """The sizes are odd, so that one class saves a padding which the other leaves out."""
    odd = "model.settings.intermediate_size=23", "model.settings.hidden_size=12"
    odd += ("model.settings.mlp_bias=true", "model.settings.num_hidden_layers=2")
    losses = []
    for name, later in [("same", settings[0]), ("other", settings[1])]:
        ranks[2].run(train_on_rank, config_in(tmp_path / name, 1, settings[0], steps=1), *odd)
        start = f"model.checkpoint={tmp_path / name / 'run'}", f"output={tmp_path / name / 'next'}"
        log = ranks[size].first(train_on_rank, config_in(tmp_path / name, 1, later), *odd, *start)
        assert "finished 3 steps" in log and "afresh" not in log
        losses.append([line["loss"] for line in metrics_of(tmp_path / name / "next")])
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)
