"""The built-in trainer against a plain PyTorch loop."""

import json
import math
from collections import Counter

import numpy as np
import pytest
import torch
import zarr
from transformers import AutoModelForCausalLM, AutoTokenizer

from d3ds.config.loading import load_config
from d3ds.data.samples.sample import collate
from d3ds.job.job import Job
from d3ds.model.build import build_model
from d3ds.policies.solvers import cost
from tests.support.orders import batches
from tests.support.runs import (
    GPT2,
    LLAMA,
    assert_equal_to_rounding,
    assert_identical,
    cli,
    metrics_of,
    rows_of,
    samples_of,
    summary_of,
    train_on_rank,
    weights_of,
    write_chats,
    write_config,
)


def plain_training(config, run, idle_step=False):
    """Whole batches in the ledger's order, in one process, at the logged learning rates."""
    job = Job(load_config(config), ranks=1)
    torch.manual_seed(0)
    model = build_model(job.config.model, job.architecture)
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    if idle_step:
        for parameter in trained:
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
    corpora, losses = {stage.name: stage.corpus for stage in job.listed}, []
    for line, samples in zip(metrics_of(run), rows_of(run), strict=True):
        batch = collate([corpora[line.get("stage", "")][i] for i in samples], pad_id=256)
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        for group in optimizer.param_groups:
            group["lr"] = line["lr"]
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, model


def assert_matches_plain_training(config, run):
    losses, model = plain_training(config, run)
    np.testing.assert_allclose([line["loss"] for line in metrics_of(run)], losses, rtol=1e-4)
    ids = torch.arange(90, 106)[None]
    exported = AutoModelForCausalLM.from_pretrained(run / "model")
    torch.testing.assert_close(exported(ids).logits, model.eval()(ids).logits, atol=2e-3, rtol=0)


@pytest.fixture(scope="module")
def finished(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    config = write_config(folder, model=LLAMA, train={"steps": 17, "micro_batch_size": 1})
    assert "finished 17 steps" in ranks[2].first(train_on_rank, config)
    return config, folder / "run"


def test_it_trains_as_plain_pytorch_would(finished):
    assert_matches_plain_training(*finished)


def test_the_ledger_has_each_sample_once_per_epoch(finished):
    entries = [json.loads(line) for line in cli("ledger", finished[1]).splitlines()]
    assert [entry["step"] for entry in entries] == list(range(1, 18))
    flat = [sample for entry in entries for sample in entry["samples"]]
    assert sorted(flat[:34]) == sorted(flat[34:]) == list(range(34))


def test_each_window_is_trained_in_the_solvers_order(finished):
    run = finished[1]
    store = zarr.open_group(run / "sketches.zarr", mode="r")
    assert store["gradient"].shape == (7, 3, 200)
    [stage] = Job(load_config(finished[0]), ranks=1).listed
    shuffled, trained, start = batches(stage.order, 17), rows_of(run), 0
    for window, padded in enumerate(store["order"][:]):
        order = padded[padded >= 0]
        assert trained[start : start + len(order)] == shuffled[start + order].tolist()
        start += len(order)
        if len(order) > 1:
            solved = json.loads(cli("solve", run, "--window", window))
            assert solved["order"] == order.tolist()
            assert solved["cost"] <= cost(store["advantage"][window], np.arange(len(order)))
    assert start == 17
    assert trained != shuffled.tolist()


def test_validation_is_the_exported_models_loss_on_each_source(finished):
    config, run = finished
    model = AutoModelForCausalLM.from_pretrained(run / "model")
    tokenizer, summary = AutoTokenizer.from_pretrained(run / "model"), summary_of(run)
    for name in ("letters", "digits"):
        lines = (config.parent / "data" / f"{name}.valid.jsonl").read_text().splitlines()
        ids = torch.tensor([[*tokenizer.encode(json.loads(line)["text"]), 256] for line in lines])
        loss = model(ids, labels=ids).loss.item()
        assert summary["valid"][name] == pytest.approx(
            {"loss": loss, "perplexity": math.exp(loss)}, rel=1e-5
        )
    assert summary["valid_loss"] == pytest.approx(
        np.mean([v["loss"] for v in summary["valid"].values()])
    )
    assert summary["tokens"] == metrics_of(run)[-1]["tokens"] == 17 * 4 * 15
    assert summary["train_seconds"] > 0


def test_the_resolved_config_names_the_same_finished_run(ranks, finished):
    assert "already finished" in ranks[2].first(train_on_rank, finished[1] / "config.yaml")


def test_a_larger_model_replays_the_order_without_a_probe(ranks, finished, tmp_path):
    config, first = finished
    changes = ["model.settings.hidden_size=32", "train.seed=5", "schedule.window=5"]
    changes += ["schedule.policy=replay", f"schedule.replay_from={first}", f"output={tmp_path}"]
    log = ranks[1].first(train_on_rank, config, *changes, "train.steps=18")
    assert "cannot replay 18 steps" in log
    assert "its step 1 had 4 sequences, not 2" in ranks[1].first(
        train_on_rank, config, *changes, "train.batch_size=2"
    )
    passes_without_a_probe = 17 * 4 + 10 + 1  # training, validation, and the check of the export
    ranks[1].run(train_on_rank, config, *changes, crash_at=passes_without_a_probe + 1)
    assert summary_of(tmp_path)["steps"] == 17
    assert samples_of(tmp_path) == samples_of(first)


@pytest.mark.parametrize("model", [LLAMA, GPT2], ids=["llama", "gpt2 with dropout"])
def test_shadow_with_recomputed_activations_equals_shuffle(ranks, tmp_path, model):
    model = model | {
        "activation_checkpointing": True,
        "freeze": ["*norm*" if model is LLAMA else "*ln_1*"],
    }
    config = write_config(tmp_path, model=model, train={"steps": 5, "checkpoint_every": 9})
    ranks[2].run(train_on_rank, config, "schedule.shadow=true")
    ranks[2].run(train_on_rank, config, "schedule.policy=shuffle", f"output={tmp_path / 'plain'}")
    assert_identical(tmp_path / "run", tmp_path / "plain")


@pytest.mark.parametrize("packing", [False, True], ids=["padded", "packed"])
def test_the_sft_loss_is_the_mean_over_the_global_batch(ranks, tmp_path, packing):
    chats = write_chats(tmp_path / "chats.jsonl", 40)
    data = {"train": [chats], "valid": [chats], "seq_len": 160, "packing": packing}
    config = write_config(tmp_path, model=LLAMA, data=data, train={"steps": 4}, deepspeed="zero2")
    ranks[2].run(train_on_rank, config, "train.micro_batch_size=1")
    assert_matches_plain_training(config, tmp_path / "run")
    ranks[1].run(train_on_rank, config, f"output={tmp_path / 'whole'}")
    split, whole = (zarr.open_group(tmp_path / run / "sketches.zarr") for run in ("run", "whole"))
    np.testing.assert_allclose(split["gradient"][0], whole["gradient"][0], atol=1e-5)
    assert summary_of(tmp_path / "run")["valid_loss"] == pytest.approx(
        summary_of(tmp_path / "whole")["valid_loss"], rel=1e-5
    )


def test_lora_trains_and_sketches_the_adapters_only(ranks, tmp_path):
    model = LLAMA | {"lora": {"rank": 1, "targets": ["q_proj"]}, "activation_checkpointing": True}
    config = write_config(tmp_path, model=model, train={"steps": 6})
    ranks[2].run(train_on_rank, config)
    assert_matches_plain_training(config, tmp_path / "run")
    sketch = zarr.open_group(tmp_path / "run" / "sketches.zarr")["gradient"][1, 0]
    assert 16 <= np.count_nonzero(sketch) <= 32  # two adapters of 16 weights, in 200 buckets
    assert (tmp_path / "run" / "model" / "adapter" / "adapter_config.json").exists()
    assert not any("lora" in name for name in weights_of(tmp_path / "run"))


def test_a_model_built_already_partitioned_trains_as_a_whole_one(ranks, finished, tmp_path):
    config = write_config(tmp_path, model={"name": str(finished[1] / "model"), "partitioned": True})
    ranks[2].run(train_on_rank, config, "train.steps=4")
    assert_matches_plain_training(config, tmp_path / "run")


def test_a_users_json_with_auto_values(ranks, tmp_path):
    auto = dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")
    warmup = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps"], "auto")
    own = {
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": 2,
        "gradient_clipping": "auto",
        "fp16": {"enabled": "auto"},
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "AdamW", "params": auto},
        "scheduler": {"type": "WarmupLR", "params": warmup | {"warmup_type": "linear"}},
        "zero_optimization": {
            "stage": 3,
            "offload_optimizer": {"device": "cpu"},
            "reduce_bucket_size": "auto",
            "stage3_prefetch_bucket_size": "auto",
            "stage3_param_persistence_threshold": "auto",
        },
    }
    (tmp_path / "ds.json").write_text(json.dumps(own))
    train = {"steps": 6, "warmup_steps": 2}
    config = write_config(tmp_path, model=LLAMA, train=train, deepspeed=str(tmp_path / "ds.json"))
    ranks[2].run(train_on_rank, config)
    assert [line["lr"] for line in metrics_of(tmp_path / "run")][-2:] == [0.01, 0.01]
    assert_matches_plain_training(config, tmp_path / "run")


@pytest.mark.parametrize(("precision", "stage"), [("bf16", 3), ("fp16", 0), ("fp16", 2)])
def test_16_bit_training_follows_fp32(ranks, tmp_path, precision, stage):
    own = {"zero_optimization": {"stage": stage}, "fp16": {"initial_scale_power": 10}}
    (tmp_path / "ds.json").write_text(json.dumps(own))
    train = {"steps": 6, "precision": precision}
    config = write_config(tmp_path, model=LLAMA, train=train, deepspeed=str(tmp_path / "ds.json"))
    ranks[2].run(train_on_rank, config)
    found = [line["loss"] for line in metrics_of(tmp_path / "run")]
    # On stage 0, DeepSpeed makes the optimizer's state by one step on zero gradients.
    expected, _ = plain_training(config, tmp_path / "run", idle_step=stage == 0)
    np.testing.assert_allclose(found, expected, atol=0.02)


def test_a_diverged_run_stops_before_it_replaces_a_checkpoint(ranks, tmp_path):
    config = write_config(tmp_path, train={"lr": 1e30, "checkpoint_every": 5}, deepspeed="zero0")
    log = ranks[1].first(train_on_rank, config)
    assert "Lower train.lr" in log
    assert not list((tmp_path / "run").glob("checkpoints/*"))


def stages_config(folder, **sections):
    chats = write_chats(folder / "chats.jsonl", 24)
    letters, digits = (str(folder / "data" / name) for name in ("letters", "digits"))
    stages = [
        {
            "name": "words",
            "data": {"train": f"{letters}.train.jsonl", "valid": f"{letters}.valid.jsonl"},
            "train": {"steps": 4, "warmup_steps": 0, "lr_schedule": "constant"},
        },
        {
            "name": "sums",
            "data": {"train": f"{digits}.train.jsonl", "valid": f"{digits}.valid.jsonl"},
            "train": {"epochs": 1, "lr": 0.02, "warmup_steps": 2},
            "schedule": {"policy": "shuffle"},
            "replay": 0.25,
            "blend_steps": 2,
        },
        {
            "name": "chat",
            "data": {"train": chats, "valid": chats, "seq_len": 64},
            "train": {"steps": 3, "batch_size": 6, "micro_batch_size": 1},
            "schedule": {"window": 2, "estimator": "adam"},
        },
    ]
    return write_config(folder, model=LLAMA, deepspeed="zero1", stages=stages, **sections)


def test_stages_run_as_one_job(ranks, tmp_path):
    config, run = stages_config(tmp_path), tmp_path / "run"
    ranks[2].run(train_on_rank, config)
    assert_matches_plain_training(config, run)
    assert summary_of(run)["stages"] == {"words": 4, "sums": 7, "chat": 3}
    metrics, samples = metrics_of(run), samples_of(run)
    assert [line["lr"] for line in metrics[3:6]] == [0.01, 0.01, 0.02]
    # In the second stage, ids from 17 on are the first one's data. Their share falls to a quarter.
    assert [sum(i >= 17 for i in batch) for batch in samples[4:11]] == [3, 2, 1, 1, 1, 1, 1]
    first_uses = Counter(i for batch in samples[:4] for i in batch)
    unread = next(i for i in range(17) if i not in first_uses)
    assert unread + 17 in samples[4]  # the replay goes on where that stage left off
    tracked = [line["stage_valid_loss"] for line in metrics if "valid" in line]
    assert [set(losses) for losses in tracked] == [{"words", "sums", "chat"}] * 3
    assert list(json.loads(cli("store", "info", run))["stages"]) == ["words", "sums", "chat"]


@pytest.mark.parametrize("order", ["listed", "influence"])
def test_stages_resume_exactly_from_inside_and_between(ranks, tmp_path, order):
    # Any stage may come to replay the chats, so all need room for an answer.
    data = {"seq_len": 64 if order == "influence" else 16}
    config = stages_config(tmp_path, stage_order=order, train={"eval_samples": 2}, data=data)
    log = ranks[2].first(train_on_rank, config, f"output={tmp_path / 'whole'}")
    assert log.count("stages by influence") == 2 * (order == "influence")
    attempts = 0
    while "finished" not in ranks[2].first(train_on_rank, config, crash_at=20 + 25 * attempts):
        attempts += 1
    assert attempts > 0
    assert_identical(tmp_path / "run", tmp_path / "whole")
    again = [f"schedule.replay_from={tmp_path / 'run'}", f"output={tmp_path / 'again'}"]
    again += ["schedule.policy=replay", "stages.1.schedule.policy=replay"]
    ranks[1].run(train_on_rank, config, *again)
    assert_equal_to_rounding(tmp_path / "again", tmp_path / "whole")
