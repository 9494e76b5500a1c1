"""Part 1 of experiments/gpu.sh: on CUDA with NCCL where there is a GPU, and else on one CPU rank.

Its name keeps pytest from collecting it unasked. `test_gpu_script.py` runs it through the script.
"""

import json
import os
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist
import zarr

from d3ds import open_run
from d3ds.train.launcher import gpu_count, launch_command
from tests.device.test_attach import plain_run
from tests.device.test_trainer import assert_same_run, cut_short
from tests.device.test_unpadded import IN_ONE_CALL, ROWS, one_call_for_a_row
from tests.support.engines import Setup, logged_messages, scheduled_run
from tests.support.ranks import Ranks
from tests.support.runs import (
    cli,
    metrics_of,
    summary_of,
    train_on_rank,
    write_config,
)
from tests.train.test_context_parallel import config_of

STAGES = pytest.mark.parametrize("stage", range(4), ids="zero{}".format)
SETTINGS = {"steps": 6, "window": 3, "sketch_dim": 50}
TRAIN = {"steps": 6, "checkpoint_every": 3, "precision": "bf16"}


def on_this_machine(size, address):
    command, environment = launch_command("tests.support.ranks", [address], size)
    return command, environment | {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def machine():
    launch = Ranks(2 if gpu_count() > 1 else 1, on_this_machine)
    yield launch
    launch.stop()


def exactly(function, *arguments, **keywords):
    """With the kernels that repeat bit for bit, and with no fallback from Triton."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    with logged_messages() as messages:
        result = function(*arguments, **keywords)
    assert not [message for message in messages if "Triton" in message], messages
    return result


def device_and_backend():
    return str(Setup(0).engine().device), dist.get_backend()


def test_each_rank_has_its_own_gpu_if_there_is_one(machine):
    on_gpus = [(f"cuda:{rank}", "nccl") for rank in range(machine.size)]
    assert machine.run(device_and_backend) == (on_gpus if gpu_count() else [("cpu", "gloo")])


@STAGES
def test_sketches_are_those_of_plain_pytorch_on_the_cpu(machine, tmp_path, stage):
    plain_run("cpu", tmp_path / "plain", {})
    setup = Setup(stage, "bf16", micro=3)
    machine.run(exactly, scheduled_run, setup, tmp_path / "engine", **SETTINGS)
    found, wanted = (
        zarr.open_group(tmp_path / n, mode="r")["gradient"][0] for n in ("engine", "plain")
    )
    assert np.linalg.norm(found - wanted) < 0.05 * np.linalg.norm(wanted)


@STAGES
def test_probes_leave_no_trace(machine, stage):
    setup = Setup(stage, "bf16", micro=3, zero={"stage3_param_persistence_threshold": 0})
    shuffled = machine.run(exactly, scheduled_run, setup, policy="shuffle", **SETTINGS)
    for estimator in ("hutchinson", "secant", "commutator"):
        settings = SETTINGS | {"shadow": True, "estimator": estimator}
        np.testing.assert_equal(shuffled, machine.run(exactly, scheduled_run, setup, **settings))


@pytest.mark.skipif(gpu_count() == 1, reason="sharing a sequence needs 2 GPUs")
@pytest.mark.parametrize("stage", [1, 3], ids="zero{}".format)
def test_two_ranks_that_share_each_row_train_as_they_do_apart(machine, ranks, tmp_path, stage):
    pair, config = machine if gpu_count() else ranks[2], config_of("chats", tmp_path, stage)
    for shared in (1, 2):
        settings = ["train.precision=bf16", "train.lr=1e-4", "model.settings.hidden_size=64"]
        settings += [f"train.context_parallel={shared}", f"output={tmp_path / str(shared)}"]
        assert "finished 4" in pair.first(train_on_rank, config, *settings)
    wanted, found = (open_run(tmp_path / name) for name in "12")
    np.testing.assert_allclose(found.metrics["loss"][0], wanted.metrics["loss"][0], rtol=1e-2)
    found, wanted = (run.array("gradient", window=0) for run in (found, wanted))
    assert np.linalg.norm(found - wanted) < 0.05 * np.linalg.norm(wanted)


@pytest.mark.parametrize("name", ROWS)
def test_an_unpadded_row_and_a_tiled_head_give_the_gradient_of_the_cpu(machine, name):
    calls = machine.first(one_call_for_a_row, "cuda" if gpu_count() else "cpu", name)
    assert bool(calls) == (gpu_count() > 0 and name in IN_ONE_CALL)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


@STAGES
def test_a_kill_and_a_resume_change_nothing(machine, tmp_path, stage):
    config = write_config(tmp_path, train=TRAIN, deepspeed=f"zero{stage}")
    run, whole = tmp_path / "run", tmp_path / "whole"
    machine.run(exactly, train_on_rank, config, f"output={whole}")
    with pytest.raises((EOFError, ConnectionError)):
        machine.run(exactly, cut_short, config, 4, kill)
    machine.stop()
    assert len(metrics_of(run)) == 4
    assert "after step 3" in machine.first(exactly, train_on_rank, config)
    assert_same_run(run, whole)
    report = cli("eval", run, "--task", f"perplexity={tmp_path}/data/*.valid.jsonl")
    loss = json.loads(report)["perplexity"]["loss"]
    assert loss == pytest.approx(summary_of(run)["valid_loss"], rel=1e-2)
