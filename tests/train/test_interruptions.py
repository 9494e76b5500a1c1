"""Real processes, really killed. experiments/soak.py does the same at random moments."""

import json
import os
import select
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from d3ds.store.contents import ledger
from d3ds.train.launcher import launch_command
from tests.support.neighbours import run_example
from tests.support.ranks import ROOT, TIMEOUT, cpu_environment, deepspeed_command
from tests.support.runs import (
    assert_identical,
    cli,
    metrics_of,
    train_on_rank,
    write_config,
)


def start(command, environment=None):
    return subprocess.Popen(
        command,
        cwd=ROOT,
        env=environment or cpu_environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def wait_for(condition, process):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(scope="module")
def run_doomed():
    """Runs a program on two new ranks until its doom, and returns the exit code."""
    with subprocess.Popen(
        [sys.executable, "-m", "tests.support.forks"],
        cwd=ROOT,
        env=cpu_environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as server:

        def run(doom, *command):
            print(json.dumps([doom, list(map(str, command))]), file=server.stdin, flush=True)
            assert select.select([server.stdout], [], [], TIMEOUT)[0], "the ranks hang"
            return int(server.stdout.readline())

        yield run
        os.killpg(server.pid, signal.SIGKILL)


def test_sigkill_in_a_store_write_a_probe_and_a_checkpoint(ranks, run_doomed, tmp_path):
    config, run = write_config(tmp_path), tmp_path / "run"
    ranks[2].run(train_on_rank, config, f"output={tmp_path / 'whole'}")
    for doom, steps in [("store write", 3), ("probe", 3), ("file of rank 1", 8)]:
        assert run_doomed(doom, "d3ds.train", config) == -signal.SIGKILL
        assert len(metrics_of(run)) == steps
        assert "verified" in cli("store", "verify", run)
    assert "after step 4" in ranks[2].first(train_on_rank, config)
    assert_identical(run, tmp_path / "whole")
    assert not list(run.rglob("*.partial"))


@pytest.mark.variant
@pytest.mark.parametrize(
    ("stage", "doom"),
    [(0, "file of rank 0"), (1, "file of rank 1"), (2, "manifest"), (3, "file of rank 0")],
)
def test_sigkill_in_a_write_leaves_the_checkpoint_before(ranks, run_doomed, tmp_path, stage, doom):
    config = write_config(tmp_path, deepspeed=f"zero{stage}", train={"keep_checkpoints": 1})
    ranks[2].run(train_on_rank, config, f"output={tmp_path / 'whole'}")
    assert run_doomed(doom, "d3ds.train", config) == -signal.SIGKILL
    saved = sorted(path.name for path in (tmp_path / "run").glob("checkpoints/*"))
    assert saved == ["step-00000004", "step-00000006.partial"]
    assert "after step 4" in ranks[2].first(train_on_rank, config)
    assert_identical(tmp_path / "run", tmp_path / "whole")


def test_an_error_on_one_rank_ends_all_and_is_told_once(tmp_path):
    command, environment = launch_command("tests.support.doomed", [str(write_config(tmp_path))], 2)
    process = start(command, environment | {"DOOM": "exception"})
    _, errors = process.communicate(timeout=TIMEOUT)  # the pipes close when the last rank is gone
    assert process.returncode == 1
    assert errors.count("Traceback") == errors.count("ZeroDivisionError: a fault") == 1


@pytest.mark.parametrize(
    ("how", "size"),
    [
        ("SIGTERM to deepspeed", 2),
        pytest.param("SIGUSR1 to d3ds", 2, marks=pytest.mark.variant),
        pytest.param("Ctrl-C", 1, marks=pytest.mark.variant),
        pytest.param("Ctrl-C", 2, marks=pytest.mark.slow),
    ],
)
def test_a_signal_saves_at_the_next_step_and_leaves_no_rank(tmp_path, how, size):
    config = str(write_config(tmp_path, train={"steps": 10_000, "checkpoint_every": 10_000}))
    run = tmp_path / "run"
    own = [sys.executable, "-m", "d3ds", "train", config, "--ranks", str(size)]
    process = start(
        deepspeed_command(size, "--module", "d3ds.train", config) if "deepspeed" in how else own
    )
    wait_for(
        lambda: (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").read_text(), process
    )
    family = psutil.Process(process.pid).children(recursive=True)
    if how == "Ctrl-C":
        os.killpg(process.pid, signal.SIGINT)
    else:
        process.send_signal(getattr(signal, how.split()[0]))
    _, errors = process.communicate(timeout=TIMEOUT)
    steps = len(metrics_of(run))
    assert f"stopped after step {steps};" in errors
    assert "Traceback" not in errors
    assert [path.name for path in run.glob("checkpoints/*")] == [f"step-{steps:08d}"]
    assert len(list(ledger(run))) == steps
    assert process.returncode == (-signal.SIGTERM if "deepspeed" in how else 75)
    alive = psutil.wait_procs(family, timeout=5)[1]
    assert all(member.status() == psutil.STATUS_ZOMBIE for member in alive)


def final_weights(output):
    import torch

    [file] = output.glob("checkpoints/step-00000020/*model_states.pt")
    return {name: w.numpy() for name, w in torch.load(file, weights_only=False)["module"].items()}


@pytest.mark.slow
def test_the_example_loop_survives_a_kill(ranks, run_doomed, tmp_path):
    ranks[2].run(run_example, "own_loop", tmp_path / "whole", "--steps", 20)
    run = tmp_path / "run"
    assert run_doomed("update", "examples/own_loop.py", run, "--steps", 20) == -signal.SIGKILL
    assert (run / "checkpoints" / "step-00000005").exists()
    assert len(list(ledger(run))) < 20
    ranks[2].run(run_example, "own_loop", run, "--steps", 20)
    assert list(ledger(run)) == list(ledger(tmp_path / "whole"))
    np.testing.assert_equal(final_weights(run), final_weights(tmp_path / "whole"))
