"""The defaults that follow from a GPU, and the figures of speed."""

import json
import re
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from d3ds import devices
from d3ds.check.fitting import choose
from d3ds.check.memory import Estimator
from d3ds.check.needs import Needs
from d3ds.config.loading import load_config
from d3ds.errors import D3dsError
from d3ds.job.job import Job
from d3ds.job.layout import Pass
from d3ds.model.flops import Flops
from tests.support.ranks import ROOT
from tests.support.runs import (
    GPT2,
    LLAMA,
    assert_equal_to_rounding,
    cli,
    metrics_of,
    summary_of,
    train_on_rank,
    write_chats,
    write_config,
    write_records,
)
from tests.train.test_models import EXPERTS, built, small

FOUR_LAYERS = LLAMA | {"settings": LLAMA["settings"] | {"num_hidden_layers": 4}}
LONG = ["data.seq_len=32768", "train.batch_size=128", "train.context_parallel=2"]


def long_text(folder):
    return write_records(folder / "long.jsonl", [{"text": f"{n:08}" * 4096} for n in range(160)])


@pytest.mark.parametrize(
    ("ranks", "changes", "recomputes", "advised"),
    [(64, [], "false", "zero3, "), (256, LONG, "true", "zero1")],
)
def test_the_8b_model_takes_under_70_gb(tmp_path, monkeypatch, ranks, changes, recomputes, advised):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**13))
    own = [f"data.train={long_text(tmp_path)}", "data.valid=[]", f"output={tmp_path / 'run'}"]
    job = Job(load_config(ROOT / "configs" / "llama_8b.yaml", [*own, *changes]), ranks)
    needs, train = Needs(job), job.config.train
    shown = "\n".join(needs.describe())
    assert job.skeleton.num_parameters() == 8_030_261_248
    assert train.batch_size * job.config.data.seq_len == 4 * 2**20
    assert float(re.search(r"memory: about ([\d.]+) GB", shown)[1]) < 70 and not needs.warnings
    assert f"activation_checkpointing = {recomputes}, train.micro_batch_size = 1" in shown
    assert f"advice: use {advised}" in shown
    flops = 6 * 7.505e9 + 12 * 32 * 4096 * job.config.data.seq_len
    days = 160e9 * flops * (4 / 3 if changes else 1) / (ranks * 0.35 * 989e12) / 86_400
    number, unit = re.search(r"time: about ([\d.]+) (\w+)", shown).groups()
    assert float(number) / {"days": 1, "hours": 24}[unit] == pytest.approx(days, rel=0.02)


def test_less_memory_shrinks_the_pass_and_then_recomputes(tmp_path):
    data = {"train": long_text(tmp_path), "valid": [], "seq_len": 2048}
    config = write_config(tmp_path, model=FOUR_LAYERS, data=data, train={"batch_size": 32})
    estimator = Estimator(job := Job(load_config(config), 2), "bf16")
    wanted = [(False, 8), (False, 4), (False, 2), ("selective", 2), (True, 2), (True, 1)]
    for checkpointing, rows in wanted:
        needed = estimator.memory(job.listed[0], Pass(rows, 2048, True), checkpointing).peak
        fit = choose(estimator, needed / 0.85 + 1)
        assert fit[:2] == (checkpointing, {"": {"micro_batch_size": rows}})
    shown = cli("check", config, "--ranks", 2, "--gpu-memory", needed / 0.84e9)
    assert "2 ranks x 1 per micro-batch x 16" in shown and "checkpointing = true" in shown
    given = ["train.micro_batch_size=4", "model.activation_checkpointing=false"]
    assert choose(Estimator(Job(load_config(config, given), 2), "bf16"), 1) == (False, {}, False)
    with pytest.raises(D3dsError, match="should be true, false, selective or auto"):
        load_config(config, ["model.activation_checkpointing=some"])


def on_gpu(size, config, *overrides, **keywords):
    """A CPU rank, which is told of a GPU's memory and peak. Returns the log and the passes."""
    passes = []

    def note(module, arguments):
        if type(module).__name__ == "DeepSpeedEngine" and torch.is_grad_enabled():
            passes.append([layer.gradient_checkpointing for layer in module.module.model.layers])

    with (
        mock.patch("d3ds.train.engine.gpu_bytes", lambda: size),
        mock.patch("d3ds.train.speed.peak_flops", lambda: 1e9),
        torch.nn.modules.module.register_module_forward_pre_hook(note),
    ):
        return train_on_rank(config, *overrides, **keywords), passes


def test_a_run_goes_on_from_its_own_config_on_other_ranks_and_gpus(ranks, tmp_path):
    data = {"train": write_chats(tmp_path / "chats.jsonl", 40), "valid": [], "seq_len": 128}
    train, schedule = {"steps": 4, "batch_size": 8, "lr": 1e-3}, {"policy": "shuffle"}
    config = write_config(tmp_path, model=FOUR_LAYERS, data=data, train=train, schedule=schedule)
    run, whole = tmp_path / "run", tmp_path / "whole"
    ranks[1].first(train_on_rank, config, f"output={whole}")
    log, passes = ranks[1].first(on_gpu, 80e9, config, stop_at=2)
    assert "micro_batch_size = 8" in log and passes == [[False] * 4] * 2
    log, passes = ranks[2].first(on_gpu, 1e3, run / "config.yaml")
    assert "micro_batch_tokens = 128" in log and len(passes) > 2 and all(map(all, passes))
    assert_equal_to_rounding(run, whole)
    assert load_config(run / "config.yaml").train.micro_batch_tokens is None
    assert summary_of(run)["tokens_per_second_per_gpu"] > 0 and "mfu" not in summary_of(run)


def test_mfu_follows_the_context_ramp(ranks, tmp_path):
    train = {"steps": 20, "context_ramp": {"start": 8, "steps": 10}, "precision": "bf16"}
    sections = {"train": train | {"checkpoint_every": 99}, "schedule": {"policy": "shuffle"}}
    ranks[2].run(on_gpu, None, write_config(tmp_path, model=LLAMA, **sections))
    events = map(json.loads, (tmp_path / "run" / "timeline.jsonl").read_text().splitlines())
    readings, before = [event for event in events if event["event"] == "clock"], 0
    for reading, length in zip(readings, (8, 16), strict=True):
        head = 257 * 16 * (length - 1) / length
        per_token = 6 * (4 * 16 * 16 + 3 * 16 * 24 + head) + 12 * 16 * length
        rate = reading["tokens_per_second_per_gpu"]
        assert reading["mfu"] * 1e9 / rate == pytest.approx(per_token)
        seconds = reading["train_seconds"] - reading["schedule_seconds"]
        assert 10 * 64 / 2 / rate == pytest.approx(seconds - before, abs=0.003)
        before = seconds
    assert "mfu" in summary_of(tmp_path / "run") and "mfu" not in metrics_of(tmp_path / "run")[0]


@pytest.mark.parametrize(
    "model",
    [
        small("llama", num_hidden_layers=2),
        GPT2,
        small("llama", num_hidden_layers=2) | {"freeze": ["*.mlp.*", "lm_head.*"]},
        small("mixtral", **EXPERTS),
    ],
)
def test_flops_are_those_that_torch_counts(model):
    network = built(model)[0]
    network.set_attn_implementation("eager")
    network.config._experts_implementation = "eager"
    ids = torch.arange(60).view(2, 30)
    with FlopCounterMode(display=False) as counter:
        network(ids, labels=ids).loss.backward()
    assert Flops.of(network).total(60, 60, 2 * 30**2) == pytest.approx(
        counter.get_total_flops(), rel=0.01
    )


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA GB200", 2500),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_peak_is_known_or_absent(monkeypatch, name, tflops):
    monkeypatch.setattr(devices, "gpu_bytes", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: name)
    assert devices.peak_flops() == (tflops and tflops * 1e12)
