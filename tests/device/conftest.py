import pytest

from d3ds.train.launcher import launch_command
from tests.support.ranks import Ranks, cpu_environment


def on_simulated_gpus(size, address):
    command, _ = launch_command("tests.support.simulated_gpu", [address], size)
    return command, cpu_environment(TRITON_INTERPRET="1")


@pytest.fixture(scope="session")
def simulated():
    """Two ranks, each with a simulated GPU."""
    launch = Ranks(2, on_simulated_gpus)
    yield launch
    launch.stop()
