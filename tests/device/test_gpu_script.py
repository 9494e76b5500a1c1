"""Each part of experiments/gpu.sh at toy size, so that it still works when a GPU comes.

On a CPU, parts 1 and 4 repeat tests/backends and tests/compare in launches of their own. So they
are variants.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support.ranks import ROOT, cpu_environment
from tests.support.runs import write_text


def run_script(folder, *arguments):
    for split in ("train", "valid"):
        write_text(folder / "text" / f"letters.{split}.jsonl", "abcdefgh ", 40)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = cpu_environment(PATH=path, TEXT=str(folder / "text"), CUDA_VISIBLE_DEVICES="")
    command = ["sh", "experiments/gpu.sh", folder, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def run_part(folder, part):
    result = run_script(folder, str(part), "--quick")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.variant
def test_part_1_the_tests(tmp_path):
    run_part(tmp_path, 1)
    suite = ElementTree.parse(tmp_path / "tests.xml").find("testsuite")
    assert suite.get("skipped") == "0"
    assert any("kill" in case.get("name") for case in suite.iter("testcase"))


def test_part_2_the_kernel(tmp_path):
    run_part(tmp_path, 2)
    figures = json.loads((tmp_path / "sketch.json").read_text())["benchmarks"]["sketch"]
    shares = [figure for figure in figures if "share of memory bandwidth" in figure["name"]]
    assert ["unaligned" in figure["name"] for figure in shares] == [False, True, True]


def test_part_3_the_llama(tmp_path):
    run_part(tmp_path, 3)
    rows = json.loads((tmp_path / "throughput.json").read_text())["policies"]
    assert [row["policy"] for row in rows] == ["shuffle", "balance", "d3"]
    assert all(row["tokens_per_second"] > 0 and row["peak_gb"] > 0 for row in rows)


@pytest.mark.variant
def test_part_4_the_comparison(tmp_path):
    run_part(tmp_path, 4)
    policies = json.loads((tmp_path / "compare" / "compare.json").read_text())["policies"]
    assert list(policies) == ["shuffle", "balance", "d3"]


def test_a_part_that_fails_fails_the_script(tmp_path):
    result = run_script(tmp_path, "2", "--quick", "--no-such-option")
    assert result.returncode == 1 and "parts failed or ran out of time: 2" in result.stderr
