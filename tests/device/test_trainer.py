"""`d3ds train`, resuming and evaluation on the simulated GPU."""

import json
from collections import Counter

import pytest
import torch

from tests.device.test_attach import with_compiler
from tests.support.runs import (
    LLAMA,
    assert_equal_to_rounding,
    cli,
    metrics_of,
    samples_of,
    summary_of,
    train_on_rank,
    write_config,
)
from tests.support.simulated_gpu import gpu_of_this_rank

TRAIN = {"steps": 6, "checkpoint_every": 3, "eval_every": 3}


def trained(launch, folder, *wrapper, train=(), **sections):
    config = write_config(folder, train=TRAIN | dict(train), **sections)
    assert "finished" in launch.first(*wrapper, train_on_rank, config)
    return folder / "run"


def test_d3_under_zero3_trains_as_on_the_cpu(ranks, simulated, tmp_path):
    settings = {"model": LLAMA | {"partitioned": True}, "train": {"precision": "fp32"}}
    settings |= {"schedule": {"sketch_dim": 5}}
    wanted = trained(ranks[2], tmp_path / "cpu", **settings)
    assert_equal_to_rounding(
        trained(simulated, tmp_path / "gpu", with_compiler, **settings), wanted
    )


@pytest.fixture(scope="module")
def whole(simulated, tmp_path_factory):
    """In bf16, and with dropout, which draws from the device's generator."""
    return trained(simulated, tmp_path_factory.mktemp("whole"))


def cut_short(config, steps, how=None):
    """Train until the first pass after that many steps, and there call `how` or raise."""

    def interrupt(module, inputs):
        if getattr(module, "global_steps", None) == steps:
            if how is not None:
                how()
            raise InterruptedError

    with torch.nn.modules.module.register_module_forward_pre_hook(interrupt):
        return train_on_rank(config)


def assert_same_run(run, other):
    assert (samples_of(run), metrics_of(run)) == (samples_of(other), metrics_of(other))
    weights = "model/model.safetensors"
    assert (run / weights).read_bytes() == (other / weights).read_bytes()


def test_a_run_that_died_resumes_bit_for_bit(simulated, whole, tmp_path):
    config = write_config(tmp_path, train=TRAIN)
    assert "InterruptedError" in simulated.first(cut_short, config, 4)
    assert "after step 3" in simulated.first(train_on_rank, config)
    assert_same_run(tmp_path / "run", whole)


@pytest.mark.variant
def test_probes_leave_the_devices_generator_alone(simulated, tmp_path):
    shuffled = trained(simulated, tmp_path / "shuffled", schedule={"policy": "shuffle"})
    shadow = trained(simulated, tmp_path / "shadow", schedule={"shadow": True})
    assert metrics_of(shadow) == metrics_of(shuffled)


def perplexity_on_rank_zero(run):
    if gpu_of_this_rank().device.index:
        return None
    gpu_of_this_rank().reads.clear()
    report = cli("eval", run, "--task", f"perplexity={run.parent}/data/*.valid.jsonl")
    return json.loads(report)["perplexity"]["loss"], len(gpu_of_this_rank().reads)


def test_evaluation(simulated, whole):
    loss, reads = simulated.first(perplexity_on_rank_zero, whole)
    assert reads, "it should have run on the device"
    assert loss == pytest.approx(summary_of(whole)["valid_loss"], rel=1e-2)


def reads_of_run(config):
    gpu = gpu_of_this_rank()
    gpu.reads.clear()
    train_on_rank(config)
    return Counter(gpu.reads)


def test_the_host_reads_of_a_step_do_not_grow_with_the_model(simulated, tmp_path):
    """A run's end reads each weight, so a step's reads are the difference between two runs.

    Those of DeepSpeed and transformers count too.
    """
    added = []
    for layers in (1, 3):
        model = LLAMA | {"settings": LLAMA["settings"] | {"num_hidden_layers": layers}}
        reads = []
        for steps in (2, 4):
            train, folder = {"steps": steps, "checkpoint_every": 9}, tmp_path / f"{layers}-{steps}"
            config = write_config(folder, model=model, train=train, schedule={"window": 2})
            reads.append(simulated.first(reads_of_run, config))
        added.append(reads[1] - reads[0])
    assert added[0] == added[1] and added[0]
