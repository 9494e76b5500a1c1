"""Long work against a short time-out, on real ranks."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.support.ranks import ROOT, TIMEOUT, cpu_environment

# For each scene: how its two ranks end, and what one of them prints.
SCENES = {
    "a_bare_collective": ("1 1", 1, "Timed out"),  # the control: this time-out does bite
    "long_work_in_a_users_loop": ("0 0", 0, "slow_tokens)"),
    "uneven_work": ("0 0", 0, "rank 0 is still waiting for 1 of 2 ranks"),
    "rank_0_is_killed": ("-9 1", 1, "Error"),
    "rank_1_is_killed": ("1 -9", 0, "has ended, so this one stops"),
    "rank_0_freezes": ("frozen 1", 1, "rank 0 has shown no sign of life for 5 s"),
    "rank_1_freezes": ("1 frozen", 0, "another rank has shown no sign of life for 5 s"),
    "rank_0_is_asked_to_stop": ("0 0", 0, "rank 0 is still working"),
    "rank_1_is_asked_to_stop": ("0 0", 0, "rank 0 is still working"),
    "ctrl_c_in_a_users_loop": ("0 0", 0, ""),
}


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    folder = tmp_path_factory.mktemp("waiting")
    process = subprocess.Popen(
        [sys.executable, "-m", "tests.cluster.waiting_rank", folder, *SCENES],
        cwd=ROOT,
        env=cpu_environment(),
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        lines = process.communicate(timeout=TIMEOUT)[0].splitlines()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return folder, dict(line.split(" ", 1) for line in lines)


@pytest.mark.parametrize("scene", SCENES)
def test_slow_ranks_are_waited_for_and_dead_ones_are_not(played, scene):
    (folder, outcomes), (outcome, speaker, words) = played, SCENES[scene]
    printed = [(folder / f"{scene}.{rank}").read_text() for rank in (0, 1)]
    assert outcomes[scene] == outcome, printed
    assert words in printed[speaker]
