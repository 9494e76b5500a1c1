"""Several nodes, through the scripts in launch/."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from d3ds.train.launcher import free_port
from tests.support.ranks import ROOT, TIMEOUT, cpu_environment
from tests.support.runs import assert_identical, metrics_of, train_on_rank, write_config
from tests.train.test_interruptions import start, wait_for

ADDRESSES = ["10.203.0.1", "10.203.0.2"]
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


@pytest.fixture
def nodes():
    """Two network namespaces, joined by a cable and to nothing else."""
    names = [f"d3ds{os.getpid()}{side}" for side in "ab"]

    def ip(command):
        return subprocess.run(["ip", *command.split()], capture_output=True).returncode

    if not shutil.which("ip") or ip(f"netns add {names[0]}"):
        pytest.skip("network namespaces need root and iproute2")
    try:
        ip(f"netns add {names[1]}")
        if ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}"):
            pytest.skip("this kernel has no veth devices")
        for name, address in zip(names, ADDRESSES, strict=True):
            assert not ip(f"-n {name} address add {address}/24 dev wire")
            assert not any(ip(f"-n {name} link set {device} up") for device in ("wire", "lo"))
        yield names
    finally:
        for name in names:
            ip(f"netns delete {name}")


def test_two_nodes_of_which_only_the_first_sees_the_store(ranks, tmp_path, nodes):
    config, run = write_config(tmp_path, schedule={"policy": ["balance", "d3"]}), tmp_path / "run"
    ranks[2].run(train_on_rank, config, f"output={tmp_path / 'whole'}")
    ranks[2].run(train_on_rank, config, stop_at=13)
    (tmp_path / "hosts").write_text("".join(f"{address} slots=1\n" for address in ADDRESSES))
    launch = f"exec sh launch/hostfile.sh {tmp_path / 'hosts'} {config}"
    hide = f"mount -t tmpfs -o ro tmpfs {run / 'sketches.zarr'} && "  # in that node's own mounts
    processes = [
        start(
            ["ip", "netns", "exec", name, "sh", "-c", hide * rank + launch],
            cpu_environment(NODE_RANK=str(rank), GLOO_SOCKET_IFNAME="wire", PATH=PATH),
        )
        for rank, name in enumerate(nodes)
    ]
    for process in processes:
        output = process.communicate(timeout=TIMEOUT)
        assert process.returncode == 0, output
    assert_identical(run, tmp_path / "whole")


def slurm_environment(tmp_path, srun):
    """Two small scripts stand in for Slurm's commands."""
    stand_ins = {
        "srun": srun,
        "scontrol": '[ "$1" = show ] && echo 127.0.0.1 || echo "$@"',
    }
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {
        "JOB_ID": 7,
        "JOB_NODELIST": "a",
        "JOB_NUM_NODES": 1,
        "NTASKS": 1,
        "PROCID": 0,
        "LOCALID": 0,
    }
    environment = cpu_environment(PATH=f"{tmp_path}:{PATH}", MASTER_PORT=str(free_port()))
    return environment | {f"SLURM_{name}": str(value) for name, value in slurm.items()}


def test_the_slurm_script_does_not_requeue_a_job_that_made_no_progress(tmp_path):
    """When one rank fails at start-up, srun ends the others, and gives the highest exit code."""
    (tmp_path / "run" / "checkpoints" / "step-00000004").mkdir(parents=True)
    command = ["bash", ROOT / "launch" / "slurm.sbatch", write_config(tmp_path)]
    process = start(command, slurm_environment(tmp_path, "exit 75"))
    output, errors = process.communicate(timeout=TIMEOUT)
    assert (process.returncode, output) == (1, "")
    assert "no checkpoint after step 4" in errors


def test_the_slurm_script_saves_on_slurms_signal_and_asks_to_be_requeued(tmp_path):
    """The rank is real."""
    environment = slurm_environment(tmp_path, f'shift; echo $$ > {tmp_path}/task; exec "$@"')
    config, run = write_config(tmp_path, train={"steps": 10_000}), tmp_path / "run"
    process = start(["bash", ROOT / "launch" / "slurm.sbatch", config], environment)
    wait_for((run / "checkpoints").exists, process)
    os.kill(int((tmp_path / "task").read_text()), signal.SIGUSR1)
    output, errors = process.communicate(timeout=TIMEOUT)
    assert output == "requeue 7\n"
    assert f"stopped after step {len(metrics_of(run))};" in errors
