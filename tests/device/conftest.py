from functools import partial

import pytest

from tests.support.ranks import Ranks, cpu_environment

pytest.importorskip("triton")


@pytest.fixture(scope="session")
def simulated():
    """Two ranks, each with a simulated GPU."""
    launch = Ranks(2, "tests.support.simulated_gpu", partial(cpu_environment, TRITON_INTERPRET="1"))
    yield launch
    launch.stop()
