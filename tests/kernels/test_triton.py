import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize(
    ("check", "interpreter"),
    [("interpret", "1"), ("compile", "0")],
    ids=["matches the reference in the interpreter", "compiles for sm_80 and sm_90 with no spills"],
)
def test_the_triton_kernel(tmp_path, check, interpreter):
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("triton_checks.py"), check],
        env=os.environ | {"TRITON_INTERPRET": interpreter, "TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    print(result.stdout)  # `-rP` shows the registers
    assert result.returncode == 0, result.stderr
