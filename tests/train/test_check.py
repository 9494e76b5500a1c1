"""What `d3ds check` foretells, against what runs then take."""

import logging
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from d3ds import open_run
from d3ds.check.activations import Activations
from d3ds.check.disk import estimate_disk
from d3ds.check.memory import estimate_memory
from d3ds.config.loading import load_config
from d3ds.config.train import ModelConfig
from d3ds.console import log, show_logs
from d3ds.data.samples.sample import collate
from d3ds.job.job import Job
from d3ds.model.loss import language_loss
from d3ds.train.launcher import launch_command
from tests.support.runs import LLAMA, cli, metrics_of, train_on_rank, write_config, write_text
from tests.train.test_models import EXPERTS, FLASH, built, conversations, small

SEVEN_B = {"architecture": "llama", "settings": {"vocab_size": 32000, **FLASH}}
PARAMETERS = 6_738_415_616


@pytest.fixture
def seven_b(tmp_path):
    data = {"train": write_text(tmp_path / "text.jsonl", "abc", 2048), "valid": [], "seq_len": 2048}
    train = {"batch_size": 8, "micro_batch_size": 1, "steps": 4}
    sections = {"data": data, "train": train, "schedule": {"policy": "shuffle"}}
    return write_config(tmp_path, model=SEVEN_B, deepspeed="zero0", **sections)


def test_7b_without_zero_is_warned_of_on_a_node_with_no_gpu(seven_b, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**11))
    shown = cli("check", seven_b, "--ranks", 8)
    needed = float(re.search(r"warning: each GPU needs about ([\d.]+) GB", shown)[1])
    assert needed == pytest.approx(20 * PARAMETERS / 1e9, abs=0.1)  # 16, and fp32 gradients
    assert "will not fit in 80.0 GB. Try deepspeed: zero3." in shown
    assert "checkpoints up to 2 x 94.3 GB" in shown and "has room for 100.0 GB" in shown
    assert "not checked: the GPUs" in shown and "not checked: whether FlashAttention" in shown
    assert "No problems" not in shown


def test_more_ranks_and_offloading_lower_the_estimate(seven_b, tmp_path):
    def memory(ranks, *overrides):
        job = Job(load_config(seven_b, ["deepspeed=zero3", *overrides]), ranks)
        return estimate_memory(job, job.listed[0], "bf16")

    on_8 = memory(8)
    state = [on_8.parts[name] for name in ("weights", "gradients", "optimizer")]
    assert state == [size * PARAMETERS / 8 for size in (2, 4, 12)]  # gradients add up in fp32
    assert on_8.peak < 60e9
    (path := tmp_path / "offload.json").write_text(
        '{"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}'
    )
    offloaded = memory(4, f"deepspeed={path}")
    assert "optimizer" not in offloaded.parts and offloaded.offloaded == 16 * PARAMETERS / 4


def test_the_size_of_the_gpus_can_be_given(tmp_path):
    config = write_config(tmp_path)
    assert "No problems" in cli("check", config)
    assert "will not fit in 0.1 MB" in cli("check", config, "--gpu-memory", 1e-4)


@pytest.mark.parametrize(
    "model",
    [
        small("llama", num_hidden_layers=3),
        small("llama", num_hidden_layers=3, attn_implementation="eager"),
        small("llama", num_hidden_layers=3) | {"lora": {}},
        small("llama", num_hidden_layers=4) | {"activation_checkpointing": "selective"},
        small("mixtral", num_hidden_layers=2, **EXPERTS),
    ],
)
def test_activations_are_those_that_the_whole_model_saves(model):
    network, saved = built(model)[0], {}
    weights = {parameter.untyped_storage().data_ptr() for parameter in network.parameters()}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
        language_loss(network, collate(conversations(400, 400), pad_id=0))
    kept = [t for address, t in saved.items() if address not in weights and t.shape[-1:] != (257,)]
    real = sum(tensor.untyped_storage().nbytes() for tensor in kept)
    found = Activations(ModelConfig(**model), network.config, torch.float32, 400, False)
    assert found.kept(2, 400, model.get("activation_checkpointing", False)) == pytest.approx(
        real, rel=0.1
    )


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    "changes",
    [
        ["deepspeed=zero3", "train.precision=fp32"],
        ["deepspeed=zero1", "train.precision=bf16", "model.freeze=['*.mlp.*']"],
        pytest.param(["deepspeed=zero0", "train.precision=fp32"], marks=pytest.mark.variant),
        pytest.param(["deepspeed=zero0", "train.precision=bf16"], marks=pytest.mark.variant),
        pytest.param(  # with fewer weights than buckets, sketches would be zeros that compress
            ["deepspeed=zero3", "train.precision=bf16", "model.lora={rank: 64}"],
            marks=pytest.mark.variant,
        ),
    ],
)
def test_the_disk_the_warm_up_and_the_first_window_are_a_real_runs(ranks, tmp_path, changes):
    model = LLAMA | {"settings": LLAMA["settings"] | {"hidden_size": 256, "intermediate_size": 512}}
    train = {"steps": 4, "warmup_steps": 2, "checkpoint_every": 4}
    schedule = {"sketch_dim": 20_000, "estimator": "hutchinson", "window": 2}
    data = {"cache": str(tmp_path / "cache"), "valid": []}
    config = write_config(tmp_path, model=model, data=data, train=train, schedule=schedule)
    job, run = Job(load_config(config, changes), ranks=2), tmp_path / "run"
    disk = estimate_disk(job, job.config.train.precision)
    shown = cli("check", config, "--ranks", 2, *(f"--set={change}" for change in changes))
    assert "finished" in ranks[2].first(train_on_rank, config, *changes)

    assert disk.cache == bytes_in(next((tmp_path / "cache").glob("v*/tokens")))
    assert disk.checkpoints == len(list(run.glob("checkpoints/step-*")))
    assert disk.checkpoint == pytest.approx(bytes_in(run / "checkpoints"), rel=0.1)
    # The estimate leaves out the policy's memory, which follows sketch_dim and not the model.
    (state,) = run.glob("checkpoints/*/scheduler-*.json")
    of_the_engine = bytes_in(run / "checkpoints") - state.stat().st_size
    assert disk.checkpoint == pytest.approx(of_the_engine, rel=0.1)
    assert disk.model == pytest.approx(bytes_in(run / "model"), rel=0.05)
    assert 0.7 * disk.store < bytes_in(run / "sketches.zarr") < disk.store
    assert "warm-up: 2 steps, to a learning rate of 0.01; then cosine, to 0.001" in shown
    assert [line["lr"] for line in metrics_of(run)][1::2] == pytest.approx([0.01, 0.001])
    first = len(open_run(run).windows()[0])
    # A pass over each batch, and three probes of two passes over half a batch.
    assert f"for {first} steps; training waits for probes that take as long as 5.0 plain" in shown


def test_ranks_give_no_warning_that_their_launcher_has_given(capsys, monkeypatch):
    for name in ("handlers", "level", "propagate"):
        monkeypatch.setattr(log, name, getattr(log, name))
    show_logs(logging.INFO)
    for _ in range(2):
        log.warning("a.jsonl is a copy")
    assert capsys.readouterr().err == "warning: a.jsonl is a copy\n"
    rank = "import d3ds.console as c; c.show_logs(); [c.log.warning(t) for t in sys.argv[1:]]"
    command = [sys.executable, "-c", f"import sys; {rank}", "a.jsonl is a copy", "new"]
    _, environment = launch_command("d3ds.train", [], ranks=1)
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ended.stderr == "warning: new\n"
