"""A short run of experiments/soak_repair.py: real ranks, really killed."""

import json
import subprocess
import sys

import pytest

from tests.support.ranks import ROOT


@pytest.mark.slow
def test_no_sample_is_lost_or_repeated(tmp_path):
    script = ROOT / "experiments" / "soak_repair.py"
    command = [sys.executable, script, tmp_path / "soak", "--events", "10"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    found = json.loads(result.stdout.splitlines()[-1])
    assert found["wrong"] == []
    assert all(found[kind] for kind in ("kills", "rewinds", "amendments", "changes of world size"))
