"""What ships works as shipped: the wheel's demo, and the configs."""

import os
import subprocess
import sys
import zipfile

import pytest

from d3ds.config.loading import load_config
from tests.support.ranks import ROOT, TIMEOUT
from tests.support.runs import cli, metrics_of, summary_of


def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.partition("/")[0].partition("-")[0] for name in wheel.namelist()} == {
            "d3ds",
            "d3ds_kernels",
        }
        wheel.extractall(tmp_path / "site")
    result = subprocess.run(
        [sys.executable, "-m", "d3ds", "demo"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site"), "PATH": ""},  # so no compiler
        capture_output=True,
        text=True,
        timeout=2 * TIMEOUT,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("\nWhat happened")
    run = tmp_path / "runs" / "demo"
    assert summary_of(run)["valid_loss"] < metrics_of(run)[0]["loss"] - 2
    assert cli("store", "verify", run) == "2 windows verified\n"
    assert "each sample's loss\n  Line 7 of help.train.jsonl stood out" in result.stdout


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/**/*.yaml")), ids=lambda path: path.name)
def test_every_config_is_valid_and_says_which_files_to_supply(path):
    assert load_config(path).output.parts[0] == "runs"
    assert path.read_text().count("\n# Supply ") == 1


@pytest.mark.parametrize("name", ["pretrain.yaml", "three_phases.yaml"])
def test_the_configs_for_the_real_data_pass_the_check(shared_data, monkeypatch, tmp_path, name):
    monkeypatch.chdir(ROOT)
    shown = cli("check", f"configs/{name}", "--ranks", 2, "--set", f"output={tmp_path}")
    assert "No problems found" in shown


def test_the_configuration_reference_is_the_schemas():
    from docs import reference

    assert reference.page() == reference.PAGE.read_text(), "run python docs/reference.py"
