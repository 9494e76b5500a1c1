"""A user's DeepSpeed JSON: its spellings, what `check` refuses, and which Adam it gets."""

import json
from unittest import mock

import numpy as np
import pytest

from d3ds.config.deepspeed import check_supported
from d3ds.config.loading import load_config
from d3ds.config.train import TrainConfig
from d3ds.errors import D3dsError
from d3ds.job import deepspeed_json
from tests.support.runs import cli, metrics_of, train_on_rank, write_config

OFFLOAD = {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}


def with_json(folder, settings, **sections):
    folder.mkdir(exist_ok=True)
    text = settings if isinstance(settings, str) else json.dumps(settings)
    (folder / "ds.json").write_text(text)
    return write_config(folder, deepspeed=str(folder / "ds.json"), **sections)


def read(folder, settings):
    return deepspeed_json.read_settings(load_config(with_json(folder, settings)).deepspeed)


def optimizer(kind="AdamW", **params):
    return {"optimizer": {"type": kind, "params": params}}


def scheduler(kind="WarmupLR", **params):
    return {"scheduler": {"type": kind, "params": params}}


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"bf16": {"enabled": "false"}}, {"bf16": {"enabled": False}}),
        ({"fp16": {"enabled": "0"}, "bf16": None}, {"fp16": {"enabled": False}}),
        ({"bfloat16": {"enabled": "True"}}, {"bf16": {"enabled": True}}),
        ({"zero_optimization": {"stage": "2"}}, {"zero_optimization": {"stage": 2}}),
        ({"zero_optimization": False}, {"zero_optimization": {"stage": 0}}),
        (
            {"zero_optimization": True, "allgather_size": 9},
            {"zero_optimization": {"stage": 1, "allgather_bucket_size": 9}},
        ),
        (optimizer(betas=["0.9", ".99"], eps="1e-6"), optimizer(betas=[0.9, 0.99], eps=1e-6)),
        (
            {"csv_monitor": {"enabled": "no", "job_name": "2024", "output_path": "~/logs"}},
            {"csv_monitor": {"enabled": False, "job_name": "2024", "output_path": "/h/logs"}},
        ),
        ('{"_c": "a", "_c": "b", "x": 1, "x": 1}', {"_c": "b", "x": 1}),
    ],
)
def test_spellings(tmp_path, monkeypatch, written, meant):
    monkeypatch.setenv("HOME", "/h")
    assert json.dumps(read(tmp_path, written)) == json.dumps(meant)


def test_an_engines_config_is_judged_as_deepspeed_reads_it():
    check_supported({"zero_optimization": {"zero_quantized_weights": "false"}})
    with pytest.raises(D3dsError, match=r"ZeRO\+\+"):
        check_supported({"zero_optimization": {"zero_quantized_weights": "true"}})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bf16": {"enabled": "nope"}}, "bf16.enabled should be true or false"),
        ({"bfloat_16": {"enabled": True}}, "did you mean 'bfloat16'"),
        ({"bfloat16": {"enabled": True}, "bf16": {"enabled": False}}, "keep one"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both true"),
        ({"optimizer": {"type": "AdamW", "lr": 1e-5}}, "settings go in optimizer.params"),
        ({"scheduler": {"params": {"warmup_num_steps": 3}}}, "scheduler has no type"),
        ({"zero_optimization": {"stage": 2, "elastic_checkpoint": True}}, "cannot load"),
        ({"steps_per_print": 0}, "steps_per_print should be a number above 0"),
        ('{"bf16": {"enabled": true, "enabled": false}}', "'enabled' is given twice"),
        (optimizer("AdamW."), "optimizer.type: .*did you mean 'AdamW'"),
        (optimizer("sgd"), "did you mean 'SGD'"),
        (optimizer("lr_scheduler"), "optimizer.type: there is no"),
        (optimizer(epsilon=1), "optimizer.params.epsilon: unknown key"),
        (optimizer(torch_adam=False, epsilon=1), "optimizer.params.epsilon: unknown key"),
        (optimizer(amsgrad="nope"), "amsgrad: should not be text"),
        (optimizer(eps=-1), "Invalid epsilon"),
        (optimizer("SGD", nesterov=True), "Nesterov"),
        (optimizer("SGD") | OFFLOAD, "zero_allow_untested_optimizer"),
        (scheduler("WarmupLr"), "scheduler.type: .*did you mean 'WarmupLR'"),
        (scheduler(warmup_steps=3), "did you mean 'warmup_num_steps'"),
        (scheduler("WarmupDecayLR"), "total_num_steps: this key is required"),
        (scheduler(warmup_max_lr=[1, 2, 3]), "WarmupLR fails"),
        (scheduler("StepLR", step_size=1) | OFFLOAD, "only in fp32 without ZeRO"),
        ({"prescale_gradients": True} | OFFLOAD, "prescale_gradients"),
        ({"data_types": {"grad_accum_dtype": "bf16"}}, "grad_accum_dtype"),
        ({"csv_monitor": {"enabled": True, "output_path": __file__}}, "cannot make a folder"),
    ],
)
def test_check_refuses_what_would_crash(tmp_path, settings, message):
    with pytest.raises(D3dsError, match=f"ds.json: .*{message}"):
        cli("check", with_json(tmp_path, settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": {"params": {"bias_correction": True}}} | scheduler(warmup_num_steps="auto"),
        optimizer("RMSprop", momentum="0.5") | scheduler("StepLR", step_size="1"),
        {"zero_optimization": {"stage": "3", "cpu_offload": True, "prefetch_bucket_size": 99}},
    ],
)
def test_what_check_passes_trains(ranks, tmp_path, settings):
    schedule = {"policy": "shuffle", "sketch_dim": 3500}
    config = with_json(tmp_path, settings, train={"steps": 2}, schedule=schedule)
    assert "No problems" in cli("check", config, "--ranks", 2)
    assert "finished 2 steps" in ranks[2].first(train_on_rank, config)


@pytest.mark.parametrize(
    ("settings", "precision"),
    [({"bf16": {"enabled": "false"}}, "fp32"), ({"bfloat16": {"enabled": True}}, "bf16")],
)
def test_the_json_sets_the_precision_in_any_spelling(tmp_path, settings, precision):
    config = load_config(with_json(tmp_path, settings))
    resolved = deepspeed_json.reconcile(config, deepspeed_json.read_settings(config.deepspeed), 1)
    assert resolved.train.precision == precision


@pytest.mark.parametrize(
    ("given", "on_gpu", "chosen"),
    [
        ({}, True, {"torch_adam": True, "fused": True}),
        ({}, False, {"torch_adam": True}),
        (OFFLOAD, True, {}),
        (optimizer(), True, {}),
        (optimizer(fused=False), True, {}),
        (optimizer(torch_adam=True, fused=False), True, {"torch_adam": True, "fused": False}),
        (optimizer(foreach=True), True, {"torch_adam": True, "foreach": True}),
        (optimizer(amsgrad=True), True, {"torch_adam": True, "fused": True, "amsgrad": True}),
        (optimizer(bias_correction=False), False, {"bias_correction": False}),
    ],
)
def test_which_adam(tmp_path, given, on_gpu, chosen):
    settings = deepspeed_json.complete(
        given, TrainConfig(steps=1), steps=1, parameters=1, on_gpu=on_gpu, logs=tmp_path
    )
    usual = {"lr": 3e-4, "weight_decay": 0.1, "betas": [0.9, 0.95]}
    assert settings["optimizer"]["params"] == usual | chosen


def train_as_on_a_gpu(config, **keywords):
    """With a GPU's choice of Adam. Returns the step counts that torch's fused kernel was given."""
    import torch

    choose, kernel, steps = deepspeed_json._choose_adam, torch._fused_adamw_, set()

    def watch(*tensors, **options):
        steps.update(int(step) for step in tensors[5])
        kernel(*tensors, **options)

    def choose_for_gpu(options, on_gpu, **more):
        choose(options, True, **more)

    with (
        mock.patch.object(deepspeed_json, "_choose_adam", choose_for_gpu),
        mock.patch.object(torch, "_fused_adamw_", watch),
    ):
        train_on_rank(config, **keywords)
    return sorted(steps)


@pytest.mark.parametrize(
    ("zero", "precision"),
    [
        ({"stage": 0}, "bf16"),
        ({"stage": 1}, "fp32"),
        (OFFLOAD["zero_optimization"], "bf16"),
        ({"stage": 3}, "fp32"),
    ],
)
def test_fused_adam_reaches_torch_and_survives_a_conversion(ranks, tmp_path, zero, precision):
    settings = {"zero_optimization": zero} | optimizer(torch_adam=True)
    sections = {
        "model": {"architecture": "gpt2", "settings": {"n_embd": 16, "n_layer": 1, "n_head": 2}},
        "train": {"steps": 4, "precision": precision, "micro_batch_size": 2},
        "schedule": {"policy": "shuffle"},
    }
    sections["model"]["settings"] |= {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    plain, fused = (with_json(tmp_path / name, settings, **sections) for name in ("plain", "fused"))
    ranks[2].run(train_on_rank, plain)
    # DeepSpeed may take a step of its own first, to allocate the optimizer's state.
    *_, first, second = ranks[2].first(train_as_on_a_gpu, fused, stop_at=2)
    assert ranks[1].first(train_as_on_a_gpu, fused)[-2:] == [first + 2, second + 2]
    losses = [[line["loss"] for line in metrics_of(c.parent / "run")] for c in (plain, fused)]
    np.testing.assert_allclose(*losses, rtol=1e-5 if precision == "fp32" else 2e-3)


def test_a_run_that_began_unfused_stays_so(ranks, tmp_path):
    config = write_config(tmp_path, train={"steps": 3}, schedule={"policy": "shuffle"})
    ranks[2].run(train_on_rank, config, stop_at=1)
    assert ranks[2].first(train_as_on_a_gpu, config) == []
    assert len(metrics_of(tmp_path / "run")) == 3
