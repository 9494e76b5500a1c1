"""Each rank selects its own device first, and GPUs are never passed over in silence."""

import os
import re
import subprocess
import sys

import pytest
import torch

from d3ds import devices
from d3ds.errors import D3dsError
from d3ds.train import launcher
from tests.support.engines import logged_messages
from tests.support.ranks import ROOT, TIMEOUT, cpu_environment


def test_every_entry_point_selects_its_device_before_it_joins_the_others():
    commands = [
        "d3ds.train c",
        "d3ds.compare c --policies d3",
        "d3ds.train.call file",
    ]
    commands += ["experiments/stage_order.py c"]
    commands += [
        f"{path.relative_to(ROOT)} out"
        for path in ROOT.glob("examples/*.py")
        if re.search(r"deepspeed\.init", path.read_text())
    ]
    done = subprocess.run(
        [sys.executable, "-m", "tests.cluster.entry_points", *commands],
        cwd=ROOT,
        env=cpu_environment(),
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
    found = [line for line in done.stdout.splitlines() if line.startswith("selected")]
    assert found == [f"selected [3]: {command}" for command in commands], done.stderr


@pytest.fixture
def gpu_machine(monkeypatch, tmp_path):
    """Its driver is loaded, and torch cannot use it."""
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(devices, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name in ("DS_ACCELERATOR", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    return lambda count: monkeypatch.setattr(torch.cuda, "device_count", lambda: count)


def test_a_driver_that_is_too_old_is_refused(gpu_machine):
    gpu_machine(8)
    with pytest.raises(D3dsError, match=r"has GPUs, but torch .* cannot use them"):
        launcher.launch_command("d3ds.train", [], 8)


@pytest.mark.parametrize("asked", [None, ("DS_ACCELERATOR", "cpu"), ("CUDA_VISIBLE_DEVICES", "")])
def test_a_torch_without_cuda_is_warned_of_unless_the_cpu_is_wanted(
    gpu_machine, monkeypatch, asked
):
    gpu_machine(0)
    if asked:
        monkeypatch.setenv(*asked)
    with logged_messages() as messages:
        launcher.launch_command("d3ds.train", [], 1)
    assert ("this runs on the CPU" in "".join(messages)) == (asked is None)


SLURM = {"SLURM_CPUS_PER_TASK": "8", "SLURM_NTASKS": "16"}


@pytest.mark.parametrize(
    ("own", "parents", "variables", "share"),
    [
        pytest.param(8, 2, SLURM, 8, id="the shipped Slurm script"),
        pytest.param(64, 128, SLURM, 8, id="a Slurm that binds no task"),
        pytest.param(64, 64, {"SLURM_CPUS_PER_TASK": "64", "SLURM_NTASKS": "2"}, 8, id="a node"),
        pytest.param(16, 128, {}, 16, id="mpirun or numactl"),
        pytest.param(32, 32, {}, 4, id="a container"),
        pytest.param(2, 2, {}, 1, id="more ranks than cores"),
    ],
)
def test_a_rank_takes_its_share_of_the_cores(monkeypatch, own, parents, variables, share):
    monkeypatch.setattr(os, "environ", {"WORLD_SIZE": "16", "LOCAL_SIZE": "8"} | variables)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(parents if pid else own))
    monkeypatch.setattr(os, "getppid", lambda: 1)
    assert devices.cores_per_rank() == share


def allocator_settings():
    return torch._C._accelerator_getAllocatorSettings()


@pytest.mark.skipif(any("ALLOC_CONF" in name for name in os.environ), reason="the user has set it")
def test_torch_takes_the_allocator_settings_of_a_rank(ranks):
    assert ranks[1].first(allocator_settings) == "expandable_segments:True"
